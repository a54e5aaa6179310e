"""The streams that plans start from, and the steps that plans add. `spec.steps` has their protocol.

Items stay unread, with their remaining steps attached, for as long as possible, so that a rank works only on those
that it keeps.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stoker.data.chunk import Chunk, Failure
from stoker.data.exec.dispatch import Job
from stoker.data.exec.executor import BatchTask, Parts
from stoker.data.exec.runtime import Guard, Runtime, TaskContext
from stoker.data.plan.indexed_plan import sample_keys
from stoker.data.plan.order import Samples
from stoker.data.plan.read_ahead import with_reads_begun
from stoker.data.run.batching import Work, in_slot_order
from stoker.data.run.program import Program
from stoker.data.sequences.mixture import Schedule
from stoker.data.source import Source
from stoker.data.spec.sources import Listed, RecordStream, Reiterable, copied
from stoker.data.spec.steps import (
    ENDLESS,
    Pairs,
    Step,
    Stream,
    StreamPass,
    batched,
    cursor_list,
    cursor_number,
    require_reached,
)
from stoker.errors import SampleError, StokerError, UsageError
from stoker.kernels.keys import derive_key

T = TypeVar("T")
_CHUNK, _TURNS_AT_ONCE = 32, 256


class Item(NamedTuple):
    """One element of a stream, with the `program` that it has yet to go through and its random `key`.

    It is sample `number` of `source`; or, without a source, `value`, which errors call `name`.
    """

    program: Program
    key: int
    source: Source | None = None
    number: int = 0
    value: Any = None
    name: str = ""


def works_of(items: Sequence[Item]) -> list[Work]:
    """Return the work that makes these items, grouped by program and source."""
    groups: dict[tuple[int, int], list[int]] = {}
    for slot, item in enumerate(items):
        groups.setdefault((id(item.program), id(item.source)), []).append(slot)
    works = []
    for slots in groups.values():
        own = [items[slot] for slot in slots]
        source, indices = own[0].source, np.array([item.number for item in own])
        if source is None:
            source, indices = Listed([i.value for i in own], [i.name for i in own]), np.arange(len(own))
        keys = np.array([item.key for item in own], np.uint64)
        works.append(Work(own[0].program, source, indices, keys, np.array(slots)))
    return works


@dataclass(eq=False)
class Positions(Stream):
    """The samples of a recipe that has a length, in order. The cursor counts them."""

    samples: Samples
    first: int = 0
    stride: int = 1

    def lane(self, number: int, count: int) -> Stream:
        return replace(self, first=number, stride=count)

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        samples = self.samples.of_epoch(key)
        for start in range(cursor or self.first, samples.length, _CHUNK * self.stride):
            where = np.arange(start, min(start + _CHUNK * self.stride, samples.length), self.stride)
            order_keys = np.full(len(where), key, np.uint64)
            keys, items = sample_keys(order_keys, where).tolist(), {}
            for program, source, indices, slots in samples.locate(where, order_keys, np.arange(len(where))):
                for index, slot in zip(indices.tolist(), slots.tolist(), strict=True):
                    items[slot] = Item(program, keys[slot], source, index)
            for slot in range(len(where)):
                yield items[slot], start + (slot + 1) * self.stride

    def check_cursor(self, cursor: Any) -> None:
        cursor_number(cursor, self.samples.length)


@dataclass(eq=False)
class Iterated(Stream):
    """The values of an iterable. The cursor counts them, and resuming reads past so many without running any step.

    With `is_shuffled`, a shuffle follows, so a `RecordStream` may mix its files.
    """

    source: Reiterable
    program: Program
    is_shuffled: bool
    part: tuple[int, int] | None = None  # the number of its lane, and how many there are

    def lane(self, number: int, count: int) -> Stream:
        if not has_lanes(self.source.items):
            raise UsageError(
                f"share_shards cannot deal out a {type(self.source.items).__name__}, which can be read at only one "
                "place at a time. Leave share_shards out."
            )
        return replace(self, part=(number, count))

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        runtime, items = run.dispatcher.runtime, self.source.items
        values: Any
        own_key, (first, stride) = key, self.part or (0, 1)
        if isinstance(items, RecordStream):  # ours, so it needs no guard or copy, and names its records
            if self.part:
                items, own_key, first, stride = items.lane(first, stride) or items, derive_key(key, -9, first), 0, 1
            values = items.records(key if self.is_shuffled else None, runtime.check)
            what, stage, guard = f"the stream of records{self.program.part}", "read", None
        else:
            what, stage = f"the {type(items).__name__}{self.program.part}", "iterate"
            values, guard = self._users_values(what), None if self.source.threadsafe else Guard.of(items)
        with contextlib.closing(values):
            for number in count():
                task = TaskContext(runtime)
                task.check()
                if guard is None:
                    record = next(values, None)
                else:
                    with task.turn(guard):
                        record = next(values, None)
                if record is None:
                    require_reached(cursor, number, what)
                    return
                task.clock.lap(stage, 1)
                runtime.stats.add(task.clock.stages.values())
                if number >= (cursor or 0) and number % stride == first:
                    yield Item(self.program, derive_key(own_key, -2, number), None, 0, *record), number + 1

    def _users_values(self, what: str) -> Iterator[tuple[Any, str]]:
        """Yield each value with its name. It is a copy, since the iterable may refill one buffer."""
        number = 0
        try:
            for value in self.source.items:
                yield copied(value), f"item {number} of {what}"
                number += 1
        except StokerError:
            raise
        except Exception as error:
            raise SampleError(f"item {number} of {what}: iterating raised {type(error).__name__}: {error}") from error

    def check_cursor(self, cursor: Any) -> None:
        cursor_number(cursor)


def has_lanes(items: Any) -> bool:
    """Return whether an iterable can be dealt out, for which it must be readable at several places at once."""
    return items.lane(0, 1) is not None if isinstance(items, RecordStream) else not hasattr(items, "__next__")


@dataclass(eq=False)
class Concatenated(Stream):
    """The parts of a concat, one after another. The cursor is [the number of the part, the cursor within it]."""

    parts: list[Stream]

    def lane(self, number: int, count: int) -> Stream:
        return Concatenated([part.lane(number, count) for part in self.parts])

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        first, inner = cursor or (0, None)
        for number in range(first, len(self.parts)):
            for item, after in self.parts[number].read(derive_key(key, -3, number), inner, run):
                yield item, [number, after]
            inner = None

    def check_cursor(self, cursor: Any) -> None:
        number, inner = cursor_list(cursor, 2)
        self.parts[cursor_number(number, len(self.parts) - 1)].check_cursor(inner)


@dataclass(eq=False)
class Interleaved(Stream):
    """The parts of a mix, in turns. The cursor is [the position, [the pass, the cursor in it] for each part]."""

    parts: list[Stream]
    schedule: Schedule
    until: str
    lane_number: int | None = None

    def lane(self, number: int, count: int) -> Stream:
        return replace(self, parts=[part.lane(number, count) for part in self.parts], lane_number=number)

    def _turns(self, start: int) -> Iterator[int]:
        # Each lane is a turn further on, or a global batch that has one sample of each would all be from one part.
        for first in count(start + (self.lane_number or 0), _TURNS_AT_ONCE):
            yield from self.schedule.draws(np.arange(first, first + _TURNS_AT_ONCE))[0].tolist()

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        start, places = (cursor[0], list(cursor[1])) if cursor else (0, list[Any]([[0, None]] * len(self.parts)))
        readers: dict[int, Pairs] = {}
        drawn = np.flatnonzero(self.schedule.quotas).tolist()
        for position, owner in enumerate(self._turns(start), start + 1):
            while True:
                number, inner = places[owner]
                if owner not in readers:
                    readers[owner] = self.parts[owner].read(derive_key(key, -3, owner, number), inner, run)
                if (pair := next(readers[owner], None)) is not None:
                    break
                if inner is None:
                    remedy = ". Leave it out, or give it the weight 0."
                    if self.lane_number is not None:
                        remedy = f" in lane {self.lane_number}. Leave it out, or pass a smaller number as share_shards."
                    raise UsageError(f"Part {owner} of the mix has no samples{remedy}")
                places[owner] = [number + 1, None]
                del readers[owner]
                if self.until == "first" or all(places[each][0] for each in drawn):
                    return
            places[owner] = [number, pair[1]]
            yield pair[0], [position, list(places)]

    def check_cursor(self, cursor: Any) -> None:
        position, places = cursor_list(cursor, 2)
        cursor_number(position)
        for part, place in zip(self.parts, cursor_list(places, len(self.parts)), strict=True):
            number, inner = cursor_list(place, 2)
            cursor_number(number)
            if inner is not None:
                part.check_cursor(inner)


def run_ahead(tasks: Iterator[tuple[BatchTask, T]], run: StreamPass) -> Iterator[tuple[Any, T]]:
    """Yield the value of each task with its tag, while the next few tasks are already running."""
    dispatcher = run.dispatcher
    running: deque[tuple[Job, T]] = deque()
    while True:
        for task, tag in islice(tasks, max(0, dispatcher.lead + 1 - len(running))):
            running.append((dispatcher.submit(task), tag))
        if not running:
            return
        job, tag = running.popleft()
        yield dispatcher.wait(job), tag


@dataclass
class _Loading(BatchTask):
    """A task whose value is two dicts by slot: the failures, and the (sample, name) of what the filters keep."""

    works: list[Work]

    def split(self, runtime: Runtime) -> Parts:
        def combine(chunks: list[Chunk], _: TaskContext) -> tuple[dict[int, Failure], dict[int, Any]]:
            kept = {int(chunk.slots[i]): (sample, chunk.name(i)) for chunk, i, sample in in_slot_order(chunks)}
            return {failure.slot: failure for chunk in chunks for failure in chunk.failures}, kept

        return Parts([partial(chunk.run, None) for work in self.works for chunk in work.chunks()], combine)


@dataclass(eq=False)
class Load(Step):
    """Runs the steps that the items carry, and passes on the values that their filters keep, to go through `later`.

    It raises after more than `patience` items in a row have been dropped.
    """

    later: Program
    patience: int = ENDLESS

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        chunks = batched(stream.read(key, cursor, run), _CHUNK)
        tasks: Iterator[tuple[_Loading, Any]] = ((_Loading(works_of([i for i, _ in each])), each) for each in chunks)
        if isinstance(stream, Positions):  # to look ahead in any other would run its steps early
            tasks = with_reads_begun(tasks, lambda task: task[0].works, run.dispatcher)
        refused = 0
        for (failed, kept), chunk in run_ahead(tasks, run):
            for slot, (item, after) in enumerate(chunk):
                refused = 0 if slot in kept else refused + 1
                if slot in kept:
                    yield Item(self.later, item.key, None, 0, *kept[slot]), after
                elif slot in failed and not run.dispatcher.runtime.skip:
                    raise failed[slot].error()
                elif slot in failed:
                    run.failures.append(failed[slot])
                if refused > self.patience:
                    raise UsageError("The filter keeps no sample, so repeat() would never yield. Check the filter.")


@dataclass(eq=False)
class GroupIntoBatches(Step):
    """Gathers items in lists of `size`, from each of which the ranks make one batch."""

    size: int
    drop_last: bool

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        for chunk in batched(stream.read(key, cursor, run), self.size):
            if len(chunk) == self.size or not self.drop_last:
                yield [item for item, _ in chunk], chunk[-1][1]
