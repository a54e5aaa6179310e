import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __init__(self, path):
        self.archive = np.load(path)
        self.labels = self.archive["labels"]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        signal = self.archive["signals"][index]
        return (signal - signal.mean()) / signal.std(), self.labels[index]


with tempfile.TemporaryDirectory() as folder:
    path, rng = Path(folder, "recordings.npz"), np.random.default_rng(0)
    np.savez_compressed(path, signals=rng.random((400, 2, 128), np.float32), labels=rng.integers(3, size=400))
    loader = DataLoader(Recordings(path), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Conv1d(2, 16, 7), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(4):
        for signals, labels in loader:
            loss = nn.functional.cross_entropy(model(signals), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
