"""Plan the batches of an epoch whose length is known, so that any of them can be computed directly.

An epoch is a row of slots. Global batch b covers `stride` of them, where `stride` is the batch size times the world
size, and the cursor counts the slots delivered. Resuming with another stride just cuts the rest of the row
differently.

If the batches themselves are shuffled, repeated or counted, the row is laid out in cells of the stride with which
the epoch began, and a short batch leaves its cell partly empty. The cursor then holds that cell size too.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from stoker.data.exec.dispatch import Dispatcher
from stoker.data.plan.order import Order, Samples
from stoker.data.plan.ranks import RankShare
from stoker.data.run.batching import Assignment, Work
from stoker.data.run.program import Program
from stoker.data.spec.recipe import Recipe, SampleStep
from stoker.data.spec.steps import ENDLESS, IndexStep, cursor_list, cursor_number
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.randomness import derive_each

_BATCH_ORDER_SALT = 1
_SAMPLES_AT_ONCE, _STEPS_AT_ONCE = 2048, 16  # that are planned together
_PACKED_STEPS_AT_ONCE = 96  # finding pieces takes many calls, however few the rows are


def sample_keys(pass_keys: Keys, positions: Indices) -> Keys:
    """Return each sample's RNG key. The order's key is inverted, to keep augmentation independent of it."""
    return derive_each(~pass_keys, positions)


class IndexedPlan:
    """One rank's batches of a recipe that has a length."""

    def __init__(self, recipe: Recipe, shard: RankShare, fuse: bool) -> None:
        samples, self._batch, after = recipe.around_batch()
        self._samples = Samples(samples, (), fuse)
        self._after_batch = Program([step for step in after if isinstance(step, SampleStep)], fuse)
        self._batch_steps = [step for step in after if isinstance(step, IndexStep)]
        self._shard, self._has_one_source = shard, not samples.parts
        self._stride = (self._batch.size if self._batch else 1) * shard.world_size
        self._steps_at_once = _PACKED_STEPS_AT_ONCE if samples.has_packed else _STEPS_AT_ONCE
        self._drop_last = bool(self._batch and self._batch.drop_last)

    def _of_epoch(self, key: int) -> Self:
        """Return the plan for the epoch with this key, since the number of packed rows may depend on that."""
        if (samples := self._samples.of_epoch(key)) is self._samples:
            return self
        plan = copy.copy(self)
        plan._samples = samples
        return plan

    def _batch_order(self, cell: int) -> Order:
        whole, short = divmod(self._samples.length, cell)
        batches = ENDLESS if self._samples.length == ENDLESS else whole + (short > 0 and not self._drop_last)
        return Order(batches, self._batch_steps, _BATCH_ORDER_SALT)

    def check_cursor(self, cursor: Any) -> None:
        """Raise CursorError if this plan cannot have given the cursor."""
        slot, cell = cursor_list(cursor, 2) if self._batch_steps else (*cursor_list(cursor, 1), 1)
        cursor_number(slot, self._end(cursor_number(cell, least=1)))

    def _end(self, cell: int) -> int:
        """Return the number of slots in an epoch that is laid out in cells of this size."""
        return min(self._batch_order(cell).length * cell, ENDLESS) if self._batch_steps else self._samples.length

    def step_count(self, key: int) -> int:
        """Return this rank's number of batches in the epoch with this key."""
        plan = self._of_epoch(key)
        order = plan._batch_order(self._stride)
        whole, short = divmod(plan._samples.length, self._stride)
        if order.length == ENDLESS or not short or self._shard.share(short):
            return order.length
        batches, _ = order.trace(np.arange(order.length), np.full(order.length, key, np.uint64))
        return int(np.count_nonzero(batches != whole))

    def assignments(self, key: int, cursor: Any, dispatcher: Dispatcher) -> Iterator[Assignment]:
        """Yield the task for each batch after the cursor, in the epoch with this key."""
        if self._has_one_source and not self._batch_steps:
            return self._of_epoch(key)._in_blocks(key, cursor[0] if cursor else 0)
        return self._of_epoch(key)._starting_at(key, *(cursor or [0]))

    def step(self, key: int, number: int) -> Assignment:
        """Return the task for one batch, by its number."""
        return next(self._of_epoch(key)._starting_at(key, number * self._stride))

    def _in_blocks(self, key: int, first: int) -> Iterator[Assignment]:
        """Do as `_starting_at` does, for batches in sequence from one source. It plans several in the same calls."""
        stride, end, whole = self._stride, self._samples.length, self._shard.share(self._stride)
        steps, size = min(self._steps_at_once, _SAMPLES_AT_ONCE // len(whole) + 1), len(whole)
        slots = np.arange(size)
        while count := min(steps, (end - first) // stride):
            starts = range(first, first + count * stride, stride)
            positions = (np.array(starts)[:, None] + whole.start + slots).ravel()
            order_keys = np.full(len(positions), key, np.uint64)
            [(program, source, indices, _)] = self._samples.locate(positions, order_keys, slots)
            keys = sample_keys(order_keys, positions)
            for at, start in zip(range(0, len(positions), size), starts, strict=True):
                work = Work(program, source, indices[at : at + size], keys[at : at + size], slots)
                spares = partial(self._spares, key, start + whole.stop - 1) if self._shard.pad else None
                yield Assignment([work], [start + stride], self._batch, self._after_batch, spares)
            first += count * stride
        yield from self._starting_at(key, first)

    def _starting_at(self, key: int, start: int, cell: int | None = None) -> Iterator[Assignment]:
        cell = cell or self._stride
        order = self._batch_order(cell)
        end = self._end(cell)
        while start < end:
            stop = min(start + self._stride, end)
            if order:
                slots = np.arange(start, stop)
                batches, keys = order.trace(slots // cell, np.full(len(slots), key, np.uint64))
                positions = batches * cell + slots % cell
                filled = np.flatnonzero(positions < self._samples.length)
                count, share = len(filled), self._shard.share(len(filled))
                mine = filled[share.start : share.stop]
                positions, keys = positions[mine], keys[mine]
            else:
                count, share = stop - start, self._shard.share(stop - start)
                positions = np.arange(start + share.start, start + share.stop)
                keys = np.full(len(positions), key, np.uint64)
            start = stop
            if not share or (self._drop_last and count < self._stride):
                continue
            works = self._works(positions, keys, sample_keys(keys, positions))
            spares = partial(self._spares, key, int(positions[-1])) if self._shard.pad else None
            yield Assignment(works, [stop, cell] if order else [stop], self._batch, self._after_batch, spares)

    def _works(self, positions: Indices, order_keys: Keys, keys: Keys) -> list[Work]:
        found = self._samples.locate(positions, order_keys, np.arange(len(positions)))
        return [Work(program, source, indices, keys[slots], slots) for program, source, indices, slots in found]

    def _spares(self, key: int, last: int) -> Iterator[Work]:
        """Yield the samples after position `last` one by one, to replace a batch in which all are bad."""
        length = self._samples.length
        for position in range(last + 1, last + length):
            positions, keys = np.array([position % length]), np.full(1, key, np.uint64)
            yield from self._works(positions, keys, sample_keys(keys, -1 - positions))
