import torch
from torch import nn

BUCKETS = 300_000


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(BUCKETS, 32, mode="mean")
        self.head = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids):
        return self.head(self.table(ids)).squeeze(1)


model = ClickModel()
optimizer = torch.optim.Adagrad(model.parameters(), 0.05)
impressions = torch.randint(BUCKETS, (50, 256, 12))
for ids in impressions:
    clicked = (ids[:, 0] % 5 == 0).float()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicked)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
