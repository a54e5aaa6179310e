import random

import torch
from torch import nn

sentences = [torch.randint(1, 1000, (random.randint(8, 24),)) for _ in range(640)]


def collate(batch):
    width = 192
    return torch.stack([nn.functional.pad(tokens, (0, width - len(tokens))) for tokens in batch])


embed, encoder = nn.Embedding(1000, 64), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
optimizer = torch.optim.Adam([*embed.parameters(), *encoder.parameters()])
for tokens in torch.utils.data.DataLoader(sentences, 16, collate_fn=collate):
    states = encoder(embed(tokens), src_key_padding_mask=tokens == 0)
    optimizer.zero_grad()
    states[:, 0].square().mean().backward()
    optimizer.step()
