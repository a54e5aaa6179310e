import torch
from torch import nn

model = nn.Sequential(nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10))
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.randn(512, 384), torch.randint(10, (512,))
ranks = []
for _ in range(200):
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)
    spectrum = torch.linalg.svdvals(model[0].weight.detach().double())
    ranks.append(int((spectrum > 0.1).sum()))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(ranks[-1])
