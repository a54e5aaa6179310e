"""Encoded images, and columns of them."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from stoker.errors import DataError, StokerError
from stoker.formats.images import pillow
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.jpegs import JpegFile, has_kernels
from stoker.formats.images.pillow import Pixels
from stoker.kernels.array_types import Bytes, Indices

_CHECKED_FOR_DEPTH = 5
JPEG_START = b"\xff\xd8"
# An EXIF entry that turns the image, in each byte order. Where other entries are damaged, Pillow may miss it.
_TURNING_ENTRIES = (
    re.compile(rb"\x01\x12\0\x03\0{3}\x01\0[\x02-\x08]"),
    re.compile(rb"\x12\x01\x03\0\x01\0{3}[\x02-\x08]"),
)


def decode(data: bytes, decoding: Decoding, name: str = "") -> Pixels:
    """Decode a whole image, whose format is recognised by content. `name` is what a warning calls it.

    While the kernels are being compiled, Pillow takes the JPEGs for which it is sure to give the same.
    """
    if not data.startswith(JPEG_START):
        return pillow.decode(data, decoding, name)
    if not (is_ready := has_kernels()) and not any(entry.search(data) for entry in _TURNING_ENTRIES):
        with contextlib.suppress(DataError):  # it refuses a few files that libjpeg takes
            return pillow.decode(data, decoding, name)
    jpeg = JpegFile(data, decoding)
    pixels = jpeg.whole()
    try:
        return pillow.decode(data, decoding, name) if pixels is None else pixels
    except DataError:
        if is_ready or (pixels := jpeg.part((0, 0, jpeg.height, jpeg.width), may_wait=True)) is None:
            raise
        return pixels


def size_of(data: bytes, decoding: Decoding) -> tuple[int, int]:
    """Return an image's height and width. For an ordinary JPEG, only the header is read."""
    jpeg = JpegFile(data, decoding)
    return (jpeg.height, jpeg.width) if jpeg.height else decode(data, decoding).shape[:2]


class EncodedImages(ABC):
    """A column of encoded images. Indexing decodes one whole; fused operators ask for less."""

    decoding: Decoding

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """Return the bytes of one image."""

    def paths(self, indices: list[int]) -> list[bytes] | None:
        """Return the paths of these images if they are files of their own on this machine, or else None."""
        return None

    def in_one_buffer(self, indices: list[int]) -> tuple[Bytes, Indices] | None:
        """Return a buffer with these images and a row of start and end for each, or None if they are not in memory.

        The buffer is writable only because the kernels' signatures ask for that, and must not be changed. The caller
        may change the rows, and asks `encoded` for an image whose row is empty.
        """
        return None

    def __getitem__(self, index: int) -> Pixels:
        return decode(self.encoded(index), self.decoding)


class CheckedImages(EncodedImages):
    """The images of another column, which must fit their annotations. `check(index, size)` raises if one does not."""

    def __init__(self, images: EncodedImages, check: Callable[[int, tuple[int, int]], None]) -> None:
        self._images, self.check, self.decoding = images, check, images.decoding

    def __len__(self) -> int:
        return len(self._images)

    def encoded(self, index: int) -> bytes:
        return self._images.encoded(index)

    def paths(self, indices: list[int]) -> list[bytes] | None:
        return self._images.paths(indices)

    def in_one_buffer(self, indices: list[int]) -> tuple[Bytes, Indices] | None:
        return self._images.in_one_buffer(indices)

    def __getitem__(self, index: int) -> Pixels:
        pixels = self._images[index]
        self.check(index, pixels.shape[:2])
        return pixels


class EncodedList(EncodedImages):
    """A column of encoded images that are in memory."""

    def __init__(self, images: list[Any], decoding: Decoding) -> None:
        self._images, self.decoding = images, decoding

    def __len__(self) -> int:
        return len(self._images)

    def in_one_buffer(self, indices: list[int]) -> tuple[Bytes, Indices] | None:
        if set(map(type, images := list(map(self._images.__getitem__, indices)))) != {bytes}:
            return None
        edges = np.array([0, *accumulate(map(len, images))], np.int64)
        return np.frombuffer(bytearray().join(images), np.uint8), np.column_stack([edges[:-1], edges[1:]])

    def encoded(self, index: int) -> bytes:
        if not isinstance(image := self._images[index], bytes):
            raise DataError(
                "it has no encoded image, though other records do. Write it again; in a tar, with the files of a "
                "sample next to each other, as by tar --sort=name."
            )
        return image


def check_depth(column: EncodedImages, name: Callable[[int], str]) -> None:
    """Warn if one of a few images spread over the column is deep, and would not survive being scaled to 8 bits."""
    decoding, count = column.decoding, min(len(column), _CHECKED_FOR_DEPTH)
    if decoding.bits or decoding.is_deep or not decoding.scale_deep:
        return
    for index in np.linspace(0, len(column) - 1, count).astype(int).tolist():
        with contextlib.suppress(StokerError):  # a bad file is reported when its sample is read
            if not decoding.notices.has_warned and pillow.is_deep(data := column.encoded(index)):
                pillow.decode(data, decoding, name(index))
