"""Plan the batches of an epoch whose length is not known in advance.

Every rank follows the whole stream and keeps its share of each global batch. That repeats the work up to the last
filter on each rank, and in return the ranks agree on the number of steps and on the cursor.
"""

import copy
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

from stoker.data.exec.dispatch import Dispatcher
from stoker.data.plan.bucket_plan import BucketPlan
from stoker.data.plan.indexed_plan import IndexedPlan
from stoker.data.plan.order import Samples, schedule_of
from stoker.data.plan.ranks import RankShare
from stoker.data.plan.read_ahead import with_reads_begun
from stoker.data.plan.shuffle_check import with_shuffle_check
from stoker.data.plan.streams import (
    Concatenated,
    GroupIntoBatches,
    Interleaved,
    Item,
    Iterated,
    Load,
    Positions,
    run_ahead,
    works_of,
)
from stoker.data.run.batching import Assignment, Work
from stoker.data.run.program import Program
from stoker.data.sequences.streams import packed_as_stream
from stoker.data.spec.index_steps import Repeat, Shuffle, Take
from stoker.data.spec.orders import can_be_ordered
from stoker.data.spec.recipe import (
    Batch,
    Cache,
    Filter,
    Joined,
    Map,
    Mixed,
    Operator,
    Packed,
    Recipe,
    Relabel,
    SampleStep,
)
from stoker.data.spec.sources import Records, Reiterable
from stoker.data.spec.steps import ENDLESS, IndexStep, Pairs, Stream, StreamPass, StreamStep


class StreamPlan:
    """One rank's batches of a recipe that is a stream."""

    _checks_batch_shuffle = True  # which reads the cursor of the samples

    def __init__(self, recipe: Recipe, shard: RankShare, fuse: bool) -> None:
        samples, self._batch, after = recipe.around_batch()
        self._shard = shard
        self._after_batch = Program([step for step in after if isinstance(step, SampleStep)], fuse)
        stride = (self._batch.size if self._batch else 1) * shard.world_size
        drop_last = bool(self._batch and self._batch.drop_last)
        samples = _shared_by_ranks(samples) if shard.world_size > 1 else samples
        self._groups = self._grouped(_stream_of(samples, (), fuse), samples, stride, drop_last)
        for number, step in enumerate(step for step in after if isinstance(step, IndexStep)):
            if isinstance(step, Shuffle) and number == 0 and not samples.has(Shuffle) and self._checks_batch_shuffle:
                self._groups = with_shuffle_check(self._groups, samples, step.buffer, stride)
            self._groups = self._groups.then(step)

    def _grouped(self, stream: Stream, samples: Recipe, size: int, drop_last: bool) -> Stream:
        """Return the lists of items that the ranks share, from the stream of the recipe `samples`."""
        return stream.then(GroupIntoBatches(size, drop_last))

    def check_cursor(self, cursor: Any) -> None:
        """Raise CursorError if this plan cannot have given the cursor."""
        self._groups.check_cursor(cursor)

    def assignments(self, key: int, cursor: Any, dispatcher: Dispatcher) -> Iterator[Assignment]:
        """Yield the task for each batch after the cursor, in the epoch with this key."""
        run = StreamPass(dispatcher)
        groups = self._groups.read(key, cursor, run)
        # The neighbours of a batch are the stand-ins for it, so skipping looks one batch ahead.
        needs_spares = dispatcher.runtime.skip and self._shard.pad
        end: tuple[list[Item], Any] = [], None
        pairs = pairwise(chain(groups, [end])) if needs_spares else ((group, end) for group in groups)
        previous: list[Item] = []
        for (group, after), (following, _) in pairs:
            if share := self._shard.share(len(group)):
                others = [*following, *group[: share.start], *group[share.stop :], *previous]
                spares = partial(_one_by_one, others) if needs_spares else None
                works = works_of(group[share.start : share.stop])
                failures, run.failures = run.failures, []
                yield Assignment(works, after, self._batch, self._after_batch, spares, failures)
            previous = group if needs_spares else []
        if run.failures:
            yield Assignment([], None, None, self._after_batch, None, run.failures)


Plan = IndexedPlan | StreamPlan


def plan_for(recipe: Recipe, shard: RankShare, fuse: bool) -> Plan:
    """Return the plan of one rank's batches. With `fuse`, neighbouring operators run as one stage."""
    if isinstance(source := recipe.source, Packed) and source.packing.is_bucket and not recipe.is_stream:
        return BucketPlan(recipe, source, shard, fuse)
    return (StreamPlan if recipe.is_stream else IndexedPlan)(recipe, shard, fuse)


