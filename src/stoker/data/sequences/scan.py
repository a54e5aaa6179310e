"""One pass over all samples of a source, for their tokens or their sizes. It is made once, whoever asks first.

The samples are divided into shards. Each is made by the process that gets its lock and is then replaced whole, so
ranks share the work, and a run that is killed loses only the shards at hand.
"""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.cache.fingerprint import fingerprint
from stoker.data.chunk import Chunk
from stoker.data.exec.executor import BatchTask, Parts
from stoker.data.exec.inline import run_task
from stoker.data.exec.rng import GlobalRng
from stoker.data.exec.runtime import Runtime, TaskContext
from stoker.data.run.program import Program
from stoker.data.sequences.shards import VERSION, Shard
from stoker.data.source import Source
from stoker.data.spec.recipe import Cache, Map, Operator, SampleStep, is_users, parses
from stoker.data.spec.sources import Columns
from stoker.errors import SampleError, as_storage_error
from stoker.host.cores import available_cores
from stoker.host.progress import progress
from stoker.kernels.array_types import Indices
from stoker.storage.cache import cache_folder
from stoker.storage.stamps import Stamps, track_every_open, tracking_reads

_FEWEST_SAMPLES, _MOST_SAMPLES, _USUAL_SHARDS = 1024, 32768, 1024  # of a shard; of a source
_ALWAYS_ALLOWED, _ALLOWED_SHARE = 10, 0.01  # of bad samples


class DrawsError(Exception):
    """The steps draw from a global generator, so what they give must not be kept."""


class Reading(ABC):
    """What a scan takes from the samples. `identity` has all that the result depends on, besides them."""

    title: str
    identity: Any
    field: Any = None  # the only one that it needs, if so
    at_once = 64
    token_bytes = 0  # if it gives tokens, which random steps would make wrong

    @abstractmethod
    def take(self, sample: Any) -> Any:
        """Return what is needed of one sample, or raise DataError."""

    @abstractmethod
    def digest(self, taken: list[Any], bad: list[int]) -> Shard:
        """Return the shard of some samples. Those that a filter drops, and the `bad` ones, were taken as None.

        A bad one gets a length of 1, so that an epoch comes to it, and reports or skips it like any other.
        """


def steps_for(field: Any, steps: Sequence[SampleStep]) -> list[SampleStep]:
    """Return the steps without those last operators that leave this field alone."""
    kept = list(steps)
    while kept and isinstance(last := kept[-1], Map) and isinstance(last.function, Operator):
        if parses(last) or last.function._changes(field):
            break
        kept.pop()
    return kept


def _without_stream(source: Source) -> Source:
    """Return the source as `indexed=True` opens it, so that both ways share their tokens."""
    if getattr(source, "stream", None) is not None:
        del vars(source := copy.copy(source))["stream"]
    return source


@dataclass
class _Taking(BatchTask):
    """A task whose value is the chunk of these samples, with what `take` has made of each."""

    program: Program
    source: Source
    indices: Indices
    take: Callable[[Any], Any]

    def split(self, runtime: Runtime) -> Parts:
        return Parts([self._run])

    def _run(self, task: TaskContext) -> Chunk:
        chunk = Chunk(self.source, self.indices, self.indices.astype(np.uint64), np.arange(len(self.indices)), task)
        samples = self.program.run(chunk, None).whole_samples()
        chunk.samples = chunk.each("reading", lambda i: self.take(samples[i]))
        chunk.sweep()
        return chunk


