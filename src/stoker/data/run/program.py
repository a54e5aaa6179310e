"""The stages that a chunk goes through, made from a recipe's maps and filters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from stoker.conventions import BOXES, LABELS, MASK, USUAL_KINDS, object_count, sample_check_for
from stoker.data.chunk import Chunk, Rows, Stage
from stoker.data.exec.runtime import Guard
from stoker.data.output.memory import BatchMemory
from stoker.data.output.tree import like
from stoker.data.source import Source
from stoker.data.spec.recipe import Cache, Filter, Map, Operator, Relabel, SampleStep, SampleStore, is_idle, is_random
from stoker.data.spec.sources import Columns, Listed, Records
from stoker.data.spec.steps import ENDLESS
from stoker.errors import StokerWarning, UsageError
from stoker.kernels.array_types import Indices

# Small enough to share one batch among all cores, large enough that handing it out costs little.
_CHUNK_SAMPLES, _MOST_READ_SAMPLES = 8, 128
_CHUNK_BYTES = 4 << 20


class Program:
    """Reads a chunk's samples, from the source or a cache, and takes them through a list of stages.

    With `fuse`, neighbouring operators become one stage. Without, each step runs on whole samples.
    """

    def __init__(self, steps: Sequence[SampleStep], fuse: bool, part: str = "", source: Source | None = None) -> None:
        """`part` says, for errors, which part of a concat this is. A cache needs the `source`."""
        self._fuse, self.part = fuse, part
        self._cached: tuple[SampleStore, Program] | None = None
        for number, step in reversed(list(enumerate(steps))):
            if isinstance(step, Cache):
                before, steps = steps[:number], steps[number + 1 :]
                store = next(each for each in step.stores if each.serves(source, before))
                self._cached = store, Program(before, fuse, part, source)
                break
        self._stages: list[Stage] = []
        self._chunk_sizes: dict[Source, int] = {}
        for fuser, group in groupby((each for each in steps if not is_idle(each)), key=_fuser_of):
            run: list[Any] = list(group)
            if fuser is None:
                self._stages += [_Relabelling(c) if isinstance(c, Relabel) else _Call(c) for c in run]
            else:
                chain = [(step.function, step.salt) for step in run]
                self._stages += [fuser(chain)] if fuse else [fuser([pair]) for pair in chain]

    def __bool__(self) -> bool:
        return bool(self._stages)

    def chunk_size(self, source: Source, count: int, parts: int) -> int:
        """Return the length of the chunks for `count` samples of a source, which `parts` threads should share."""
        if (longest := self._chunk_sizes.get(source)) is None:
            longest = self._longest_chunk(source)
        # A shorter chunk costs the same Python, so the threads' wish is met only down to an eighth of the length.
        length = min(longest, max(-(-count // parts), longest // 8, _CHUNK_SAMPLES))
        return -(-count // -(-count // length)) if count else length

    def _longest_chunk(self, source: Source) -> int:
        if source.record_bytes and not self._cached and all(stage.chunk_size({}) for stage in self._stages):
            return max(_CHUNK_SAMPLES, _CHUNK_BYTES // source.record_bytes)
        if source.remote is not None and self._stages and isinstance(source, Columns):
            if not any(isinstance(stage, _Call) for stage in self._every_stage()):
                return max(_CHUNK_SAMPLES, min(_CHUNK_BYTES // source.remote.usual_bytes, _MOST_READ_SAMPLES))
            return _CHUNK_SAMPLES
        columns = source.columns if isinstance(source, Columns) else {}
        # A first stage that makes columns of its own can say what the others will be given.
        if not self._cached and self._stages and (columns_from := getattr(self._stages[0], "columns_from", None)):
            columns = columns_from(source)
        if not columns:
            return _CHUNK_SAMPLES
        arrays = [column for column in columns.values() if isinstance(column, np.ndarray)]
        by_bytes = _CHUNK_BYTES * len(source) // max(1, sum(array.nbytes for array in arrays))
        size = min([by_bytes, *(stage.chunk_size(columns) or 0 for stage in self._every_stage())])
        if self._cached or len(arrays) < len(columns):
            # Fields that must be read gain by longer chunks only if operators read them.
            size = min(size, _MOST_READ_SAMPLES) if self._stages else 0
        return self._chunk_sizes.setdefault(source, max(_CHUNK_SAMPLES, size))

    def _every_stage(self) -> list[Stage]:
        """Return the stages, with those that fill the cache."""
        return [*(self._cached[1]._every_stage() if self._cached else ()), *self._stages]

    def uncached(self, indices: Indices) -> Indices:
        """Return those of these samples that must be read from the source, since no cache has them."""
        return indices if self._cached is None else self._cached[1].uncached(self._cached[0].lacking(indices))

    def run(self, chunk: Chunk, batch: BatchMemory | None) -> Chunk:
        """Load the chunk and run every stage on it. With a `batch`, arrays may be written straight there."""
        source, chunk.part = chunk.source, self.part
        chunk.is_shared = not (type(source) is Listed and source.is_ours)
        if self._cached is not None:
            viewed = getattr(self._stages[0], "replaces", None) if self._stages else None
            self._cached[0].fill(chunk, self._cached[1].run, viewed)
        elif isinstance(source, Columns):
            source.load(chunk)
        elif isinstance(source, Records):
            if source.load_into(chunk, None if self._stages else batch):
                return chunk
            chunk.sweep()
        else:
            indices = chunk.indices.tolist()
            guard = None if source.users_code is None else Guard.of(source.users_code)
            if source.is_users:
                chunk.samples = chunk.each_of_users("reading", lambda i: source.read(indices[i]), guard, -1)
            else:
                chunk.samples = chunk.each("reading", lambda i: source.read(indices[i]))
            chunk.clock.lap("read", len(chunk))
            chunk.sweep()
        for stage in self._stages:
            if not self._fuse:
                chunk.whole_samples()
            if len(chunk):
                stage(chunk, batch if stage is self._stages[-1] else None)
                chunk.sweep()
        chunk.load_fields()
        for failure in chunk.failures:
            if isinstance(failure.cause, StokerWarning):  # the user has made it an error, and the sample is not bad
                raise failure.cause
        if batch is not None:
            _copy_arrays(chunk, batch)
        return chunk


def name_of(function: Callable[..., Any]) -> str:
    """Return a function's name. A lambda's includes its line, since a pipeline may have several."""
    function = getattr(function, "func", function)  # functools.partial
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    code = getattr(inspect.unwrap(function), "__code__", None)  # a wrapper, such as a cache, takes on the name
    return f"lambda at line {code.co_firstlineno}" if code else "lambda"


def _fuser_of(step: SampleStep) -> Callable[[Sequence[tuple[Any, int]]], Stage] | None:
    return step.function._fuse if isinstance(step, Map) and isinstance(step.function, Operator) else None


def _copy_arrays(chunk: Chunk, batch: BatchMemory) -> None:
    """Move rows of arrays into the batch here, where every worker takes a share of the copying."""
    is_work = False  # copying labels takes less time than reading the clocks
    for field, (column, indices) in chunk.table.items():
        if not isinstance(column, np.ndarray) or column is batch.arrays.get(field):
            continue
        if column.dtype.kind in "biufc" and (out := batch.claim(field, column.shape[1:], column.dtype)) is not None:
            out[chunk.slots] = column[indices]
            chunk.table[field] = Rows(out, chunk.slots)
            is_work |= column.ndim > 1
    if is_work:
        chunk.clock.lap("batch", 0)


class _Call:
    """The stage that calls a user's function for each sample."""

    def __init__(self, step: Map | Filter) -> None:
        assert callable(step.function)
        self._step, self._function = step, step.function
        self._name = f"{'filter' if isinstance(step, Filter) else 'map'}({name_of(step.function)})"
        self._wants_rng = is_random(step.function)
        self._guard = None if step.threadsafe else Guard.of(step.function)
        self._check_sample = sample_check_for(step.function)

    def chunk_size(self, columns: Mapping[str, Any]) -> None:
        return None

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        samples = chunk.whole_samples()

        def call(i: int) -> Any:
            if self._check_sample:
                self._check_sample(self._name, samples[i])
            if self._wants_rng:
                rng = np.random.Generator(np.random.PCG64([int(chunk.keys[i]), self._step.salt]))
                result = self._function(samples[i], rng=rng)
            else:
                result = self._function(samples[i])
            if isinstance(self._step, Filter):
                if not result:
                    chunk.drop(i)
                return samples[i]
            if result is None:
                raise UsageError(f"{self._name} returned None. Return the sample; to drop it, use filter.")
            return result

        chunk.samples = chunk.each_of_users(self._name, call, self._guard, self._step.place)
        chunk.is_shared = True
        chunk.clock.lap(self._name, len(chunk))


