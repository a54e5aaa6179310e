import torch
from torch import nn

NODES = 800


def normalise(adjacency):
    adjacency = adjacency + torch.eye(len(adjacency))
    degree = torch.diag(adjacency.sum(1).rsqrt())
    return degree @ adjacency @ degree


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x, adjacency):
        return normalise(adjacency) @ self.linear(x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GraphConvolution(64, 16), GraphConvolution(16, 7)

    def forward(self, x, adjacency):
        return self.second(self.first(x, adjacency).relu(), adjacency)


edges = torch.rand(NODES, NODES) < 0.005
graph = (edges | edges.T).float()
features, labels = torch.randn(NODES, 64), torch.randint(7, (NODES,))
model = Network()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(70):
    loss = nn.functional.cross_entropy(model(features, graph), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
