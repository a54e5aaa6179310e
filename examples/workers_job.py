"""ResNet-50 on every data set in a directory, as a SageMaker script. There is no worker count to tune.

Each entry may be class folders of JPEGs, or a copy that was resized ahead of time:
stoker pack photos copy --short-side 256
"""

import argparse
import os
from pathlib import Path

import torch
import torchvision

import stoker
from stoker import vision
from stoker.train import Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--traindir", type=Path, default=os.environ.get("SM_CHANNEL_TRAIN", "."))
parser.add_argument("--outdir", default=os.environ.get("SM_OUTPUT_DATA_DIR", "runs/workers-job"))
parser.add_argument("--modeldir", type=Path, default=os.environ.get("SM_MODEL_DIR"))
parser.add_argument("--dataset_type", choices=["folder", "webdataset"], help="by default it is recognised")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batchsize", type=int, default=32)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--quick", action="store_true", help="two steps of four images")
options = parser.parse_args()

entries = sorted(path for path in options.traindir.iterdir() if path.is_dir() and not path.name.startswith("."))
data = stoker.concat([stoker.open(entry, format=options.dataset_type) for entry in entries])
batches = data.shuffle().map(vision.Resize((256, 256)), vision.RandomCrop(224), vision.Normalize(0, 1))
batches = batches.batch(4).take(2) if options.quick else batches.batch(options.batchsize)

model = torchvision.models.resnet50()
model.fc = torch.nn.Linear(model.fc.in_features, len(data.classes))
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
trainer = Trainer(model, torch.nn.CrossEntropyLoss(), optimizer, out=options.outdir)
if trainer.fit(batches, epochs=1 if options.quick else options.epochs).rank == 0:
    torch.save(model.state_dict(), Path(options.modeldir or options.outdir, "model.pth"))
