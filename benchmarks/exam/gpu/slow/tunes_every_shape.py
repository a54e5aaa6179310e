import torch
from torch import nn
from torchvision import models

torch.backends.cudnn.benchmark = True
model = models.resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(180):
    x = torch.randn(64, 3, 128, 128 + 8 * (step // 15), device="cuda")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
print(loss.item())
