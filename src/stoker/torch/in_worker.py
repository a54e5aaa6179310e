"""Make a worker process look to the user's code like one of torch's."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate, worker

from stoker.data.memory import SMALL_BYTES, Pool


@dataclass
class Cargo:
    fetcher: Any
    dataset: Any
    initialise: Callable[[int], None] | None

    def prepare(self, number: int, note: tuple[int, int], pool: Pool) -> None:
        count, base_seed = note
        torch.set_num_threads(1)
        collate.default_collate_fn_map[torch.Tensor] = lambda batch, collate_fn_map=None: _stack(batch, pool)
        seed_worker(number, max(count, number + 1), base_seed, self.dataset)
        if self.initialise is not None:
            self.initialise(number)


def seed_worker(number: int, count: int, base_seed: int, dataset: Any) -> None:
    """With torch's seeds, so that an iterable data set draws what it does there."""
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, number))  # type: ignore[no-untyped-call]
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


def renew_worker_seed(base_seed: int) -> None:
    """torch's workers are new in each epoch, and so have new seeds."""
    info = worker._worker_info
    if info is not None and info.seed != base_seed + info.id:
        seed_worker(info.id, info.num_workers, base_seed, info.dataset)


def _stack(batch: Any, pool: Pool) -> torch.Tensor:
    """In a worker, torch would stack into /dev/shm, which may be small."""
    first = batch[0]
    plain = first.is_cpu and first.layout == torch.strided and not (first.is_nested or first.is_quantized)
    if not plain or first.nbytes * len(batch) <= SMALL_BYTES:
        return torch.stack(list(batch))
    if any(each.requires_grad or each.dtype != first.dtype for each in batch):
        return torch.stack(list(batch))
    out = torch.from_numpy(pool.empty((first.nbytes * len(batch),), np.uint8)).view(first.dtype)
    return torch.stack(list(batch), out=out.view(len(batch), *first.shape))
