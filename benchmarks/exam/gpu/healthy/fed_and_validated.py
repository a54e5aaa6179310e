import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models


def loader(count):
    data = TensorDataset(torch.randint(256, (count, 3, 160, 160), dtype=torch.uint8), torch.randint(10, (count,)))
    return DataLoader(data, 256, shuffle=True, num_workers=4, pin_memory=True, persistent_workers=True)


if __name__ == "__main__":
    train, val = loader(5120), loader(1024)
    model = models.resnet50(num_classes=10).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model.train()
        for x, y in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.cuda(non_blocking=True) / 255), y.cuda(non_blocking=True)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(sum((model(x.cuda() / 255).argmax(1).cpu() == y).sum().item() for x, y in val))
    with tempfile.TemporaryFile() as file:
        torch.save(model.state_dict(), file)
    del train, val  # at exit, torch would wait 5 s for each persistent worker of a pinning loader
