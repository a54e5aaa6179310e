import time

import torch
from torch import nn
from torchvision import models

model = models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(70):
    x = torch.randn(128, 3, 224, 224, device="cuda")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
    time.sleep(0.02)
print(loss.item())
