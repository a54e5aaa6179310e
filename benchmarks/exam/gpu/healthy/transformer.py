import torch
from torch import nn

layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
model = nn.Sequential(nn.Embedding(32_000, 1024), nn.TransformerEncoder(layer, 8), nn.Linear(1024, 32_000)).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4), torch.GradScaler("cuda")
for step in range(100):
    tokens = torch.randint(32_000, (32, 512)).cuda()
    with torch.autocast("cuda", torch.float16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 0:
        print(loss.item())
