import torch
from torch import nn


def margin_loss(scores, labels):
    total = 0
    for i in range(len(labels)):
        for j in range(scores.shape[1]):
            total = total + torch.relu(1 + scores[i, j] - scores[i, labels[i]])
    return total / len(labels)


model = nn.Sequential(nn.Linear(100, 200), nn.ReLU(), nn.Linear(200, 10))
optimizer = torch.optim.Adam(model.parameters())
features, labels = torch.randn(64, 100), torch.randint(10, (64,))
for _ in range(70):
    loss = margin_loss(model(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
