"""Decode images whose values are classes. Nothing is scaled, and a palette is never looked up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from stoker.errors import DataError
from stoker.formats.images import pillow

_NEAR, _MOST_BETWEEN = 64, 0.02  # JPEG leaves a black and white picture within so many levels, but for such a share


def decode_mask(data: bytes, exif: bool = True) -> NDArray[Any]:
    """Return the H x W values of an encoded mask, or raise a DataError that says what is wrong."""
    if not data:
        raise DataError("the file is empty. Replace or remove it.")
    with pillow.faults_explained(data):
        image = pillow.opened(data)
        is_lossy = image.format == "JPEG"
        pillow.load(image, exif)
        return _black_and_white(np.asarray(image.convert("L"))) if is_lossy else values_of(image)


def shown_size(data: bytes, exif: bool) -> tuple[int, int]:
    """Return the height and width that an encoded image decodes to, going by its header."""
    with pillow.faults_explained(data):
        image = pillow.opened(data)
        # Pillow would decode a PNG to look for a tag behind its pixels.
        may_turn = exif and (image.format != "PNG" or b"eXIf" in data or "Raw profile type exif" in image.info)
        is_turned = (
            may_turn and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
        )
        return (image.width, image.height) if is_turned else (image.height, image.width)


def values_of(image: Image.Image) -> NDArray[Any]:
    """Return a mask's values: a palette's indices, or grey levels of any depth, also if they are stored as colours."""
    values = np.array(image)
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise DataError(
                "it has colours, and which class each stands for cannot be known. Save it with a palette whose "
                "indices are the classes, or in grey levels."
            )
        alpha = values[..., -1] if image.mode.endswith("A") else None
        if alpha is not None and np.ptp(alpha) and not np.ptp(colours):
            raise DataError("its picture is only in its transparency. Save it in grey levels.")
        return np.ascontiguousarray(colours[..., 0])
    if image.mode == "I" and image.format in ("PNG", "PPM"):
        return values.astype(np.uint16)
    return values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False)


def _black_and_white(levels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Undo what JPEG has done to a mask of 0 and 255. Any other mask is beyond repair."""
    is_between = (levels >= _NEAR) & (levels <= 255 - _NEAR)
    if is_between.mean() > _MOST_BETWEEN or 0 < levels.max() < 255 - _NEAR:
        raise DataError("it is a JPEG, which has changed its values, and it is not black and white. Save it as PNG.")
    return (levels >> 7) * np.uint8(255)
