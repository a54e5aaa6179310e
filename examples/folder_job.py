"""A small network on BloodMNIST in class folders, with five ways to exchange updates between ranks.

torchrun --nproc-per-node 2 examples/folder_job.py bloodmnist --sync topk
"""

import argparse

import torch
from torch import nn

import stoker
from stoker import vision
from stoker.train import Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="train/NUMBER/*, val/NUMBER/* and param.json; or bloodmnist, which is downloaded")
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--sync", choices=["plain", "half", "partial", "topk", "threshold"], default="plain")
parser.add_argument("--sparsity", type=float)
parser.add_argument("--out", default="runs/folder-job")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--quick", action="store_true", help="two epochs")
options = parser.parse_args()

train, val = (stoker.open(options.data, split=split) for split in ("train", "val"))
steps = vision.RGB(), vision.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def block(inputs, outputs, padding=0):
    return nn.Conv2d(inputs, outputs, 3, padding=padding), nn.ReLU(), nn.BatchNorm2d(outputs)


torch.manual_seed(0)
model = nn.Sequential(
    *(*block(3, 16), *block(16, 16), nn.MaxPool2d(2)),
    *(*block(16, 64), *block(64, 64), *block(64, 64, padding=1), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()),
    nn.Linear(128, len(train.classes)),
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
trainer = Trainer(
    model, nn.CrossEntropyLoss(), optimizer, sync=options.sync, sparsity=options.sparsity, out=options.out
)
batches = train.shuffle().map(*steps).batch(256), val.map(*steps).batch(256)
trainer.fit(*batches, epochs=2 if options.quick else options.epochs, resume=options.resume)
