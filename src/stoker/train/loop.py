"""One pass of training, and one of evaluation."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from stoker.train.models import has_batch_norm
from stoker.train.progress import EpochProgress


class Tally:
    """Sums that stay on the device, so that no step waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.samples = 0
        self._loss = torch.zeros((), device=device, dtype=torch.float32 if device.type == "mps" else torch.float64)
        self._right = torch.zeros((), device=device, dtype=torch.int64)

    def add(self, loss: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor) -> None:
        self.samples += len(labels)
        self._loss += loss.detach() * len(labels)
        self._right += (scores.argmax(dim=1) == labels).sum()

    def loss(self) -> float:
        return float(self._loss) / self.samples

    def accuracy(self) -> float:
        return int(self._right) / self.samples


def train_epoch(
    model: nn.Module,
    batches: Iterable[Any],
    optimizer: optim.Optimizer,
    schedule: optim.lr_scheduler.LRScheduler | None,
    device: torch.device,
    progress: EpochProgress,
) -> Tally:
    model.train()
    tally = Tally(device)
    # Batch norm cannot learn from a batch of one, so such a remainder sits this epoch out.
    normalises_batches = has_batch_norm(model)
    step_done: Any = torch.cuda.Event() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
    asked = time.perf_counter()
    for batch in batches:
        waited_s = time.perf_counter() - asked
        if step_done is not None and not step_done.query():
            waited_s = 0.0  # the device was still busy with the last step, so it lost nothing
        images, labels = batch["image"], batch["label"]
        if len(labels) == 1 and normalises_batches:
            asked = time.perf_counter()
            continue
        scores = model(images)
        loss = cross_entropy(scores, labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        if schedule is not None:
            schedule.step()
        tally.add(loss, scores, labels)
        if step_done is not None:
            step_done.record(torch.cuda.current_stream(device))
        progress.advance(len(labels), waited_s, tally.loss)
        asked = time.perf_counter()
    return tally


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Any], device: torch.device) -> Tally:
    model.eval()
    tally = Tally(device)
    for batch in batches:
        scores = model(batch["image"])
        tally.add(cross_entropy(scores, batch["label"]), scores, batch["label"])
    return tally
