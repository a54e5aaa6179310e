"""Encoded images, and columns of them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.formats import pillow
from stoker.formats.decoding import Decoding
from stoker.formats.jpegs import Jpegs
from stoker.formats.pillow import Pixels


def _alone(data: bytes, decoding: Decoding) -> Jpegs:
    return Jpegs(np.frombuffer(bytearray(data), np.uint8), np.array([[0, len(data)]]), decoding)


def decode(data: bytes, decoding: Decoding) -> Pixels:
    """The whole image. Its format is recognised by content."""
    jpegs = _alone(data, decoding)
    pixels = jpegs.whole(0) if jpegs.sizes[0, 0] else None
    return pillow.decode(data, decoding) if pixels is None else pixels


def size_of(data: bytes, decoding: Decoding) -> tuple[int, int]:
    """Height and width. For an ordinary JPEG, the header is enough."""
    height, width = _alone(data, decoding).sizes[0].tolist()
    return (height, width) if height else decode(data, decoding).shape[:2]


class EncodedImages(ABC):
    """A column of encoded images. Indexing decodes one whole; fused operators ask for less."""

    decoding: Decoding

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encoded(self, index: int) -> bytes: ...

    def paths(self, indices: list[int]) -> list[bytes] | None:
        """If these images are files of their own on this machine."""
        return None

    def __getitem__(self, index: int) -> Pixels:
        return decode(self.encoded(index), self.decoding)


class EncodedList(EncodedImages):
    def __init__(self, images: list[Any], decoding: Decoding) -> None:
        self._images, self.decoding = images, decoding

    def __len__(self) -> int:
        return len(self._images)

    def encoded(self, index: int) -> bytes:
        if not isinstance(image := self._images[index], bytes):
            raise DataError("it has no encoded image, though other records do. Write it again.")
        return image
