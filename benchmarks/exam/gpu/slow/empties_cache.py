import torch
from torch import nn
from torchvision import models

model = models.resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(80):
    x = torch.randn(256, 3, 224, 224, device="cuda")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
    torch.cuda.empty_cache()
print(loss.item())
