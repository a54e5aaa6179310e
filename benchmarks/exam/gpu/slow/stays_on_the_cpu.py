import torch
from torch import nn
from torchvision import models

device = "cpu"
model = models.resnet18().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, y = torch.randn(32, 3, 128, 128, device=device), torch.randint(1000, (32,), device=device)
for _ in range(40):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(loss.item())
