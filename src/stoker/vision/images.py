"""A chunk's images, with their sizes known before their pixels, so that crops are drawn before any decoding."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import repeat, takewhile
from typing import Any

import numpy as np

from stoker.data.chunk import Chunk
from stoker.data.source import Source
from stoker.data.spec.sources import Listed
from stoker.formats.images.encoded import EncodedImages
from stoker.kernels.array_types import Indices
from stoker.kernels.image.pixels import HEIGHT, OFFSET, WIDTH
from stoker.ragged import RaggedColumn
from stoker.storage.files import printable
from stoker.storage.seek_index import SeekIndex, is_switched_on
from stoker.storage.stamps import stamp_of
from stoker.vision.passes import ImageSpec

Part = tuple[Any, Indices, list[int]]  # an array of images, their places in it, and whose they are
_CHUNK_FILE_BYTES = 16 << 20
_MOST_FILES, _FILES_SIZED, _NAMES_COMPARED = 128, 8, 64
_NOTHING = ImageSpec(1, 1, 1, False)
_indexes: "weakref.WeakKeyDictionary[Source, SeekIndex]" = weakref.WeakKeyDictionary()


class NamedByPath(Source):
    """Stands in for a chunk's source once its samples are known to be files, so that errors name those files.

    `place` gives the path for any index of the original source, as far as that can be known.
    """

    names_itself = True

    def __init__(self, chunk: Chunk, paths: list[str | None], place: Callable[[int], str]) -> None:
        self.original, self.place = chunk.source, place
        self._indices, self._paths, self._part = chunk.indices, paths, "" if chunk.source.names_itself else chunk.part

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: int) -> Any:
        raise TypeError("The chunk's samples have been read already.")

    def name(self, index: int) -> str:
        path = self._paths[index]
        return printable(path) if path else self.original.name(int(self._indices[index])) + self._part


def seek_index_of(source: Source) -> SeekIndex | None:
    """Return a source's seek index, or None if it can have none.

    It is named after the folder that the samples share, so any way of opening them finds it.
    """
    source, name = (source.original, source.place) if isinstance(source, NamedByPath) else (source, source.name)
    if isinstance(source, Listed) or not is_switched_on():
        return None
    if source not in _indexes:
        some = {*range(0, len(source), len(source) // _NAMES_COMPARED + 1), len(source) - 1}
        folders = zip(*(name(n).replace(os.sep, "/").split("/")[:-1] for n in some), strict=False)
        home = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, folders))
        home = home if "://" in home else os.path.realpath(home)
        _indexes[source] = SeekIndex(home, len(source))
    return _indexes[source]


def files_at_once(column: EncodedImages) -> int | None:
    """Return how many of these local files a chunk should hold, or None if they are not local files.

    Much of the Python for a chunk is the same whatever its length, and holds the GIL.
    """
    if not (paths := column.paths(list(range(0, len(column), len(column) // _FILES_SIZED + 1)))):
        return None
    sizes = [stamp[0] for stamp in map(stamp_of, paths) if stamp]
    return min(_MOST_FILES, _CHUNK_FILE_BYTES * len(sizes) // (1 + sum(sizes)))


class LazyImages(ABC):
    """Images whose sizes are known, and whose pixels are made when they are asked for."""

    sizes: Indices  # height and width
    kinds: list[tuple[int, bool]]  # channels, and whether it is planar

    @abstractmethod
    def pixels(self, members: list[int]) -> Iterator[Part]:
        """Yield these images' pixels in parts."""


def single_part(array: Any, i: int) -> Part:
    """Return the part that holds one array, which is image i."""
    return array, np.array([[0, *ImageSpec.of(array.shape, array.dtype)[:2]]]), [i]


class DecodedImages(LazyImages):
    """Images that are separate arrays already. One that has failed is None."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        specs = [_NOTHING if array is None else ImageSpec.of(array.shape, array.dtype) for array in arrays]
        self.sizes, self.kinds = np.array([spec[:2] for spec in specs]), [spec[2:4] for spec in specs]
        self.has_frames = any(array is not None and array.ndim > 3 for array in arrays)  # a clip or a batch

    def __getitem__(self, i: int) -> Any:
        return self._arrays[i]

    def pixels(self, members: list[int]) -> Iterator[Part]:
        return (single_part(self._arrays[i], i) for i in members)


class CachedImages(LazyImages):
    """Images that lie in a cache, and are read from there without a copy."""

    def __init__(self, column: RaggedColumn, indices: Indices) -> None:
        assert column.shapes is not None
        # NumPy would release the GIL to index an array of two dimensions.
        heights, widths, channels = column.shapes.T
        self.data, self.places = column.data, np.empty((len(indices), 3), np.int64)
        by_field = self.places.T
        by_field[OFFSET], by_field[HEIGHT], by_field[WIDTH] = column.starts[indices], heights[indices], widths[indices]
        self.sizes, self.channels = self.places[:, HEIGHT:].copy(), channels[indices].tolist()
        self.kinds = list(zip(self.channels, repeat(False)))

    def pixels(self, members: list[int]) -> Iterator[Part]:
        yield self.data, self.places[members], members