@dataclass(eq=False)
class _Batches(Stream):
    """The finished batches of a plan, as the items of further steps. The cursor is the plan's."""

    plan: Plan
    later: Program

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        assignments = self.plan.assignments(key, cursor, run.dispatcher)
        if isinstance(self.plan, IndexedPlan):
            assignments = with_reads_begun(assignments, lambda task: task.works, run.dispatcher)
        tasks = ((each, each.works) for each in assignments)
        for result, works in run_ahead(tasks, run):
            run.failures += result.failures
            if result.samples:
                name = f"the batch before position {result.cursor}"
                yield Item(self.later, int(works[0].keys[0]), value=result.value, name=name), result.cursor

    def check_cursor(self, cursor: Any) -> None:
        self.plan.check_cursor(cursor)


def streamed(recipe: Recipe, in_lanes: bool = False) -> Recipe:
    """Return the recipe with its `stream` in place of each source that has one, unless a step needs indices.

    What is mixed, packed or bucketed keeps its length, unless it is to be dealt out `in_lanes`.
    """
    source, kinds = recipe.source, (Map, Filter, Relabel, Batch, Shuffle, Repeat, Take)
    if not all(type(step) in kinds or isinstance(step, StreamStep) for step in recipe.steps):
        return recipe
    functions = (step.function for step in recipe.steps if isinstance(step, Map))
    if any(isinstance(function, Operator) and function._needs_indices for function in functions):
        return recipe
    if isinstance(source, Packed) and in_lanes and (documents := streamed(source.documents, True)).has_iterable:
        later = recipe.steps[1:] if source.packing.is_bucket else recipe.steps  # without a bucket's own `Batch`
        return packed_as_stream(documents, source.packing).then(*later)
    if isinstance(source, Joined) and (not isinstance(source, Mixed) or (in_lanes and source.by == "samples")):
        parts = tuple(streamed(part, in_lanes) for part in source.parts)
        is_same = all(map(operator.is_, parts, source.parts))
        return recipe if is_same else replace(recipe, source=replace(source, parts=parts))
    if not isinstance(source, Records) or source.stream is None:
        return recipe
    (stream := copy.copy(source.stream)).is_test_split = source.is_test_split
    return replace(recipe, source=Reiterable(stream, True, source.classes))


def _shared_by_ranks(recipe: Recipe) -> Recipe:
    """Tell the sources that every rank will follow the whole stream. A pipe must know, since it is read only once."""
    source = recipe.source
    if isinstance(source, Joined):
        source = replace(source, parts=tuple(map(_shared_by_ranks, source.parts)))
    elif isinstance(source, Reiterable) and hasattr(source.items, "shared_by_ranks"):
        source = replace(source, items=source.items.shared_by_ranks())
    return replace(recipe, source=source)


def _one_by_one(items: list[Item]) -> Iterator[Work]:
    for item in items:
        yield from works_of([item])


def _stream_of(
    recipe: Recipe, later: Sequence[SampleStep], fuse: bool, part: str = "", later_buffer: int = 0
) -> Stream:
    """Return the stream of the recipe's items, which carry the `later` steps as work still to do.

    `later_buffer` is the largest buffer of the shuffles that follow, or 0 if none does.
    """
    source, last = recipe.source, recipe.steps[-1] if recipe.steps else None
    earlier = Recipe(source, recipe.steps[:-1])
    # A cache stays with the filters before it, since it knows samples by their place in the source.
    if isinstance(last, Map | Relabel) or (isinstance(last, Cache) and not recipe.has(Filter)):
        return _stream_of(earlier, (last, *later), fuse, part, later_buffer)
    if can_be_ordered(recipe) and not recipe.has(Batch):
        # A filter commutes with shuffling and repeating, so those still move indices alone.
        if not recipe.has(Filter):
            return Positions(Samples(recipe, later, fuse, part=part))
        samples = Samples(recipe, (), fuse, part=part)
        patience = 2 * recipe.source_size + 1000 if samples.length == ENDLESS else ENDLESS
        return Positions(samples).then(Load(Program(later, fuse), patience))
    if isinstance(last, Filter):
        return _stream_of(earlier, (last,), fuse, part, later_buffer).then(Load(Program(later, fuse)))
    if isinstance(last, Batch):
        return _Batches(plan_for(recipe, RankShare(pad=False), fuse), Program(later, fuse))
    if isinstance(last, StreamStep) and last.needs_values:
        return _stream_of(earlier, (), fuse, part).then(Load(Program(later, fuse))).then(last)
    if isinstance(last, Shuffle):
        stream = _stream_of(earlier, later, fuse, part, max(later_buffer, last.buffer))
        return (with_shuffle_check(stream, earlier, last.buffer) if last.buffer > later_buffer else stream).then(last)
    if last is not None:  # of the other steps, only a repeat passes on the same samples whatever their order
        return _stream_of(earlier, later, fuse, part, later_buffer if isinstance(last, Repeat) else 0).then(last)
    if isinstance(source, Reiterable):
        return Iterated(source, Program(later, fuse, part), bool(later_buffer))
    parts = enumerate(recipe.parts)
    streams = [_stream_of(each, later, fuse, f" of part {n}{part}", later_buffer) for n, each in parts]
    return (
        Interleaved(streams, schedule_of(source), source.until) if isinstance(source, Mixed) else Concatenated(streams)
    )
