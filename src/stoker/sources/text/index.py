"""Where the documents of text files lie: found once, and cached. The manual describes the stored format."""

import contextlib
import logging
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from stoker.errors import StorageError
from stoker.formats.documents import spans_in
from stoker.formats.framing import ReaderConfig, check_size
from stoker.host.atomic import replacing
from stoker.kernels.array_types import Indices
from stoker.sources.records.shard import Shard
from stoker.sources.records.sources import map_shards
from stoker.storage.cache import cache_folder, cache_key
from stoker.storage.files import reading
from stoker.storage.remote.client import Url
from stoker.storage.remote.urls import unsigned

VERSION = 1
_ROW_BYTES = 24
SMALL_BYTES = 64 << 10  # a smaller local file is read sooner than its index
MOST_IN_MEMORY = 1 << 20  # documents


@dataclass(frozen=True)
class LineIndex:
    """Makes and reads the indexes of files that are divided alike. `unit` is as for `spans_in`."""

    config: ReaderConfig
    unit: str

    def path_of(self, shards: Sequence[Shard], suffix: str = "") -> Path:
        """Return the path in the cache folder for what is made from this version of these files."""
        files = [(unsigned(str(shard.path)), shard.size, shard.version, shard.encoding) for shard in shards]
        identity = files, self.unit, self.config.newline, self.config.max_record_bytes
        return cache_folder() / "lines" / f"{cache_key(identity)}.v{VERSION}{suffix}"

    def count(self, shard: Shard) -> int:
        """Return the number of documents in a file. If it has an index, only the first row of that is read."""
        if self._is_stored(shard):
            with contextlib.suppress(OSError, ValueError), (path := self.path_of([shard])).open("rb") as file:
                count, size, _ = np.frombuffer(file.read(_ROW_BYTES), "<i8").tolist()
                if size == shard.size and path.stat().st_size == _ROW_BYTES * (count + 1):
                    return int(count)
        return len(self.spans(shard))

    def _is_stored(self, shard: Shard) -> bool:
        if self.unit == "document" and not shard.compression:
            return False
        return shard.size >= SMALL_BYTES or isinstance(shard.path, Url)

    def spans(self, shard: Shard) -> Indices:
        """Return the spans of a file's documents. One rank finds them, and the others wait."""
        if not self._is_stored(shard):
            return self._scan(shard)
        path = self.path_of([shard])
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                held.enter_context(FileLock(path.with_suffix(".lock")))
            with contextlib.suppress(OSError, ValueError, IndexError):
                rows = np.fromfile(path, "<i8").reshape(-1, 3)
                if rows[0].tolist() == [len(rows) - 1, shard.size, zlib.crc32(rows[1:].ravel().data)]:
                    return rows[1:]
            spans = self._scan(shard).astype("<i8", copy=False)
            _keep(path, shard, [np.array([len(spans), shard.size, zlib.crc32(spans.ravel().data)], "<i8"), spans])
        return spans

    def _scan(self, shard: Shard) -> Indices:
        if self.unit == "document" and not shard.compression:
            with reading(shard.name):
                check_size(shard.size, self.config.max_record_bytes)
            return np.array([[0, shard.size, 1]], np.int64)[: bool(shard.size)]
        with shard.cursor(self.config) as cursor:
            return spans_in(cursor, self.unit, shard.encoding)

    def joined(self, shards: Sequence[Shard], counts: Sequence[int]) -> Indices:
        """Return the spans of all these files. Many are mapped from one file, and so take no memory of their own."""

        def checked(count_of: dict[Shard, int], shard: Shard) -> Indices:
            if len(spans := self.spans(shard)) != count_of[shard]:
                raise StorageError(f"{shard.name} has changed since it was opened. Open the data again.")
            return spans

        spans_of, total = partial(checked, dict(zip(shards, counts, strict=True))), sum(counts)
        if total > MOST_IN_MEMORY:
            path = self.path_of(shards, ".joined")
            with contextlib.suppress(OSError, ValueError), FileLock(path.with_suffix(".joining")):
                if not (path.exists() and path.stat().st_size == _ROW_BYTES * total):
                    _keep(path, shards[0], map(spans_of, shards))
                return np.asarray(np.memmap(path, "<i8", "r", shape=(total, 3)))
        return np.concatenate(map_shards(spans_of, shards))


def _keep(path: Path, shard: Shard, arrays: Iterable[Indices]) -> None:
    try:
        with replacing(path) as file:
            for array in arrays:
                file.write(array.astype("<i8", copy=False).tobytes())
    except StorageError:
        raise
    except OSError as error:
        logging.getLogger("stoker").warning("The index of %s cannot be kept: %s.", shard.name, error.strerror)
