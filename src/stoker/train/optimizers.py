"""Optimizers and learning-rate schedules by name."""

import math
from collections.abc import Callable

from torch import nn, optim

from stoker.train.settings import Settings

# The rate's factor, given the share of all steps that are done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "step": lambda done: 1.0 if done < 0.8 else 0.1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def make_optimizer(model: nn.Module, settings: Settings) -> optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    assert lr is not None
    assert decay is not None
    if settings.optimizer == "sgd":
        return optim.SGD(model.parameters(), lr=lr, momentum=settings.momentum or 0, weight_decay=decay)
    kind = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
    return kind(model.parameters(), lr=lr, weight_decay=decay)


def make_schedule(optimizer: optim.Optimizer, name: str, steps: int) -> optim.lr_scheduler.LRScheduler:
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: _SCHEDULES[name](step / steps))
