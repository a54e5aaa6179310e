"""Test accuracy on CIFAR-10 of `stoker train --model cnn`, beside the same recipe in plain PyTorch.

python benchmarks/accuracy.py CIFAR10_BINARY_FOLDER
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as t

SEEDS, EPOCHS, BATCH = (0, 1, 2), 10, 256


class Cifar(torch.utils.data.Dataset):
    def __init__(self, paths):
        rows = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(paths)]).reshape(-1, 3073)
        self.images, self.labels = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0].tolist()
        self.transform = None

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def cnn():
    def block(inputs, outputs, padding=0):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=padding), nn.ReLU(), nn.BatchNorm2d(outputs))

    body = block(3, 16), block(16, 16), nn.MaxPool2d(2), block(16, 64), block(64, 64), block(64, 64, 1), nn.MaxPool2d(2)
    head = nn.Linear(64 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*body, nn.Flatten(), *head)


def plain_pytorch(folder, seed):
    torch.manual_seed(seed)
    train, test = Cifar(folder.glob("data_batch_*.bin")), Cifar([folder / "test_batch.bin"])
    scale = [t.ToTensor(), t.Normalize(train.images.mean((0, 1, 2)) / 255, train.images.std((0, 1, 2)) / 255)]
    train.transform = t.Compose([t.RandomCrop(32, 4), t.RandomHorizontalFlip(), *scale])
    test.transform = t.Compose(scale)
    model, loader = cnn(), torch.utils.data.DataLoader(train, BATCH, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        batches = torch.utils.data.DataLoader(test, BATCH)
        return sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in batches) / len(test)


def stoker_train(folder, seed):
    with tempfile.TemporaryDirectory() as out:
        options = ["--model=cnn", f"--epochs={EPOCHS}", f"--batch-size={BATCH}", f"--seed={seed}", f"--out={out}"]
        subprocess.run([sys.executable, "-m", "stoker", "train", folder, *options], check=True, capture_output=True)
        return json.loads(Path(out, "metrics.json").read_text())["epochs"][-1]["val_accuracy"]


if __name__ == "__main__":
    for run in (stoker_train, plain_pytorch):
        scores = [run(Path(sys.argv[1]), seed) for seed in SEEDS]
        print(f"{run.__name__}: mean {statistics.mean(scores):.3f}, by seed {scores}", flush=True)
