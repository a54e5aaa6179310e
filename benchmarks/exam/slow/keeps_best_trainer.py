import copy

import torch
from torch import nn


class Experiment:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 2e-3)
        self.records = [{"id": index, "site": index % 7, "tags": ["train"]} for index in range(3000)]
        self.inputs = torch.randn(len(self.records), 32)
        self.targets = self.inputs[:, :4].sum(1, keepdim=True)

    def update(self):
        loss = nn.functional.mse_loss(self.model(self.inputs), self.targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def fit(experiment, steps):
    lowest, best = float("inf"), None
    for _ in range(steps):
        loss = experiment.update()
        if loss < lowest:
            lowest = loss
            best = copy.deepcopy(experiment)
    return lowest, best


lowest, best = fit(Experiment(), 200)
print(f"best loss {lowest:.3f}")
