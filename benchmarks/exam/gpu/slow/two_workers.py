import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import models, transforms


class Pictures(torch.utils.data.Dataset):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8))
    steps = transforms.RandomResizedCrop(128), transforms.ColorJitter(0.4, 0.4, 0.4), transforms.ToTensor()

    def __len__(self):
        return 12_800

    def __getitem__(self, i):
        return transforms.Compose(self.steps)(self.image), i % 10


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Pictures(), 128, num_workers=2, pin_memory=True)
    model = models.resnet18(num_classes=10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
    print(loss.item())
