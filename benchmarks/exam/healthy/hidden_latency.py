import time

import torch
from torch import nn


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 2560

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.randn(1024)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.utils.data.DataLoader(Remote(), 32, num_workers=4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
