import os

import torch
from torch import nn
from torchvision import models

os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
model = models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(200):
    x = torch.randn(64, 3, 128, 128, device="cuda")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
print(loss.item())
