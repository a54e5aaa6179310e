import torch
from torch import nn


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 512), nn.LeakyReLU(), nn.Linear(512, 512), nn.LeakyReLU(), nn.Linear(512, outputs)
    )


generator, critic = mlp(64, 256), mlp(256, 1)
generator_step, critic_step = (torch.optim.Adam(net.parameters(), 2e-4) for net in (generator, critic))
data, softplus = torch.randn(10_000, 256), nn.functional.softplus
for _ in range(150):
    real = data[torch.randint(len(data), (256,))]
    fake = generator(torch.randn(256, 64))
    critic_step.zero_grad()
    (softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()).backward()
    critic_step.step()
    generator_step.zero_grad()
    softplus(-critic(fake)).mean().backward()
    generator_step.step()
