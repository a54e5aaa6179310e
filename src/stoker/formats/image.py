"""Encoded images: their size before they are decoded, and no more of their pixels than is needed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from stoker.errors import DataError
from stoker.formats import exif, pillow
from stoker.formats.pillow import Pixels
from stoker.kernels.jpeg import walk_markers

MODES = {"RGB": 3, "L": 1, "RGBA": 4}
_CHROMA_MARGIN = 2  # subsampled colour is interpolated from the rows below
# For each EXIF orientation: whether to swap the axes, then the step along each.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Decoding:
    mode: str = "RGB"
    exif: bool = True
    scale_deep: bool = True  # or clip images of more than 8 bits, as torchvision does


class Picture:
    """An image whose shape is known. This base holds one that is already decoded."""

    def __init__(self, pixels: NDArray[Any]) -> None:
        self._pixels = pixels
        self.shape, self.dtype = pixels.shape, pixels.dtype

    def pixels(self, rows: int | None = None) -> NDArray[Any]:
        """The image, contiguous. With `rows`, it may end anywhere after that many."""
        return self._pixels


class _Jpeg(Picture):
    """A JPEG that is known to be whole, so that stopping early cannot hide that it was cut off."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self, data: bytes, decoding: Decoding, height: int, width: int, height_at: int, orientation: int
    ) -> None:
        self._data, self._decoding, self._height_at = data, decoding, height_at
        self._reorder = _ORIENTATIONS.get(orientation)
        size = (width, height) if self._reorder and self._reorder[0] else (height, width)
        self.shape = (*size, MODES[self._decoding.mode])

    def pixels(self, rows: int | None = None) -> Pixels:
        data: bytes | bytearray = self._data
        if rows is not None and rows + _CHROMA_MARGIN < self.shape[0] and not self._reorder:
            # Told of a lower height, the decoder stops there, and only warns of the bytes left over.
            data = bytearray(data)
            data[self._height_at : self._height_at + 2] = (rows + _CHROMA_MARGIN).to_bytes(2)
        mode = self._decoding.mode
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else mode, strict=False)
        except ValueError:
            return pillow.decode(self._data, mode, self._decoding.exif)
        if not self._reorder:
            return pixels
        swap, down, across = self._reorder
        # As whole pixels, NumPy moves three bytes at a time instead of one.
        whole = pixels.view(f"V{pixels.shape[2]}")[..., 0]
        return np.ascontiguousarray((whole.T if swap else whole)[::down, ::across]).view(np.uint8).reshape(self.shape)


def open_picture(data: bytes, decoding: Decoding) -> Picture:
    """Recognises the format by content. Ordinary JPEGs are decoded later; all else now, by Pillow."""
    height, width, components, height_at, notes_start, notes_end = walk_markers(np.frombuffer(data, np.uint8))
    ordinary = components == 1 or (components == 3 and decoding.mode != "L")
    if ordinary and 0 < height * width <= (Image.MAX_IMAGE_PIXELS or height * width):
        orientation = exif.orientation(data[notes_start:notes_end]) if notes_end and decoding.exif else 1
        if orientation is not None:
            return _Jpeg(data, decoding, height, width, height_at, orientation)
    return Picture(pillow.decode(data, decoding.mode, decoding.exif, decoding.scale_deep))


class EncodedImages(ABC):
    """A column of encoded images. Indexing decodes one whole; fused operators ask for less."""

    decoding: Decoding

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encoded(self, index: int) -> bytes: ...

    def __getitem__(self, index: int) -> Pixels:
        return open_picture(self.encoded(index), self.decoding).pixels()


class EncodedList(EncodedImages):
    def __init__(self, images: list[Any], decoding: Decoding) -> None:
        self._images, self.decoding = images, decoding

    def __len__(self) -> int:
        return len(self._images)

    def encoded(self, index: int) -> bytes:
        if not isinstance(image := self._images[index], bytes):
            raise DataError("it has no encoded image, though its neighbours do. Write it again.")
        return image
