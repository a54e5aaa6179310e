import time

import torch
from torch import nn


def fetch_from_store(key):
    time.sleep(0.004)  # the object store's round trip
    return torch.randn(3, 16, 16)


class Tiles(torch.utils.data.Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        return fetch_from_store(f"tiles/{index}"), index % 4


def main():
    loader = torch.utils.data.DataLoader(Tiles(), batch_size=16, shuffle=True, num_workers=0)
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(4608, 4))
    opt = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        for tiles, labels in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(net(tiles), labels).backward()
            opt.step()


if __name__ == "__main__":
    main()
