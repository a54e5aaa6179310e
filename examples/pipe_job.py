"""A linear classifier on Examples from a SageMaker pipe, without TensorFlow.

To run it here, serve a channel first: stoker pipe training records.recordio --root ml
"""

import argparse
import json
import os
from pathlib import Path

import torch

import stoker
from stoker.train import Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--root", type=Path, default=os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
parser.add_argument("--quick", action="store_true", help="at most two epochs")
options = parser.parse_args()
root = options.root

# Values come as text, with or without JSON's quotes inside. prefetch_size and parallel_transform_calls are not needed.
given = json.loads((root / "input/config/hyperparameters.json").read_text())
settings = {"channel": "training", "epochs": "1", "batch_size": "64"} | {k: str(v).strip('"') for k, v in given.items()}
channel, dimension, epochs = settings["channel"], int(settings["dimension"]), int(settings["epochs"])
epochs = min(epochs, 2) if options.quick else epochs

folders = {"state_dir": root / "pipe_state", "pipe_dir": root / "input/data", "config_dir": root / "input/config"}
records = stoker.pipe(channel, benchmark=True, **folders)
batches = records.map(stoker.parse(dtypes={"data": "float64"})).batch(int(settings["batch_size"]))

model = torch.nn.Linear(dimension, 2)
trainer = Trainer(
    model,
    torch.nn.CrossEntropyLoss(),
    torch.optim.Adagrad(model.parameters(), lr=0.2),
    unpack=lambda batch: (batch["data"].float(), batch["labels"]),
    out=root / "output/data",
)
trainer.fit(batches, epochs=epochs)  # one pipe for each epoch
assert (root / f"input/data/{channel}_{epochs + 1}").exists(), "The service makes pipes ahead of need."
print("evaluation:", trainer.evaluate(batches))
