import torch
from torch import nn

torch.autograd.set_detect_anomaly(True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


model = nn.Sequential(*[Block() for _ in range(8)])
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
points = torch.randn(128, 64)
for _ in range(150):
    loss = (model(points) - points.flip(1)).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
