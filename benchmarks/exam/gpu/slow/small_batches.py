import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models

data = TensorDataset(torch.randn(12_000, 3, 32, 32), torch.randint(10, (12_000,)))
loader = DataLoader(data, batch_size=16, shuffle=True)
model = models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in loader:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.cuda()), y.cuda())
    loss.backward()
    optimizer.step()
print(loss.item())
