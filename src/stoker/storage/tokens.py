"""Documents whose tokens lie end to end in files, local or remote: where each is, and reading stretches of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Indices
from stoker.kernels.files import AVAILABLE
from stoker.kernels.rows import COLUMNS, COUNT, FILE, OFFSET, TARGET, read_pieces
from stoker.storage.fetched.ranges import read_exactly
from stoker.storage.remote.client import Url
from stoker.storage.remote.remote_file import in_background

_MOST_OFFSETS, _STRIDE = 1 << 22, 32


class TokenReader:
    """Reads pieces, as `kernels.rows` describes them, from files of tokens of one type."""

    def __init__(self, paths: Sequence[Path], dtype: np.dtype[Any]) -> None:
        self.paths, self.dtype, self._like = paths, dtype, np.empty(0, dtype)
        self._is_remote = any(isinstance(path, Url) for path in paths)
        self._names = None
        if AVAILABLE and dtype.isnative and paths and not self._is_remote:
            names = np.array([os.fsencode(path) + b"\0." for path in paths])
            self._names = names.view(np.uint8).reshape(len(paths), -1)

    def read(self, pieces: Indices, out: Indices) -> None:
        """Read each piece to its target in `out`. Raises StorageError if a file is gone or has become shorter."""
        if self._names is not None and read_pieces(self._names, pieces, self._like, out):
            return
        spans, size = list[list[int]](), self.dtype.itemsize
        for file, offset, count, target in pieces[:, [FILE, OFFSET, COUNT, TARGET]].tolist():
            last = spans[-1] if spans else [-1, 0, 0, 0]
            if (file, offset, target) == (last[0], last[2], last[3] + (last[2] - last[1]) // size):
                last[2] += count * size
            elif count:
                spans.append([file, offset, offset + count * size, target])

        def read(file: int, start: int, end: int, target: int) -> None:
            tokens = np.frombuffer(read_exactly(self.paths[file], start, end), self.dtype)
            out[target : target + len(tokens)] = tokens

        if self._is_remote:
            for request in [in_background(read, *span) for span in spans]:
                request.result()
        else:
            for span in spans:
                read(*span)


class TokenIndex:
    """Where each document lies. File f has `counts[f]` documents, from the byte `starts[f]`.

    Of many documents only every 32nd offset is kept, so that the index takes little more memory than their lengths.
    """

    __slots__ = "_bases", "_marks", "_stride", "firsts", "lengths", "reader", "total"

    def __init__(self, reader: TokenReader, lengths: NDArray[Any], counts: Sequence[int], starts: Any = 0) -> None:
        self.reader, self.lengths, self.firsts = reader, lengths, np.cumsum([0, *counts])
        self._stride = stride = 1 if len(lengths) <= _MOST_OFFSETS else _STRIDE
        whole = len(lengths) // stride
        self._marks = np.zeros(whole + 1, np.int64)
        np.cumsum(
            np.einsum("ij->i", lengths[: whole * stride].reshape(whole, stride), dtype=np.int64), out=self._marks[1:]
        )
        before = self._tokens_before(self.firsts)
        self.total, self._bases = int(before[-1]), np.array(starts, np.int64) - before[:-1] * reader.dtype.itemsize

    def _tokens_before(self, indices: Indices) -> Indices:
        before: Indices = self._marks[indices // self._stride]
        if self._stride > 1:
            near = (indices - indices % self._stride)[:, None] + np.arange(self._stride)
            before += (self.lengths.take(near, mode="clip") * (near < indices[:, None])).sum(axis=1, dtype=np.int64)
        return before

    def place(self, indices: Indices, starts: Indices | int) -> tuple[Indices, Indices]:
        """Return the file and the byte offset of token `starts[i]` of each document."""
        files = np.searchsorted(self.firsts, indices, side="right") - 1
        return files, self._bases[files] + (self._tokens_before(indices) + starts) * self.reader.dtype.itemsize

    def documents(self, indices: Indices) -> list[Indices]:
        """Read these documents whole."""
        pieces = np.zeros((len(indices), COLUMNS), np.int64)
        pieces[:, FILE], pieces[:, OFFSET] = self.place(indices, 0)
        pieces[:, COUNT] = self.lengths[indices]
        ends = np.cumsum(pieces[:, COUNT])
        pieces[:, TARGET] = ends - pieces[:, COUNT]
        self.reader.read(pieces, out := np.empty(ends[-1], np.int64))
        return np.split(out, ends[:-1])
