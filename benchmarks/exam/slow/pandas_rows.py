import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FEATURES = [f"f{i}" for i in range(24)]


class Customers(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return row[FEATURES].to_numpy(np.float32), np.float32(row["churned"])


frame = pd.DataFrame(np.random.rand(6000, 24), columns=FEATURES)
frame["churned"] = (frame["f0"] > 0.5).astype(int)
loader = DataLoader(Customers(frame), batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(24, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    for x, y in loader:
        loss = nn.functional.binary_cross_entropy_with_logits(model(x).squeeze(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
