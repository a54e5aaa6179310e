"""The iterator that `iter(DataLoader)` returns."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from stoker.data.batching import Context, Delivery
from stoker.data.engine import Engine, Running
from stoker.data.piece import SKIP_ADVICE
from stoker.data.workers import Job
from stoker.errors import SampleError, WorkerError
from stoker.host.launcher import launched_rank
from stoker.kernels.randomness import derive_key
from stoker.torch.fetching import AsWritten
from stoker.torch.iterables import Streamed
from stoker.torch.order import EpochOrder, has_users_sampler

_TUNED_LOOKAHEAD = 16


class Epoch:
    def __init__(
        self, loader: Any, engine: Engine, fetcher: AsWritten | Streamed, order: EpochOrder, tuned: bool, restart: bool
    ) -> None:
        self._loader, self._order, self._timeout = loader, order, loader.timeout or None
        self._ended: set[int] = set()
        count = int(loader.num_workers)
        # A user's sampler may draw, or adapt, as it goes. So how far it is read ahead must not depend on the tuner.
        self._lookahead = _TUNED_LOOKAHEAD if tuned else max(2, loader.prefetch_factor or 2) * count
        if isinstance(fetcher, Streamed):
            jobs, deepest, self._lookahead = partial(fetcher.jobs, order.number, self._ended), 2 * count, -1
        else:
            key = derive_key(order.base_seed, launched_rank()[0], order.number)
            jobs, deepest = partial(_jobs, fetcher, order, key), self._lookahead if has_users_sampler(loader) else 0
            self._lookahead, order.delivered = deepest, order.to_skip
        convert = _pinning(fetcher.finish) if loader.pin_memory else fetcher.finish
        running = self._running = Running(engine, jobs, convert, feeder=False, deepest=deepest or None)
        cargo = fetcher.cargo(loader.worker_init_fn if loader._initialises_workers or fetcher.is_users else None)
        lasting = loader.persistent_workers and fetcher.is_users
        running.begin_epoch(cargo, restart, (count or engine.times.cores, order.base_seed), lasting)
        self.finished = False
        if count and isinstance(fetcher, Streamed):
            running.await_processes()
        elif count:
            order.draw_up_to(1)
        if count:
            running.start()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        while self._order.delivered < self._order.to_skip:  # an iterable cannot seek
            self._next()
        return self._next()

    def _next(self) -> Any:
        order = self._order
        if not self.finished and self._lookahead > 0:
            order.draw_up_to(order.delivered + self._lookahead + 1)
        while not self.finished and (delivery := self._get()) is not None:
            if delivery.samples:
                order.delivered += 1
                return delivery.value
            self._ended.add(delivery.cursor)
        self.finished = True
        self._loader._note_end(order)
        self._running.stop()
        raise StopIteration

    def _get(self) -> Delivery | None:
        if not self._running.stop.alive:
            raise WorkerError("This iterator's workers have failed. Begin a new loop over the DataLoader.")
        try:
            return self._running.get(self._timeout)
        except Exception as error:
            if type(error) is TimeoutError or isinstance(error, WorkerError):
                self._running.stop()
            if type(error) is TimeoutError:
                raise WorkerError(f"DataLoader timed out after {self._timeout} seconds. Raise timeout.") from None
            if type(error) is SampleError:  # a DataLoader has no such argument
                error.args = (str(error).removesuffix(SKIP_ADVICE),)
            self._order.delivered += 1  # as in torch, the loop may go on with the next batch
            raise


def _jobs(fetcher: AsWritten, order: EpochOrder, key: int, context: Context) -> Iterator[Job[Delivery]]:
    start = 0
    for number, indices in enumerate(order):
        indices = list(indices) if fetcher.batched else indices  # a sampler may refill its list
        if number >= order.to_skip:
            yield fetcher.job(indices, key, start, order.base_seed, context)
        start += max(1, len(indices)) if fetcher.batched else 1


def _pinning(finish: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not torch.cuda.is_available():
        warnings.warn("pin_memory is set, but there is no CUDA device, so nothing is pinned.", stacklevel=4)
        return finish
    device = torch.cuda.current_device()

    def pinned(batch: Any) -> Any:
        # A copy in torch's own pinned memory, which it does not reuse while a transfer still reads it.
        with torch.cuda.device(device):
            return pin_memory(finish(batch))  # type: ignore[no-untyped-call]

    return pinned
