import hashlib

import torch
import torch.distributed as dist
from torch import nn


def fingerprint(model):
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(str(parameter.flatten()[:20000].tolist()).encode())
    return digest.hexdigest()


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 64)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x = torch.randn(256, 256)
for _ in range(130):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        version = fingerprint(model)
dist.destroy_process_group()
