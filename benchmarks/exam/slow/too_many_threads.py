import torch
from torch import nn

torch.set_num_threads(48)
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
images = torch.randn(16, 3, 24, 24)
for _ in range(20):
    optimizer.zero_grad()
    model(images).mean().backward()
    optimizer.step()
