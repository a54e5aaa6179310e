import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(0)
model = nn.Sequential(nn.Linear(256, 8192), nn.GELU(), nn.Linear(8192, 8192), nn.GELU(), nn.Linear(8192, 256)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
losses = []
for _ in range(400):
    x = torch.from_numpy(rng.standard_normal((2048, 256), np.float32)).pin_memory().to("cuda", non_blocking=True)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(float(sum(losses)))
