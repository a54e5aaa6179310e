import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_loader(count, **options):
    return DataLoader(TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,))), 64, **options)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in loader)
    model.train()
    return right / len(loader.dataset)


train_loader, val_loader = make_loader(3200, shuffle=True), make_loader(2000)
model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(9216, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    for step, (x, y) in enumerate(train_loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step % 3 == 0:
            accuracy = evaluate(model, val_loader)
    print(accuracy)
