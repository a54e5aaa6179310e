"""From the work for one training step to the task that makes its batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from stoker.data.chunk import Chunk, Failure
from stoker.data.exec.executor import BatchResult, BatchTask, Parts
from stoker.data.exec.runtime import Runtime, TaskContext
from stoker.data.output.memory import BatchMemory
from stoker.data.output.tree import size_in_bytes
from stoker.data.run.program import Program, name_of
from stoker.data.source import Source
from stoker.data.spec.recipe import Batch
from stoker.data.spec.sources import Listed, copied
from stoker.errors import SampleError
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.keys import derive_key

_MOST_BAD_SPARES = 1000


class Work(NamedTuple):
    """Samples of one source: their indices in it, their random keys, and their places in the batch."""

    program: Program
    source: Source
    indices: Indices
    keys: Keys
    slots: Indices
    fetched: Any = None  # as in `Chunk`

    def run(self, batch: BatchMemory | None, task: TaskContext) -> Chunk:
        """Load the samples and take them through the program."""
        source, indices = self.source, self.indices
        if task.runtime.rng.has_code and isinstance(source, Listed):  # it may edit them, and then be run on them again
            numbers, indices = indices.tolist(), np.arange(len(indices))
            source = Listed([copied(source.read(n)) for n in numbers], list(map(source.name, numbers)))
        chunk = Chunk(source, indices, self.keys, self.slots, task)
        chunk.fetched = self.fetched
        return self.program.run(chunk, batch)

    def chunks(self, parts: int = 1) -> Iterator["Work"]:
        """Split the work into chunks that can run on different threads: at least `parts`, if they are long enough."""
        size = self.program.chunk_size(self.source, len(self.slots), parts)
        if 0 < len(self.slots) <= size:
            yield self
            return
        for start in range(0, len(self.slots), size):
            part = slice(start, start + size)
            yield Work(self.program, self.source, self.indices[part], self.keys[part], self.slots[part], self.fetched)


@dataclass
class Assignment(BatchTask):
    """The task that makes one rank's batch for one training step."""

    works: list[Work]
    cursor: Any  # where the epoch stands once this is delivered, as plain JSON values
    batch: Batch | None
    after_batch: Program
    spares: Callable[[], Iterable[Work]] | None  # single samples to stand in if all of these are bad
    failures: list[Failure] = field(default_factory=list)  # met on the way here, by a stream

    def split(self, runtime: Runtime) -> Parts:
        size = sum(len(work.slots) for work in self.works)
        memory = BatchMemory(size, runtime.pool) if self.batch and self.batch.collate is None else None
        parts = -(-runtime.parts_wanted // max(1, len(self.works)))
        functions = [partial(chunk.run, memory) for work in self.works for chunk in work.chunks(parts)]
        if not functions:  # only the end of a stream, with failures to report
            return Parts([lambda _: BatchResult(failures=self.failures)])
        return Parts(functions, partial(self._deliver, memory, size))

    def _deliver(
        self, memory: BatchMemory | None, size: int, chunks: list[Chunk], task: TaskContext
    ) -> BatchResult[Failure]:
        """Make the batch of the finished chunks, and run the steps that follow `batch` on it."""
        if memory is not None and not self.after_batch and (value := _filled(memory, chunks)):
            task.clock.lap("batch", size)
            return BatchResult(value, size, 1 + memory.nbytes, self.cursor, self.failures[:])
        failures = sorted((failure for chunk in chunks for failure in chunk.failures), key=lambda f: f.slot)
        if failures and not task.runtime.skip:
            raise failures[0].error()
        if failures:
            memory, chunks = None, [chunk for chunk in chunks if len(chunk)]
        if not chunks and self.spares is not None:
            chunks = _load_spares(self.spares(), size, failures, task)
        result = BatchResult(cursor=self.cursor, failures=self.failures + failures)
        if not chunks:
            return result
        result.samples = sum(map(len, chunks))
        value = self._assemble(chunks, self.batch, memory, task)
        if self.after_batch:
            first = min(chunks, key=lambda chunk: chunk.slots[0])
            source = Listed([value], [f"the batch that begins with {first.name(0)}"], is_ours=memory is not None)
            zero = np.zeros(1, np.int64)
            chunk = self.after_batch.run(Chunk(source, zero, first.keys[:1], zero, task), None)
            if chunk.failures:  # a whole batch is no odd sample, so it is never skipped
                failure = chunk.failures[0]
                raise SampleError(f"{failure.sample}: {failure.problem}") from failure.cause
            [value] = chunk.whole_samples()
        result.value, result.nbytes = value, 1 + size_in_bytes(value)
        task.clock.lap("batch", result.samples)
        return result

    def _assemble(self, chunks: list[Chunk], batch: Batch | None, memory: BatchMemory | None, task: TaskContext) -> Any:
        """Collate the chunks' samples, apart from the fields that are in the batch's memory already."""
        if memory is not None and (whole := _filled(memory, chunks)):
            return whole
        placed: dict[str, Any] = {
            name: array
            for name, array in (memory.arrays.items() if memory else ())
            if all(name in chunk.table and chunk.table[name].column is array for chunk in chunks)
        }
        for chunk in chunks:
            for name in placed:  # a blank keeps the field's place among the others
                chunk.set_field(name, [None] * len(chunk))
        entries = in_slot_order(chunks)
        samples = [sample for _, _, sample in entries]
        if batch is None:
            return samples[0]

        def name_at(i: int) -> str:
            return entries[i][0].name(entries[i][1])

        if batch.collate is None:
            if memory is not None and (tuples := memory.tuples_in(samples)):
                samples, placed = [sample | dict.fromkeys(tuples) for sample in samples], placed | tuples
            value = batch.objects.collate(samples, name_at, task.runtime.pool, batch.pad)
            return {**value, **placed} if placed else value
        try:
            return task.call_once(batch.collate, samples, derive_key(int(entries[0][0].keys[entries[0][1]]), -7))
        except Exception as error:
            raise SampleError(
                f"The batch that begins with {name_at(0)}: collate={name_of(batch.collate)} "
                f"raised {type(error).__name__}: {error}"
            ) from error


def _filled(memory: BatchMemory, chunks: list[Chunk]) -> dict[str, Any] | None:
    """Return the batch if the chunks have written all their fields to its memory, and none has lost a sample."""
    arrays = memory.arrays
    for chunk in chunks:
        if chunk.failures or chunk.samples is not None or len(chunk.table) != len(arrays):
            return None
        for name, rows in chunk.table.items():
            if rows.column is not arrays.get(name):
                return None
    return {name: arrays[name] for name in chunks[0].table}


def in_slot_order(chunks: Sequence[Chunk]) -> list[tuple[Chunk, int, Any]]:
    """Return (chunk, number in the chunk, sample) for each sample, in the order of the batch."""
    entries = [(chunk, i, sample) for chunk in chunks for i, sample in enumerate(chunk.whole_samples())]
    return sorted(entries, key=lambda entry: int(entry[0].slots[entry[1]]))


def _load_spares(spares: Iterable[Work], size: int, failures: list[Failure], task: TaskContext) -> list[Chunk]:
    """Load other samples for a batch that has none left, so that this rank still takes the step."""
    chunks: list[Chunk] = []
    for work in islice(spares, size + _MOST_BAD_SPARES):
        chunk = work._replace(slots=np.array([len(chunks)])).run(None, task)
        failures += chunk.failures
        chunks += [chunk] if len(chunk) else []
        if len(chunks) == size:
            break
    if not chunks:
        first = failures[0]
        raise SampleError(
            f"A whole batch is bad, and so is every sample tried in its place. "
            f"The first was {first.sample}: {first.problem}"
        ) from first.cause
    return chunks
