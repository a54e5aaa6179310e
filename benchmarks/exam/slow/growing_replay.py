import numpy as np
import torch
from torch import nn

STEPS, ENVS, WIDTH = 520, 64, 512
rng = np.random.default_rng(0)


class Replay:
    def __init__(self):
        self.states = np.empty((0, WIDTH), np.float32)
        self.size = 0

    def add(self, states):
        self.states = np.vstack([self.states, states])
        self.size += len(states)

    def sample(self, count):
        return torch.from_numpy(self.states[rng.integers(self.size, size=count)])


critic = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.RMSprop(critic.parameters(), 1e-3)
replay = Replay()
for _ in range(STEPS):
    replay.add(rng.random((ENVS, WIDTH), np.float32))
    states = replay.sample(64)
    loss = nn.functional.smooth_l1_loss(critic(states), states[:, :8].sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{replay.size} transitions, loss {loss.item():.3f}")