class Scan:
    """The pass over one source, after these steps. Without `is_kept`, nothing is written."""

    def __init__(self, source: Source, steps: Sequence[SampleStep], reading: Reading, is_kept: bool = True) -> None:
        steps = [step for step in steps if not isinstance(step, Cache)]
        if reading.field is not None:
            steps = steps_for(reading.field, steps)
        self._source, self._steps, self._reading = source, steps, reading
        self._has_users_code = source.is_users or any(map(is_users, steps))
        self.shard_size = min(max(_FEWEST_SAMPLES, -(-len(source) // _USUAL_SHARDS)), _MOST_SAMPLES)
        self.folder: Path | None = None
        self.stamps: Stamps = {}  # of the files that the source and the steps name
        if is_kept:
            with tracking_reads(self.stamps):
                self._code = self._fingerprint_code()
                remote = source.remote.identity() if source.remote is not None else None
                own = None if source.is_users else _without_stream(source)
                name = fingerprint((reading.identity, self._code, own, remote), skips_lazy=True)
            self.folder = cache_folder() / "tokens" / f"{name}.v{VERSION}"
        if not steps and isinstance(source, Columns) and reading.field in source.columns:
            self._source = Columns({reading.field: source.columns[reading.field]}, None, source.name)
        # Only the calls that take turns are watched for draws.
        self._program = Program([replace(each, threadsafe=False) if is_users(each) else each for each in steps], True)

    def _fingerprint_code(self) -> str:
        steps = [(type(step), getattr(step, "function", step)) for step in self._steps]
        return fingerprint((steps, self._source if self._source.is_users else None), skips_lazy=True)

    def code_has_changed(self) -> bool:
        """Whether the user's functions, or the values that they refer to, differ from when the scan was made."""
        return self._has_users_code and self._fingerprint_code() != self._code

    def path(self, number: int) -> Path:
        """Return the file of a shard."""
        assert self.folder is not None
        return self.folder / f"{number:06d}.shard"

    def span(self, number: int) -> range:
        """Return the samples of a shard."""
        return range(number * self.shard_size, min((number + 1) * self.shard_size, len(self._source)))

    def run(self, reach: int) -> Shard:
        """Return what the shards of the first `reach` samples hold, less their tokens. Missing ones are made."""
        count = -(-reach // self.shard_size)
        total, notes = self.span(count - 1).stop if count else 0, dict[int, Shard]()
        nothing = self._reading.digest([], [])
        sizes = np.empty((len(nothing.sizes), total), np.int32)

        def add(number: int, shard: Shard | None) -> None:
            if shard is not None:
                sizes[:, self.span(number).start : self.span(number).stop] = shard.sizes
                notes[number] = replace(shard, sizes=nothing.sizes, tokens=[])

        for number in range(count):
            add(number, self._stored(number))
        if missing := [number for number in range(count) if number not in notes]:
            with (
                as_storage_error(f"Cannot write {self.folder}", "Free some space, or set STOKER_CACHE."),
                progress(self._reading.title, total) as advance,
                contextlib.closing(self._made(missing, advance)) as made,
            ):
                advance(total - sum(len(self.span(number)) for number in missing))
                for number, shard in made:
                    add(number, shard)
        whole = replace(Shard.joined([nothing, *(notes[number] for number in range(count))]), sizes=sizes)
        if len(whole.bad) > max(_ALWAYS_ALLOWED, _ALLOWED_SHARE * total):
            raise SampleError(
                f"{len(whole.bad):,} of {total:,} samples are bad. Repair or remove them. The first is {whole.problem}"
            )
        return whole

    def _stored(self, number: int) -> Shard | None:
        if self.folder is None:
            return None
        return Shard.read(self.path(number), len(self.span(number)), self._reading.token_bytes)

    def _made(self, numbers: list[int], advance: Callable[[int], None]) -> Any:
        """Yield each of these shards with its number: first those that nobody else is making, then the others."""
        self._runtime, self._changes_itself = Runtime(GlobalRng(self._has_users_code)), None
        if self._has_users_code and self.folder is not None:
            track_every_open()
        threads = ThreadPoolExecutor(available_cores() + 1, "scan")
        pending: deque[tuple[int, contextlib.ExitStack, list[Future[Shard]]]] = deque()

        def finished(leave: int) -> Iterator[tuple[int, Shard]]:
            while len(pending) > leave:
                number, lock, futures = pending[0]
                for future in futures:
                    advance(future.result().sizes.shape[1])
                shard = Shard.joined([future.result() for future in futures])
                if self.folder is not None:
                    if self._changes_itself is None:
                        self._changes_itself = self.code_has_changed()
                    replace(shard, changes_itself=self._changes_itself).write(self.path(number))
                lock.close()
                pending.popleft()
                yield number, replace(shard, changes_itself=bool(self._changes_itself))

        try:
            waiting = deque((number, False) for number in numbers)
            while waiting:
                number, waits = waiting.popleft()
                yield from finished(0 if waits else 1)  # to wait with a lock in hand could be a deadlock
                if (lock := self._locked(number, waits)) is None:
                    waiting.append((number, True))
                elif (shard := self._stored(number)) is not None:
                    lock.close()
                    advance(len(self.span(number)))
                    yield number, shard
                else:
                    pending.append((number, lock, futures := []))
                    span = self.span(number)
                    for first in range(span.start, span.stop, self._reading.at_once):
                        indices = np.arange(first, min(first + self._reading.at_once, span.stop))
                        futures.append(self._submit(threads, indices))
            yield from finished(0)
        finally:
            threads.shutdown(cancel_futures=True)
            for _, lock, _ in pending:
                lock.close()

    def _locked(self, number: int, waits: bool) -> contextlib.ExitStack | None:
        """Take a shard's lock, and remove what a killed process has left of it. Returns None if it is taken."""
        from filelock import FileLock, Timeout

        held = contextlib.ExitStack()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(self.path(number).with_suffix(".lock"), timeout=-1 if waits else 0))
            except Timeout:
                return None
            for partial in self.folder.glob(f".{self.path(number).name}.*.partial"):
                partial.unlink(missing_ok=True)
        return held

    def _submit(self, threads: ThreadPoolExecutor, indices: Indices) -> Future[Shard]:
        """Begin the work for some samples. A user's code stays on this thread."""
        if self._has_users_code:
            return threads.submit(self._digest, indices, *self._read(indices))
        return threads.submit(lambda: self._digest(indices, *self._read(indices)))

    def _read(self, indices: Indices) -> tuple[Chunk, Stamps]:
        stamps: Stamps = {}
        with tracking_reads(stamps) if self._has_users_code else contextlib.nullcontext():
            chunk: Chunk = run_task(_Taking(self._program, self._source, indices, self._reading.take), self._runtime)
        self._runtime.rng.end_watching()
        if self._runtime.rng.drawn and self._reading.token_bytes:
            raise DrawsError
        if indices[0] == 0 and len(chunk.failures) == len(indices):  # a wrong field, say, should not take a whole pass
            first = min(chunk.failures, key=lambda failure: failure.slot)
            raise SampleError(f"{first.sample}: {first.problem}") from first.cause
        return chunk, stamps

    def _digest(self, indices: Indices, chunk: Chunk, stamps: Stamps) -> Shard:
        taken = dict(zip(chunk.slots.tolist(), chunk.samples or (), strict=True))
        failures = sorted(chunk.failures, key=lambda failure: failure.slot)
        bad = [failure.slot for failure in failures]
        shard = self._reading.digest([taken.get(slot) for slot in range(len(indices))], bad)
        problem = f"{failures[0].sample}: {failures[0].problem}" if failures else ""
        return replace(shard, bad=indices[bad].tolist(), problem=problem, stamps=stamps)
