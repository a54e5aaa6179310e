import torch
from torch import nn
from torchvision import models

batches = [torch.randn(256, 3, 224, 224) for _ in range(4)]
labels = torch.randint(1000, (256,), device="cuda")
model = models.resnet18().to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(200):
    images = batches[step % 4].to("cuda")
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
print(loss.item())
