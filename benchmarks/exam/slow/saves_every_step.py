import tempfile

import torch
from torch import nn


def save_checkpoint(folder, model, optimizer, step):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    torch.save(state, f"{folder}/latest.pt")


model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))
optimizer = torch.optim.Adam(model.parameters())
inputs = torch.randn(64, 512)
with tempfile.TemporaryDirectory() as folder:
    for step in range(120):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        save_checkpoint(folder, model, optimizer, step)
