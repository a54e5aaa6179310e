"""JSON Lines and text as a source with a length, whether or not the files are compressed."""

import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stoker.data.chunk import Chunk
from stoker.data.source import Classes
from stoker.errors import StorageError
from stoker.formats.compression import inflated
from stoker.formats.documents import END, START
from stoker.formats.framing import ReaderConfig, record_name
from stoker.kernels.array_types import Indices
from stoker.sources.records.parsing import Parse
from stoker.sources.records.shard import Shard
from stoker.sources.records.sources import ShardRecords, map_shards, note_files
from stoker.sources.text.index import MOST_IN_MEMORY, LineIndex
from stoker.storage.fetched.ranges import RemoteRecords, read_exactly
from stoker.storage.files import is_there, reading
from stoker.storage.pieces import Decoder, PerProcess, Piece, Pieces, unpack_once
from stoker.storage.remote.client import Url

_PIECE_BYTES, _USUAL_RATIO = 1 << 20, 3


class Documents(ShardRecords):
    """The lines, paragraphs or whole texts of some files. `unit` is as for `spans_in`.

    Compressed files are not read until their length is asked for, since a loader may well take them as a stream.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        config: ReaderConfig,
        parser: Parse | None,
        classes: Classes | None,
        other_splits: Sequence[Sequence[Shard]],
        unit: str,
    ) -> None:
        super().__init__(shards, config, parser, classes, other_splits)
        self.index, self.is_compressed = LineIndex(config, unit), any(shard.compression for shard in shards)
        self._table: Indices | None = None
        self._pieces = PerProcess(Pieces)
        if self.is_compressed:
            self.classes = classes  # to look for numbered ones would read all the files
        elif len(self) and any(isinstance(shard.path, Url) for shard in shards):
            self.remote = RemoteRecords([shard.path for shard in shards], *self._places(np.arange(len(self))))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is found only when it is needed, so that a fingerprint is the same before and after."""
        late = "_firsts" if self.is_compressed else "classes"
        table = None if self.is_compressed or len(self) > MOST_IN_MEMORY else self.spans()
        return {name: value for name, value in vars(self).items() if name != late} | {"_table": table}

    @cached_property
    def _firsts(self) -> Indices:
        return np.cumsum([0, *map_shards(self.index.count, self.shards)])

    @property
    def counts(self) -> list[int]:
        """The number of documents in each file."""
        return list(np.diff(self._firsts).tolist())

    @property
    def record_bytes(self) -> int:  # type: ignore[override]
        return 1 + self._stored_bytes * (_USUAL_RATIO if self.is_compressed else 1) // max(1, len(self))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def spans(self) -> Indices:
        """Return the span of every document."""
        if self._table is None:
            self._table = self.index.joined(self.shards, self.counts)
        return self._table

    def _places(self, indices: Indices) -> tuple[Any, Indices, Indices]:
        """Return the file, the start and the size of these documents."""
        rows, files = self.spans()[indices], np.searchsorted(self._firsts, indices, "right") - 1
        return files.astype(np.int32), np.ascontiguousarray(rows[:, START]), rows[:, END] - rows[:, START]

    def name(self, index: int) -> str:
        file = int(np.searchsorted(self._firsts, index, "right")) - 1
        if self.index.unit == "document":
            return self.shards[file].name
        start, _, line = self.spans()[index].tolist()
        return record_name(self.shards[file].name, index - self._firsts[file], start, line)

    def load(self, chunk: Chunk) -> None:
        """Fill a chunk with the bytes of its documents."""
        files, starts, sizes = spans = self._places(chunk.indices)
        note_files(chunk, self.shards, files)
        if self.is_compressed:
            found = self._inflated(chunk, files.tolist(), starts.tolist(), (starts + sizes).tolist())
        else:
            framed = self._read(chunk, *spans)
            data = framed.data.data
            found = [bytes(data[a:b]) for a, b in zip(framed.starts.tolist(), framed.ends.tolist(), strict=True)]
        unit, newline = self.index.unit, self._config.newline
        chunk.samples = found if unit == "document" else [each.removesuffix(newline) for each in found]
        if unit in ("jsonl", "line") and len(newline) == 1:
            for file, line in zip(files.tolist(), chunk.samples, strict=True):
                if newline in line:
                    raise StorageError(f"{self.shards[file].name} has changed since it was opened. Open it again.")
        chunk.clock.lap("read", len(chunk))

    def _inflated(self, chunk: Chunk, files: list[int], starts: list[int], ends: list[int]) -> list[bytes]:
        """Return these spans of the files as they are once inflated."""
        pieces, found = self._pieces.get(), list[bytes]()
        piece, holder = Piece(0, 0, 0, b""), -1
        for file, start, end in zip(files, starts, ends, strict=True):
            if file == holder and piece.first <= start and end <= piece.end:
                found.append(piece.value[start - piece.first : end - piece.first])
                continue
            chunk.task.check()
            length = int(self.spans()[self._firsts[file + 1] - 1, END])
            if (plain := self._plain_copy(file, length)) is not None:
                found.append(read_exactly(plain, start, end))
                continue
            parts, holder = [], file
            while start < end:
                piece = pieces.at(file, start, length, partial(self._decode, pieces, file), self.shards[file].path)
                parts.append(piece.value[start - piece.first : end - piece.first])
                start = piece.end
            found.append(b"".join(parts))
            pieces.count_served(1, 0)
        pieces.count_served(0, sum(ends) - sum(starts))
        return found

    def _decode(self, pieces: Pieces, number: int) -> Decoder:
        shard, position = self.shards[number], 0
        with reading(shard.name), pieces.open([each.path for each in self.shards], number) as file:
            content = inflated(file, shard.compression)
            while block := content.read(_PIECE_BYTES):
                yield Piece(position, position := position + len(block), len(block), block)

    def _plain_copy(self, number: int, length: int) -> Path | None:
        """Return a file with this one's inflated bytes, if there is one or if the order of reading calls for it."""
        shard, pieces = self.shards[number], self._pieces.get()
        if not shard.compression:
            return None if isinstance(shard.path, Url) else shard.path
        if not pieces.is_scattered:
            return None
        target: Path = pieces.copies.get(number) or self.index.path_of([shard], ".text")

        def is_whole() -> bool:
            return is_there(target) and target.stat().st_size >= length

        def write(out: BinaryIO) -> None:
            with shard.cursor(self._config) as cursor:
                shutil.copyfileobj(cursor.file, out)

        if number not in pieces.copies or not is_there(target):
            unpack_once(shard.path, target, is_whole, write)
            pieces.copies[number] = target
        return target
