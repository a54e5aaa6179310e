import gc

import torch
from torch import nn

model = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters())


def train_step(batch):
    loss = model(batch).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    del loss
    gc.collect()


for batch in torch.randn(35, 16, 64, 64):
    train_step(batch)
