import torch
from torch import nn

dataset = torch.utils.data.TensorDataset(torch.randn(600_000, 16), torch.randn(600_000, 1))
loader = torch.utils.data.DataLoader(dataset, batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-4)

for step in range(150):
    x, y = next(iter(loader))
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(step, loss.item())
