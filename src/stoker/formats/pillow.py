"""Decoding through Pillow: the general path, and the judge of any file that the fast one finds unusual."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from stoker.errors import DataError
from stoker.formats.decoding import Decoding

Pixels = NDArray[np.uint8]
_REMEDY = "Replace or remove the file."
# EPS is a program, which Pillow would hand to Ghostscript, and IPTC can wrap any format.
_RUNS_CODE = {"EPS", "IPTC"}
_COMMON = ["JPEG", "PNG", "BMP", "GIF", "PPM"]  # loading every other plug-in takes 50 ms


@functools.cache
def _other_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _RUNS_CODE and name not in _COMMON]


def opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_COMMON)
    except UnidentifiedImageError:
        return Image.open(io.BytesIO(data), formats=_other_formats())


def decode(data: bytes, decoding: Decoding) -> Pixels:
    mode, scale_deep = decoding.mode, decoding.scale_deep
    if not data:
        raise DataError(f"the file is empty. {_REMEDY}")
    try:
        image = opened(data)
        if decoding.draft:
            image.draft(None, (decoding.draft, decoding.draft))
        image.load()
        if decoding.exif:
            ImageOps.exif_transpose(image, in_place=True)
        return to_pixels(image if scale_deep or image.mode == "P" else image.convert(mode), mode)
    except UnidentifiedImageError as error:
        if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise DataError("the file is a HEIC photo, which Pillow cannot read. Convert it to JPEG.") from error
        raise DataError(f"the file, which begins {data[:8]!r}, is no image that Pillow knows. {_REMEDY}") from error
    except Image.DecompressionBombError as error:
        raise DataError(f"{error} Shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types for damaged files
        state = "cut off" if "truncated" in str(error).lower() else "damaged or of an unsupported kind"
        raise DataError(f"the image is {state} ({error}). {_REMEDY}") from error


def to_pixels(image: Image.Image, mode: str) -> Pixels:
    """uint8 H x W x C. Deep grey images are scaled, where Pillow's own conversion would clip them."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F":  # floats carry no scale: 0 to 1 and 0 to 255 are both usual
            levels = np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1) + 0.5
        elif image.mode != "I" or image.format in ("PNG", "PPM"):
            levels = values >> 8
        else:  # nor do 32-bit integers
            levels = values >> (0 if values.max() < 1 << 8 else 8 if values.max() < 1 << 16 else 23)
        image = Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns at any other conversion
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], -1)
