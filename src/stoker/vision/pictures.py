"""A piece's images before they have pixels. Their sizes come first, so that crops are drawn before any decoding."""

import os
import threading
import weakref
from itertools import takewhile
from typing import Any

import numpy as np

from stoker.data.piece import Piece
from stoker.data.sources import Listed, Source
from stoker.errors import DataError
from stoker.formats import pillow
from stoker.formats.image import EncodedImages
from stoker.formats.jpegs import Jpegs, Notes
from stoker.kernels import cut, files
from stoker.kernels.bits import Bytes, put_bytes
from stoker.kernels.hash_table import digests
from stoker.kernels.randomness import Indices
from stoker.storage.seek_index import NO_NOTES, SeekIndex, is_switched_on
from stoker.vision.passes import Form

_KEPT_BYTES = 64 << 20  # of one thread's buffer; also the largest file that is read along with others
_NOTHING = Form(1, 1, 1, False)
_indexes: "weakref.WeakKeyDictionary[Source, SeekIndex | None]" = weakref.WeakKeyDictionary()


class _Scratch(threading.local):
    """Fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._buffers = {"files": np.empty(1 << 20, np.uint8), "pixels": np.empty(1 << 20, np.uint8)}

    def take(self, use: str, size: int) -> Bytes:
        if len(buffer := self._buffers[use]) < size:
            buffer = np.empty(size + size // 2, np.uint8)  # pages that are never touched cost nothing
            if size <= _KEPT_BYTES:
                self._buffers[use] = buffer
        return buffer


_scratch = _Scratch()


def index_of(source: Source) -> SeekIndex | None:
    """It is named after the folder that the samples share, so any way of opening them finds it."""
    if isinstance(source, Listed):
        return None
    if source not in _indexes:
        first, last = (source.name(n).replace(os.sep, "/").split("/")[:-1] for n in (0, len(source) - 1))
        home = "/".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))
        home = home if "://" in home else os.path.realpath(home)
        _indexes[source] = SeekIndex(home, len(source)) if is_switched_on() else None
    return _indexes[source]


class Arrays:
    """Images that are decoded already; None for one that has failed."""

    is_encoded = False

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.forms = [_NOTHING if array is None else Form.of(array.shape, array.dtype) for array in arrays]
        self.sizes: Indices = np.array([form[:2] for form in self.forms])

    def narrow_to(self, windows: Indices) -> None:
        """Nothing outside these is needed. They are moved to match what `pixels` will give."""

    def pixels(self, i: int) -> Any:
        """Valid until the next call."""
        return self.arrays[i]


class Files(Arrays):
    """Ordinary JPEGs are decoded when they are asked for; all else at once, by Pillow."""

    is_encoded = True

    def __init__(self, piece: Piece, column: EncodedImages, indices: list[int]) -> None:
        self._piece, self._column, self._indices = piece, column, indices
        self.jpegs = jpegs = Jpegs(*_read(piece, column, indices), column.decoding)
        piece.clock.lap("read", len(piece))
        self.sizes, self.arrays = jpegs.sizes.copy(), [None] * len(piece)
        self.forms = [Form(height, width, jpegs.channels, False) for height, width in self.sizes.tolist()]

    def decode_unusual(self) -> None:
        if unusual := [i for i, form in enumerate(self.forms) if not form.height]:
            self.arrays = self._piece.each("decoding", self._by_pillow, unusual)
            for i in unusual:
                self.forms[i] = _NOTHING if self.arrays[i] is None else Form.of(self.arrays[i].shape, np.dtype("u1"))
                self.sizes[i] = self.forms[i][:2]

    def _by_pillow(self, i: int) -> Any:
        return pillow.decode(self.jpegs.data[slice(*self.jpegs.spans[i])].tobytes(), self._column.decoding)

    def notes(self, take_new: bool) -> Notes:
        """From the seek index, to which the new ones are added."""
        index, jpegs = index_of(self._piece.source), self.jpegs
        if index is None or not (take_new or index.exists()):
            return NO_NOTES, np.zeros_like(jpegs.spans)
        keys = digests(jpegs.data, jpegs.spans)
        known = index.get(keys, len(jpegs.data) // 16)
        if not take_new or index.problem:
            return known
        notes, places = jpegs.with_new_notes(known)
        spans = zip(keys.tolist(), places.tolist(), strict=True)
        if new := [(key, notes[start:end]) for key, (start, end) in spans if end > len(known[0])]:
            self._piece.clock.lap("decode", 0)
            index.put(new)
            self._piece.clock.lap("write seek index", len(new))
        return notes, places

    def narrow_to(self, windows: Indices) -> None:
        self._windows, self._as_drawn = windows, windows.copy()
        self._parts = self.jpegs.trim(windows, lambda: self.notes(self._piece.task.has_time_to_spare))
        largest = max(part[cut.HEIGHT] * part[cut.WIDTH] for part in self._parts)
        self._memory = _scratch.take("pixels", largest * self.jpegs.channels)

    def pixels(self, i: int) -> Any:
        pixels = self.arrays[i] if self.arrays[i] is not None else self.jpegs.pixels(self._parts[i], self._memory)
        if pixels is not None:
            return pixels
        self._windows[i] = self._as_drawn[i]
        pixels = pillow.decode(self._column.encoded(self._indices[i]), self._column.decoding)
        if pixels.shape[:2] != self.forms[i][:2]:
            raise DataError("the file is damaged, or changed while it was read. Replace or remove it.")
        return pixels


def _read(piece: Piece, column: EncodedImages, indices: list[int]) -> tuple[Bytes, Indices]:
    """All files in one buffer, and where each lies. One that has failed is empty."""
    spans, size, data = np.zeros((len(indices), 2), np.int64), 0, _scratch.take("files", 0)
    missing = list(range(len(indices)))
    if files.AVAILABLE and piece.files is None and (paths := column.paths(indices)):
        names = np.frombuffer(b"\0".join(paths) + b"\0", np.uint8)
        piece.task.begin(piece.name, 0)
        while (size := files.read_files(names, _KEPT_BYTES, data, spans)) > len(data):
            data = _scratch.take("files", size)
        missing = [i for i, (start, end) in enumerate(spans.tolist()) if start == end]
    if missing:  # this way also says what is wrong with a file
        contents = piece.each("reading", lambda i: column.encoded(indices[i]), missing)
        if (needed := size + sum(map(len, filter(None, contents)))) > len(data):
            before, data = data, _scratch.take("files", needed)
            data[:size] = before[:size]
        for i in (i for i in missing if contents[i]):
            spans[i] = size, (size := put_bytes(np.frombuffer(contents[i], np.uint8), data, size))
    return data[:size], spans
