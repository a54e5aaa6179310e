"""An IterableDataset, as torch runs it: each worker iterates its own copy, and they deliver in turn."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

from stoker.data.batching import Context, Delivery, converted
from stoker.data.tree import size_in_bytes
from stoker.data.workers import Job, Task
from stoker.torch.fetching import reported
from stoker.torch.in_worker import Cargo


class Streamed:
    """A delivery of no samples says that a copy has ended."""

    is_users = True

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batch_size: int | None, drop_last: bool) -> None:
        self._dataset, self._collate, self._batch_size, self._drop_last = dataset, collate, batch_size, drop_last
        self._epoch = -1
        self._items: Iterator[Any] = iter(())

    def describe(self) -> str:
        return "The data set runs as written, since it is iterable. Its number of workers is never tuned."

    def finish(self, batch: Any) -> Any:
        return batch

    def cargo(self, initialise: Callable[[int], None] | None) -> Cargo:
        return Cargo(self, self._dataset, initialise)

    def job(self, epoch: int, context: Context) -> Job[Delivery]:
        return Job([lambda task: converted(context.convert, self._next(epoch, task))])

    def _next(self, epoch: int, task: Task) -> Delivery:
        name = type(self._dataset).__name__
        task.begin(str, f"the next item of the {name}")
        try:
            if epoch != self._epoch:
                self._epoch, self._items = epoch, iter(())
                self._items = iter(self._dataset)
            samples = list(islice(self._items, self._batch_size or 1))
            task.clock.lap("iterate", len(samples))
            if len(samples) < (self._batch_size or 1):
                self._items = iter(())
                if self._drop_last or not samples:
                    return Delivery(None, [])
            batch = self._collate(samples if self._batch_size else samples[0])
        except Exception as error:
            raise reported(f"Iterating the {name}", error) from error
        task.clock.lap("collate", len(samples))
        return Delivery(None, [], batch, len(samples), 1 + size_in_bytes(batch))

    def jobs(self, epoch: int, ended: set[int], context: Context) -> Iterator[Job[Delivery]]:
        """Until the consumer has put every copy's number in `ended`."""
        processes: Any = context.workers.abroad
        while processes is None and not ended:
            yield self.job(epoch, context)
        children = sorted(processes.children if processes else (), key=lambda child: child.number)
        # Those that have ended are still asked, which bounds what the others have pending.
        for child in cycle(children):
            if len(ended) == len(children):
                return
            receive = child.ask(partial(self.job, epoch), None, processes.pool)
            yield Job([partial(_received, receive, child.number, context.convert)])


def _received(receive: Callable[[Task], Delivery], number: int, convert: Any, task: Task) -> Delivery:
    delivery = receive(task)
    delivery.cursor = number
    return converted(convert, delivery)
