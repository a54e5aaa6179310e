import torch
from torch import nn

cell, head = nn.GRUCell(16, 128), nn.Linear(128, 16)
optimizer = torch.optim.SGD(head.parameters(), 0.0)
series = torch.randn(230, 32, 16)
hidden = torch.zeros(32, 128)
for t in range(len(series) - 1):
    hidden = cell(series[t], hidden)
    loss = nn.functional.mse_loss(nn.functional.linear(hidden, head.weight.clone()), series[t + 1])
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
