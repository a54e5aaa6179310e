import torch
from torch import nn
from torchvision import models

norms = []
model = models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(150):
    x = torch.randn(32, 3, 128, 128, device="cuda")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
    norms.append([float(row.norm()) for row in model.fc.weight.grad])
print(loss.item())
