"""Files of records as a source: by position where they are not compressed, and otherwise as a stream."""

import copy
import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from stoker.data.chunk import WHOLE, Chunk, Rows
from stoker.data.source import Classes
from stoker.data.spec.sources import Records, RecordStream, buffer_of
from stoker.errors import StorageError
from stoker.formats import tar
from stoker.formats.framing import Cursor, ReaderConfig, check_size, record_name
from stoker.kernels import randomness
from stoker.kernels.array_types import Indices
from stoker.kernels.files import AVAILABLE, read_spans
from stoker.kernels.keys import derive_key
from stoker.kernels.records import framing
from stoker.ragged import RaggedColumn
from stoker.sources.arrays.in_memory import classes_of
from stoker.sources.records.index import labels_in, spans_of
from stoker.sources.records.parsing import Parse
from stoker.sources.records.shard import FRAMINGS, Shard
from stoker.storage.fetched.ranges import RemoteRecords, read_exactly
from stoker.storage.fetched.streams import RemoteStreams
from stoker.storage.remote.client import Url
from stoker.storage.stamps import stamp_of

S = TypeVar("S")
T = TypeVar("T")
_FRAMING_BYTES = 1 << 20  # what a record's headers may add to its size
_INTERLEAVED, _AT_ONCE = 4, 8


def map_shards(function: Callable[[S], T], shards: Sequence[S]) -> list[T]:
    """Call a function on each shard, several at a time, and return the results in order."""
    threads = ThreadPoolExecutor(_AT_ONCE, "shards")
    try:
        return list(threads.map(function, shards))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _all_labels(shards: Sequence[Shard], config: ReaderConfig, parser: Parse | None) -> Indices | None:
    if parser is None or (first := labels_in(shards[0], config, parser)) is None:
        return None
    found = [first, *map_shards(partial(labels_in, config=config, parser=parser), shards[1:])]
    return None if any(each is None for each in found) else np.concatenate(found)  # type: ignore[arg-type]


def note_files(chunk: Chunk, shards: Sequence[Shard], files: Any) -> None:
    """Tell a cache which local file each sample of the chunk is from."""
    if chunk.files is not None:
        for slot, file in zip(chunk.slots.tolist(), files.tolist(), strict=True):
            if not isinstance(path := shards[file].path, Url):
                chunk.files.setdefault(slot, {})[str(path)] = stamp_of(str(path))


