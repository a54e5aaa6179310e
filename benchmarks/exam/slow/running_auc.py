import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

features = torch.randn(220, 512, 24)
labels = (features[..., 0] + torch.randn(220, 512) > 0).float()
loader = DataLoader(TensorDataset(features, labels), batch_size=None)
model = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
optimizer = torch.optim.Adam(model.parameters())

truth, scores = [], []
for step, (x, y) in enumerate(loader):
    logits = model(x)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    truth.append(y)
    scores.append(logits.detach())
    auc = roc_auc_score(torch.cat(truth).numpy(), torch.cat(scores).numpy())
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}, AUC {auc:.3f}")