class _Relabelling:
    """The stage that gives a part of a concat the labels of the merged classes."""

    def __init__(self, step: Relabel) -> None:
        self._merged, self._count = step.merged, len(step.labels)
        self._mask_type = np.min_scalar_type(step.labels.max(initial=0))

    def chunk_size(self, columns: Mapping[str, Any]) -> int:
        return ENDLESS

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        rows = chunk.table.get("label")
        if rows is None and LABELS in chunk.table and BOXES in chunk.table:  # the image stays encoded
            column, indices = chunk.table[LABELS]
            chunk.set_field(LABELS, chunk.each("concat", lambda i: self._merged(np.asarray(column[indices[i]], int))))
            return
        if rows is not None and isinstance(rows.column, list) and all(type(each) is int for each in rows.column):
            rows = Rows(np.array(rows.column), rows.indices)
        if rows is not None and isinstance(rows.column, np.ndarray):
            chunk.table["label"] = Rows(self._merged(rows.column[rows.indices]), np.arange(len(chunk)))
        else:
            samples = chunk.whole_samples()
            chunk.samples = chunk.each("concat", lambda i: self._relabelled(samples[i]))

    def _relabelled(self, sample: Any) -> Any:
        if isinstance(sample, Mapping) and "label" in sample:
            return {**sample, "label": int(self._merged(int(sample["label"])))}
        if isinstance(sample, Mapping) and LABELS in sample and object_count(sample, USUAL_KINDS) is not None:
            return {**sample, LABELS: self._merged(np.asarray(sample[LABELS], int))}
        if isinstance(sample, Mapping) and np.ndim(sample.get(MASK, 0)) == 2:
            mask = np.asarray(sample[MASK])
            is_class = mask < self._count  # a larger value, such as 255, marks pixels to ignore
            merged = np.where(is_class, self._merged(mask * is_class), mask)
            return {**sample, MASK: merged.astype(np.promote_types(mask.dtype, self._mask_type))}
        if isinstance(sample, tuple | list) and len(sample) == 2:
            return like(sample, (sample[0], int(self._merged(int(sample[1])))))
        raise UsageError(
            'concat merges classes by name, so it needs dicts with a "label", or (input, label) pairs. '
            "Apply the map that changes this after concat."
        )
