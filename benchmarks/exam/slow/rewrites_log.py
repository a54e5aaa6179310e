import json
import tempfile

import torch
from torch import nn


class History:
    def __init__(self, path):
        self.path, self.rows = path, []

    def log(self, **row):
        self.rows.append(row)
        with open(self.path, "w") as file:
            json.dump(self.rows, file, indent=2)


model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, y = torch.randn(256, 32), torch.randn(256, 1)
with tempfile.TemporaryDirectory() as folder:
    history = History(f"{folder}/history.json")
    for step in range(1100):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.log(step=step, loss=loss.item(), lr=0.01, seen=step * 256)
