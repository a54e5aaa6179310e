"""The rows of Parquet and Arrow files, read where they lie.

A row can only be decoded with those before it in its row group, so the latest pieces are held. Only if reading jumps
about is a file unpacked. An Arrow file that is local and not compressed is mapped, and needs neither.
"""

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from stoker.errors import DataError, StorageError
from stoker.sources.parquet.arrow_files import ArrowFile, batches_in, import_arrow, parquet_reader, reporting_damage
from stoker.sources.records.sources import map_shards
from stoker.storage.files import is_there
from stoker.storage.pieces import Decoder, PerProcess, Piece, Pieces, unpack_once
from stoker.storage.remote.client import Url

VERSION = 1
_PIECE_BYTES, _MOST_PIECE_ROWS = 1 << 20, 8192
_MOST_IDLE = 4


class Stretch(NamedTuple):
    """Neighbouring rows of one file: a record batch, the first row's index in it, and how many follow from there."""

    batch: Any
    first: int
    length: int


class _Mapped:
    """The record batches of a mapped Arrow file."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches
        self.firsts = [0, *itertools.accumulate(map(len, batches))]

    @staticmethod
    def of(path: Path, names: list[str]) -> "_Mapped | None":
        """Map these columns of a file, or return None if it is compressed."""
        arrow = import_arrow()
        with reporting_damage(path):
            with arrow.memory_map(os.fsencode(path)) as file:
                content = file.read_buffer()
            batches = list[Any]()
            for batch in filter(len, batches_in(arrow.BufferReader(content), len(content))[1]):
                if not batches:
                    buffers = (each for column in batch.columns for each in column.buffers() if each and each.size)
                    if not all(0 <= each.address - content.address < len(content) for each in buffers):
                        return None
                batches.append(batch.select(names))
        return _Mapped(batches)

    def at(self, row: int) -> Stretch:
        number = bisect.bisect_right(self.firsts, row) - 1
        return Stretch(self._batches[number], row - self.firsts[number], self.firsts[number + 1] - row)


class RowReader:
    """These columns of some files, by the index of a row among all of theirs."""

    def __init__(self, files: Sequence[ArrowFile], names: list[str], may_unpack: bool = True) -> None:
        groups = map_shards(ArrowFile.row_groups, files)
        self._paths, self._names, self._may_unpack = [file.path for file in files], names, may_unpack
        self._copies = [file.cache_path(f".v{VERSION}.rows", names).name for file in files]
        self.counts = list(map(sum, groups))
        self.firsts = [0, *itertools.accumulate(self.counts)]
        self._run_firsts = [0, *itertools.accumulate(itertools.chain(*groups))]
        self._first_runs = [0, *itertools.accumulate(map(len, groups))]
        self._pieces, self._idle = PerProcess(Pieces), PerProcess[dict[int, tuple[BinaryIO, Any]]](dict)

    @property
    def pieces(self) -> Pieces:
        """What this process holds of the files."""
        return self._pieces.get()

    def file_of(self, index: int) -> int:
        """Return the number of the file that has this row."""
        return bisect.bisect_right(self.firsts, index) - 1

    def at(self, index: int) -> Stretch:
        """Return the rows from this one on that are at hand together. Raises `DataError` if they are damaged."""
        file, pieces = self.file_of(index), self.pieces
        if (mapped := self._mapped(file, pieces)) is not None:
            return mapped.at(index - self.firsts[file])
        run = bisect.bisect_right(self._run_firsts, index) - 1
        start, end = self._run_firsts[run : run + 2]
        decode = partial(_as_pieces, self._batches(file, run - self._first_runs[file], pieces))
        piece = pieces.at(run, index - start, end - start, decode, self._paths[file])
        return Stretch(piece.value, index - start - piece.first, start + piece.end - index)

    def group_around(self, index: int) -> range:
        """Return the rows of the row group that has this one."""
        run = bisect.bisect_right(self._run_firsts, index) - 1
        return range(*self._run_firsts[run : run + 2])

    def _mapped(self, file: int, pieces: Pieces) -> _Mapped | None:
        """Return the file or its copy, mapped, if it can be or if the order of reading calls for it."""
        path = self._paths[file]
        if file not in pieces.copies:
            is_local_arrow = ArrowFile(path).is_arrow and not isinstance(path, Url)
            pieces.copies[file] = self._checked(file, _Mapped.of(path, self._names)) if is_local_arrow else None
        if pieces.copies[file] is None and pieces.is_scattered and self._may_unpack:
            pieces.copies[file] = False  # so that one which is damaged is tried only once
            with contextlib.suppress(DataError):  # its sound rows are then read in place
                pieces.copies[file] = self._unpacked(file, pieces) or False
        return pieces.copies[file] or None

    def _checked(self, file: int, mapped: _Mapped | None) -> _Mapped | None:
        if mapped is not None and mapped.firsts[-1] != self.counts[file]:
            raise self._changed(file)
        return mapped

    def _changed(self, file: int) -> StorageError:
        return StorageError(f"{ArrowFile(self._paths[file]).name} has changed since it was opened. Open it again.")

    def _unpacked(self, file: int, pieces: Pieces) -> _Mapped | None:
        target, found = ArrowFile.cache_folder() / self._copies[file], list[_Mapped | None]()

        def is_whole() -> bool:
            with contextlib.suppress(DataError):
                found.extend([_Mapped.of(target, self._names)] if is_there(target) else [])
            return bool(found)

        def write(out: BinaryIO) -> None:
            groups = range(self._first_runs[file + 1] - self._first_runs[file])
            batches = (batch for group in groups for batch in self._batches(file, group, pieces))
            first = next(batches)
            with import_arrow().ipc.new_stream(out, first.schema) as writer:
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)

        unpack_once(self._paths[file], target, is_whole, write)
        return self._checked(file, found[0] if found else _Mapped.of(target, self._names))

    def _batches(self, file: int, group: int, pieces: Pieces) -> Iterator[Any]:
        """Yield the rows of one row group, some at a time. An Arrow file is a single group."""
        path, run = self._paths[file], self._first_runs[file] + group
        with reporting_damage(path):
            if ArrowFile(path).is_arrow:
                with pieces.open(self._paths, file) as opened:
                    yield from (each.select(self._names) for each in batches_in(opened, opened.seek(0, os.SEEK_END))[1])
                return
            with self._reader(file, pieces) as reader:
                rows = self._run_firsts[run + 1] - self._run_firsts[run]
                if group >= reader.num_row_groups or (about := reader.metadata.row_group(group)).num_rows != rows:
                    raise self._changed(file)
                size = min(max(1, _PIECE_BYTES * rows // max(1, about.total_byte_size)), _MOST_PIECE_ROWS)
                for batch in reader.iter_batches(size, [group], self._names, use_threads=False):
                    rows -= len(batch)
                    yield batch.select(self._names)
                if rows > 0:
                    raise DataError(f"its row group {group} lacks {rows:,} rows. Fetch or write it again.")

    @contextlib.contextmanager
    def _reader(self, file: int, pieces: Pieces) -> Iterator[Any]:
        """Lend a reader of a Parquet file. It is kept for the next row group, since a footer takes long to parse."""
        idle = self._idle.get()
        with contextlib.ExitStack() as held:
            if (pair := idle.pop(file, None)) is None:
                opened = held.enter_context(pieces.open(self._paths, file))
                pair = opened, parquet_reader(opened, isinstance(self._paths[file], Url))
            else:
                held.enter_context(pair[0])
            with contextlib.suppress(GeneratorExit):
                yield pair[1]
            if idle.setdefault(file, pair) is pair:
                held.pop_all()
        for other in list(idle)[:-_MOST_IDLE]:
            if (old := idle.pop(other, None)) is not None:
                old[0].close()


def _as_pieces(batches: Any) -> Decoder:
    position = 0
    with contextlib.closing(batches):
        for batch in batches:
            yield Piece(position, position := position + len(batch), batch.get_total_buffer_size(), batch)
