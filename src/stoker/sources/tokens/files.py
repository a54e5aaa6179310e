"""Files of tokens as a source of documents, and the index of their lengths."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.chunk import Chunk
from stoker.data.spec.packing import IDS
from stoker.data.spec.sources import Records
from stoker.errors import DataError, warn
from stoker.formats.tokens import Flat, MegatronIndex
from stoker.host.atomic import replacing
from stoker.host.progress import progress
from stoker.sources.collection import row_name
from stoker.storage.cache import cache_folder, cache_key
from stoker.storage.fetched.ranges import read_exactly
from stoker.storage.files import printable, reading, version_of
from stoker.storage.remote.client import Url
from stoker.storage.remote.urls import unsigned
from stoker.storage.stamps import stamp_of
from stoker.storage.tokens import TokenIndex, TokenReader

VERSION = 1
_MOST_UNKEPT_BYTES, _AT_ONCE, _LONGEST_SAMPLE = 16 << 20, 1 << 22, 1 << 28


@dataclass(frozen=True)
class TokenFile:
    """One file of tokens. Its documents are given by a Megatron `index`, a `width` or an `eos`; or it is one."""

    path: Path
    flat: Flat
    index: Path | None = None
    eos: int | None = None

    @property
    def is_unbroken(self) -> bool:
        return self.index is None and self.flat.width is None and self.eos is None

    def bytes_to_index(self) -> int:
        """Return how much must be read to find its documents."""
        return version_of(self.index or self.path)[0] if self.index or self.eos is not None else 0

    def identity(self) -> Any:
        paths = [self.path, *filter(None, [self.index])]
        places = [(unsigned(str(p)).encode(), isinstance(p, Url) and p.remote.endpoint(), version_of(p)) for p in paths]
        return places, self.flat.dtype.str, self.flat[1:], self.eos

    def lengths(self) -> Iterator[NDArray[Any]]:
        """Yield the lengths of its documents, some at a time."""
        dtype, start, count, width = self.flat
        if self.index is not None:
            with reading(self.index):
                index = MegatronIndex(partial(read_exactly, self.index), version_of(self.index)[0])
                yield from index.lengths(count * dtype.itemsize)
            return
        last = 0
        if self.eos is not None:
            for first in range(0, count, _AT_ONCE):
                span = (start + each * dtype.itemsize for each in (first, min(first + _AT_ONCE, count)))
                ends = first + 1 + np.flatnonzero(np.frombuffer(read_exactly(self.path, *span), dtype) == self.eos)
                yield np.diff(ends, prepend=last)
                last = int(ends.max(initial=last))
            if count and not last:
                warn(f"{printable(self.path)} has no token {self.eos}, so it is one document. Check eos= and dtypes=.")
        elif width:
            yield np.full(count // width, width)
            last = count - count % width
        if count > last:
            yield np.array([count - last])


class TokenFiles(Records):
    """Files of tokens of one type. A sample is a document: `{"input_ids": int64 array}`."""

    names_itself = True

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files, self.is_unbroken = files, any(file.is_unbroken for file in files)
        self._name = cache_key([file.identity() for file in files])
        self._reader = TokenReader([file.path for file in files], files[0].flat.dtype)
        self._index: TokenIndex | None = None
        index = self.token_index()
        self._firsts = index.firsts.tolist()
        self.record_bytes = 8 + 8 * index.total // max(1, len(self))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out an index that is mapped from the cache folder, which another machine may not have."""
        return vars(self) | ({"_index": None} if self._is_kept() else {})

    def _identity(self) -> str:
        return self._name

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def name(self, index: int) -> str:
        return row_name("document", [printable(file.path) for file in self.files], self._firsts, index)

    def token_index(self) -> TokenIndex:
        if self._index is None:
            path = cache_folder() / "indexes" / f"{self._name}.v{VERSION}.lengths" if self._is_kept() else None
            self._index = self._stored(path) or self._made(path)
        return self._index

    def _is_kept(self) -> bool:
        costs = (file.bytes_to_index() * (16 if isinstance(file.path, Url) else 1) for file in self.files)
        return sum(costs) > _MOST_UNKEPT_BYTES

    def _index_of(self, lengths: NDArray[Any], counts: Sequence[int]) -> TokenIndex:
        return TokenIndex(self._reader, lengths, counts, [file.flat.start for file in self.files])

    def _stored(self, path: Path | None) -> TokenIndex | None:
        """Return the index in the cache folder, unless it is missing, or its lengths do not add up to the files'."""
        with contextlib.suppress(OSError, ValueError):
            if path is not None:
                *counts, size = np.fromfile(path, "<i8", len(self.files) + 1).tolist()
                if size in (4, 8) and len(counts) == len(self.files) and min(counts) >= 0:
                    lengths = np.memmap(path, f"<i{size}", "r", 8 * len(counts) + 8, sum(counts)).view(np.ndarray)
                    index = self._index_of(lengths, counts)
                    return index if index.total == sum(file.flat.count for file in self.files) else None
        return None

    def _made(self, path: Path | None) -> TokenIndex:
        parts, counts = list[NDArray[Any]](), list[int]()
        with progress("Indexing tokens", None) if path else contextlib.nullcontext(lambda _: None) as advance:
            for file in self.files:
                counts.append(0)
                for lengths in file.lengths():
                    parts.append(lengths.astype("<i4" if lengths.max(initial=0) < 2**31 else "<i8", copy=False))
                    counts[-1] += len(lengths)
                    advance(len(lengths))
        size = max((part.itemsize for part in parts), default=4)
        if path is not None:
            with contextlib.suppress(OSError):  # it is then made again by each run
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as out:
                    out.write(np.array([*counts, size], "<i8").tobytes())
                    out.writelines(part.astype(f"<i{size}", copy=False).tobytes() for part in parts)
                parts.clear()  # so that the lengths are not held twice
                return self._stored(path) or self._made(None)
        return self._index_of(np.concatenate([np.empty(0, np.int32), *parts]), counts)

    def load(self, chunk: Chunk) -> None:
        index = self.token_index()
        for i in np.flatnonzero(index.lengths[chunk.indices] > _LONGEST_SAMPLE).tolist():
            remedy = "Call pack straight on it, or open it with eos= or shapes= to have shorter documents."
            chunk.fail(
                i, "reading", DataError(f"it has over {_LONGEST_SAMPLE:,} tokens, too many for a sample. {remedy}")
            )
        chunk.sweep()
        if chunk.files is not None:
            for slot, number in zip(chunk.slots.tolist(), index.place(chunk.indices, 0)[0].tolist(), strict=True):
                path = str(self.files[number].path)
                chunk.files.setdefault(slot, {})[path] = stamp_of(path)
        chunk.set_field(IDS, index.documents(chunk.indices) if len(chunk) else [])
        chunk.clock.lap("read", len(chunk))