class ShardRecords(Records):
    """What the sources that read shards by position share: their labels, and the reading of spans."""

    names_itself = True

    def __init__(
        self,
        shards: Sequence[Shard],
        config: ReaderConfig,
        parser: Parse | None,
        classes: Classes | None,
        other_splits: Sequence[Sequence[Shard]],
    ) -> None:
        self.shards, self._config, self._parser, self._classes = shards, config, parser, classes
        self._other_splits, self._stored_bytes = other_splits, sum(shard.size for shard in shards)
        paths = np.array([os.fsencode(shard.path) + b"\0." for shard in shards])
        self._paths = paths.view(np.uint8).reshape(len(shards), -1)

    def labels(self) -> Indices | None:
        """Return the label of each record, or None unless all are whole numbers."""
        labels = _all_labels(self.shards, self._config, self._parser)
        return labels if labels is not None and len(labels) == len(self) else None

    @cached_property
    def classes(self) -> Classes | None:  # type: ignore[override]
        """The names of the classes.

        They are found only when asked for, which may take a pass over all splits' labels.
        """
        if self._classes or (labels := self.labels()) is None:
            return self._classes
        others = (_all_labels(shards, self._config, self._parser) for shards in self._other_splits)
        return numbered_classes(np.concatenate([labels, *(each for each in others if each is not None)]))

    def _read(self, chunk: Chunk, files: Any, offsets: Indices, sizes: Indices) -> RaggedColumn:
        """Read a chunk's records, framing included, into one buffer."""
        indices = chunk.indices
        if self.remote is not None:
            return self.remote.read(indices, chunk.fetched, buffer_of, chunk.task.check)
        if AVAILABLE:
            out, order = buffer_of(int(sizes.sum())), np.argsort(indices, kind="stable")
            if len(starts := read_spans(self._paths, files, offsets, sizes, order, out)):
                return RaggedColumn(out, starts, starts + sizes)
        # This way also says what went wrong.
        spans = zip(files.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        return RaggedColumn.of([read_exactly(self.shards[file].path, start, end) for file, start, end in spans])


class IndexedRecords(ShardRecords):
    """Uncompressed shards as a source whose records are read by position, through each shard's index."""

    def __init__(
        self,
        shards: Sequence[Shard],
        config: ReaderConfig,
        parser: Parse | None,
        classes: Classes | None,
        other_splits: Sequence[Sequence[Shard]] = (),
    ) -> None:
        super().__init__(shards, config, parser, classes, other_splits)
        spans = map_shards(partial(spans_of, config=config), shards)
        self._starts, self._sizes = (np.concatenate(column) for column in zip(*spans, strict=True))
        self.counts = counts = [len(starts) for starts, _ in spans]
        self._firsts = np.cumsum([0, *counts])
        self._files = np.repeat(np.arange(len(shards), dtype=np.int32), counts)
        self.record_bytes = 1 + int(self._sizes.sum()) // max(1, len(self._sizes))
        if any(isinstance(shard.path, Url) for shard in shards):
            self.remote = RemoteRecords([shard.path for shard in shards], self._files, self._starts, self._sizes)
        if len(self) and self._sizes[largest := int(self._sizes.argmax())] > config.max_record_bytes:
            framed = self._sizes[largest] - (_FRAMING_BYTES if shards[0].framing == "webdataset" else 16)
            check_size(int(framed), config.max_record_bytes, self.name(largest) + ",")

    def __len__(self) -> int:
        return len(self._starts)

    def name(self, index: int) -> str:
        file = self._files[index]
        return record_name(self.shards[file].name, index - self._firsts[file], self._starts[index])

    def load(self, chunk: Chunk) -> None:
        """Fill a chunk with its records, without their framing."""
        files, kind = self._files[chunk.indices], self.shards[0].framing
        note_files(chunk, self.shards, files)
        framed = self._read(chunk, files, self._starts[chunk.indices], self._sizes[chunk.indices])
        if kind in ("tfrecord", "recordio"):
            starts, ends, sound = framing.payloads(framed.data, framed.starts, framed.ends, kind == "tfrecord")
            if sound:
                chunk.table = {WHOLE: Rows(RaggedColumn(framed.data, starts, ends), np.arange(len(chunk)))}
        if not chunk.table:
            chunk.samples = chunk.each("reading", lambda i: self._unframed(framed[i]))
        chunk.clock.lap("read", len(chunk))

    def _unframed(self, framed: bytes) -> Any:
        kind, cursor = self.shards[0].framing, Cursor(io.BytesIO(framed), "", self._config)
        records = tar.samples(cursor, is_excerpt=True) if kind == "webdataset" else FRAMINGS[kind](cursor)
        found = list(islice(records, 2))
        if len(found) != 1:
            raise StorageError(f"{self.shards[0].name}, or a shard beside it, no longer fits its index. Delete that.")
        return found[0]


def numbered_classes(labels: Indices | None) -> Classes | None:
    """Return the names "0", "1" and so on up to the largest label, or None if these are no class labels."""
    names = None if labels is None else classes_of([labels])
    return None if names is None else tuple(names)


class StreamedRecords(RecordStream):
    """Compressed shards as a stream, since their records cannot be read by position."""

    def __init__(self, shards: Sequence[Shard], config: ReaderConfig, parser: Parse | None) -> None:
        self.shards, self._config, self._parser = shards, config, parser
        urls: list[Any] = [shard.path for shard in shards if isinstance(shard.path, Url)]
        self._streams = RemoteStreams(urls) if len(urls) == len(shards) else None
        self._lane = 0, 1

    def lane(self, number: int, count: int) -> "StreamedRecords":
        (lane := copy.copy(self))._lane = number, count
        return lane

    def describe(self) -> list[str]:
        return self._streams.describe() if self._streams else []

    def labels(self) -> Indices | None:
        """Return the label of each record, or None unless all are whole numbers."""
        return _all_labels(self.shards, self._config, self._parser)

    def records(self, key: int | None, check: Callable[[], None]) -> Iterator[tuple[Any, str]]:
        """Yield each record with its name. With a `key`, the shards are shuffled by it and a few are interleaved."""
        order = np.arange(count := len(self.shards))
        if key is not None:
            order = randomness.shuffle(order, np.full(count, derive_key(key, -8), np.uint64), 0, count, 1)
        # With more lanes than shards, those that get the same shard take its records in turn.
        lane, lanes = self._lane
        first, stride = lane // count, len(range(lane % count, lanes, count))
        own = order[lane % count :: lanes].tolist()
        openers = ((n, partial(self._streams.open, n) if self._streams else None) for n in own)
        whole = (self.shards[number].records(self._config, opener=opener) for number, opener in openers)
        waiting = (islice(records, first, None, stride) for records in whole)
        reading = deque(islice(waiting, 1 if key is None else _INTERLEAVED))
        while reading:
            if (found := next(reading[0], None)) is None:
                reading.popleft()
                reading += islice(waiting, 1)
            else:
                yield found[0], found[1].where()
                reading.rotate(-1)
