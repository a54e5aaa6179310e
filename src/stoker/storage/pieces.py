"""Reading by position in data that can only be decoded in order, such as a gzip file or a row group of Parquet."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from filelock import FileLock

from stoker.errors import StorageError, as_storage_error
from stoker.host.atomic import replacing
from stoker.storage.cache import cache_folder
from stoker.storage.fetched.streams import RemoteStreams
from stoker.storage.files import printable
from stoker.storage.remote.client import Url

T = TypeVar("T")
HELD_BYTES = 64 << 20
_LEAST_BYTES = 64 << 10  # that a piece counts as, which bounds their number
_MOST_DECODERS, _LOCKS = 8, 16
# Reading is judged after so many steps back. It is scattered if each served few samples, or little of what it decoded.
_STEPS_BACK, _FEW_SAMPLES, _MOST_WASTE = 8, 8, 32


class Piece(NamedTuple):
    """The decoded `value` of the positions from `first` to `end` in a run, which takes `size` bytes."""

    first: int
    end: int
    size: int
    value: Any


Decoder = Generator[Piece, None, None]


class PerProcess(Generic[T]):
    """A value that each process makes for itself. It is no part of a copy, and so of no fingerprint."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._values = make, dict[int, T]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)

    def get(self) -> T:
        # A forked child keeps its parent's value untouched, since their open files share a position.
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._make())


class Pieces:
    """The latest pieces of some files, and the decoders that stand after them. Threads may share it.

    A run is a stretch that can be decoded only from its start. Runs are numbered in the order of the data.
    `is_scattered` becomes true once reading jumps about so much that an unpacked copy would serve it better.
    """

    def __init__(self) -> None:
        self.is_scattered = False
        self.copies: dict[int, Any] = {}  # by file: what its owner reads in place of pieces, or None
        self._held: dict[int, dict[int, Piece]] = {}
        self._by_use: OrderedDict[tuple[int, int], int] = OrderedDict()
        self._decoders: list[tuple[int, int, Decoder]] = []  # the run, and the position that comes next
        self._lock, self._run_locks = threading.Lock(), [threading.Lock() for _ in range(_LOCKS)]
        self._streams: RemoteStreams | None = None
        self._last_miss = 0, 0
        self._has_overflowed = False  # until then nothing is decoded twice, whatever the order
        self._bytes = self._steps_back = self._decoded_again = self._samples = self._positions = 0

    def open(self, paths: list[Any], number: int) -> BinaryIO:
        """Open one of the files. What is read of a remote one is kept on the disk, as far as the budget allows."""
        path = paths[number]
        if isinstance(path, Url) and path.remote.local_copy:
            path = path.local()
        elif all(isinstance(each, Url) for each in paths):
            self._streams = self._streams or RemoteStreams(paths)
            return self._streams.open(number, checks=False)
        return path.open("rb")  # type: ignore[no-any-return]

    def count_served(self, samples: int, positions: int) -> None:
        """Note that so many samples, which cover so many positions, have been taken from pieces."""
        self._samples, self._positions = self._samples + samples, self._positions + positions

    def at(self, run: int, position: int, length: int, decode: Callable[[], Decoder], path: Path) -> Piece:
        """Return the piece with this position of a run of `length`, which lies in the file `path`."""
        if piece := self._find(run, position):
            return piece
        with self._run_locks[run % _LOCKS]:
            if piece := self._find(run, position):
                return piece
            start, decoder, is_step_back = self._take_decoder(run, position)
            for piece in (decoder := decoder or decode()):
                self._hold(run, piece)
                if piece.end > position:
                    break
            else:
                raise StorageError(f"{printable(path)} has changed since it was opened. Open the data again.")
            if piece.end >= length:
                decoder.close()
            with self._lock:
                self._decoders += [(run, piece.end, decoder)] * (piece.end < length)
                del self._decoders[:-_MOST_DECODERS]
                if is_step_back:
                    self._count_step_back(piece.end - start, path)
            return piece

    def _find(self, run: int, position: int) -> Piece | None:
        with self._lock:
            for piece in reversed(self._held.get(run, {}).values()):
                if piece.first <= position < piece.end:
                    self._by_use.move_to_end((run, piece.first))
                    return piece
        return None

    def _take_decoder(self, run: int, position: int) -> tuple[int, Decoder | None, bool]:
        """Return where the nearest decoder before a position stands, that decoder, and whether this is a step back."""
        with self._lock:
            is_step_back, self._last_miss = (run, position) < self._last_miss, (run, position)
            before = [each for each in self._decoders if each[0] == run and each[1] <= position]
            if not before:
                return 0, None, is_step_back
            self._decoders.remove(nearest := max(before, key=lambda each: each[1]))
            return nearest[1], nearest[2], is_step_back

    def _hold(self, run: int, piece: Piece) -> None:
        with self._lock:
            size = max(piece.size, _LEAST_BYTES)
            self._bytes += size - self._by_use.pop((run, piece.first), 0)
            self._held.setdefault(run, {})[piece.first], self._by_use[run, piece.first] = piece, size
            while self._bytes > HELD_BYTES and len(self._by_use) > 2:
                (old_run, first), size = self._by_use.popitem(last=False)
                self._bytes -= size
                del self._held[old_run][first]
                if not self._held[old_run]:
                    del self._held[old_run]
                self._has_overflowed = True

    def _count_step_back(self, decoded: int, path: Path) -> None:
        self._steps_back, self._decoded_again = self._steps_back + 1, self._decoded_again + decoded
        if self._steps_back < _STEPS_BACK:
            return
        is_wasteful = self._samples < _FEW_SAMPLES * _STEPS_BACK or self._decoded_again > _MOST_WASTE * self._positions
        self._steps_back = self._decoded_again = self._samples = self._positions = 0
        if is_wasteful and self._has_overflowed and not self.is_scattered:
            self.is_scattered = True
            logging.getLogger("stoker").warning(
                "%s is compressed, and is read in a scattered order. It and the files with it are unpacked once into "
                "%s. Reading in order, or with a large shuffle(block=...), needs no such copy.",
                printable(path),
                cache_folder(),
            )


def unpack_once(path: Path, target: Path, is_whole: Callable[[], bool], write: Callable[[BinaryIO], object]) -> None:
    """Have `write` make the unpacked copy `target` of a file, unless it is whole. Other processes wait for it."""
    problem = f"Cannot unpack {printable(path)} into {target.parent}"
    with as_storage_error(problem, "Set STOKER_CACHE."), FileLock(target.with_suffix(".lock")):
        if not is_whole():
            with replacing(target) as file:
                write(file)
