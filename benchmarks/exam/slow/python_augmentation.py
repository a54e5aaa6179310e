import random

import numpy as np
import torch
from torch import nn


def salt_and_pepper(image, amount=0.05):
    image = image.copy()
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            if random.random() < amount:
                image[y, x] = random.choice([0.0, 1.0])
    return image


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.images = np.random.rand(2048, 96, 96).astype(np.float32)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        clean = self.images[i]
        noisy = salt_and_pepper(clean)
        return noisy[None], clean[None, ::8, ::8].copy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(Noisy(), 32, shuffle=True, num_workers=1, persistent_workers=True)
    model = nn.Sequential(nn.Conv2d(1, 16, 8, stride=8), nn.ReLU(), nn.Conv2d(16, 1, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        for noisy, clean in loader:
            loss = (model(noisy) - clean).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
