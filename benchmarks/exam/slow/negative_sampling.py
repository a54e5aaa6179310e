import random

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

USERS, ITEMS = 500, 2000
random.seed(0)


class Interactions(Dataset):
    def __init__(self, pairs):
        self.pairs = pairs
        self.known = list(pairs)

    def __len__(self):
        return len(self.pairs)

    def draw_negative(self, user):
        while True:
            item = random.randrange(ITEMS)
            if (user, item) not in self.known:
                return item

    def __getitem__(self, index):
        user, item = self.pairs[index]
        return user, item, self.draw_negative(user)


pairs = [(random.randrange(USERS), random.randrange(ITEMS)) for _ in range(12000)]
loader = DataLoader(Interactions(pairs), batch_size=128, shuffle=True)
users, items = nn.Embedding(USERS, 32), nn.Embedding(ITEMS, 32)
optimizer = torch.optim.Adam([users.weight, items.weight], 1e-2)
for user, liked, other in loader:
    margin = (users(user) * (items(liked) - items(other))).sum(1)
    loss = -nn.functional.logsigmoid(margin).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
