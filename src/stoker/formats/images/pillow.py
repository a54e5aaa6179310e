"""Decode through Pillow: every format but JPEG, and any JPEG that the fast path finds unusual."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from stoker.errors import DataError, StokerError, StokerWarning
from stoker.formats.images import depth
from stoker.formats.images.decoding import MODES, Decoding

Pixels = NDArray[Any]  # H x W x C; uint8, or uint16 in a deep mode
_SHALLOW = {"I;16": "L", "RGB;16": "RGB"}
_LUMA = np.array([19595, 38470, 7471], np.int64)  # Pillow's weights, in 65,536ths
_BITS_PER_SAMPLE, _PLANAR = 258, 284  # TIFF tags
_REMEDY = "Replace or remove the file."
# EPS is a program, which Pillow would hand to Ghostscript, and IPTC can wrap any format.
_RUNS_CODE = {"EPS", "IPTC"}
_COMMON = ["JPEG", "PNG", "BMP", "GIF", "PPM"]  # loading every other plug-in takes 50 ms


@functools.cache
def _other_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _RUNS_CODE and name not in _COMMON]


def opened(data: bytes) -> Image.Image:
    """Open an encoded image without loading it, in any format that cannot run code."""
    try:
        return Image.open(io.BytesIO(data), formats=_COMMON)
    except UnidentifiedImageError:
        return Image.open(io.BytesIO(data), formats=_other_formats())


def decode(data: bytes, decoding: Decoding, name: str = "") -> Pixels:
    """Decode a whole image, or raise a DataError that says what is wrong. `name` is what a warning calls it."""
    if not data:
        raise DataError(f"the file is empty. {_REMEDY}")
    with faults_explained(data):
        image = opened(data)
        has_low_bytes = decoding.scale_deep and _has_low_bytes(image)
        if decoding.draft:
            image.draft(None, (decoding.draft, decoding.draft))
        load(image, decoding.exif)
        if not (decoding.scale_deep or image.mode == "P"):
            image = image.convert(decoding.mode)
        if has_low_bytes and (decoding.bits or decoding.is_deep):
            return from_values(_with_low_bytes(image, data, decoding.exif), decoding, name)
        if has_low_bytes and not decoding.notices.has_warned:
            _check_colour(image, data, decoding, name)
        return to_pixels(image, decoding, name)


def is_deep(data: bytes) -> bool:
    """Whether the image has more than 8 bits in a channel, going by its header."""
    with faults_explained(data):
        image = opened(data)
        return image.mode.startswith(("I", "F")) or _has_low_bytes(image)


@contextlib.contextmanager
def faults_explained(data: bytes) -> Iterator[None]:
    """Turn Pillow's exceptions into DataErrors that name a remedy."""
    try:
        yield
    except UnidentifiedImageError as error:
        if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise DataError("the file is a HEIC photo, which Pillow cannot read. Convert it to JPEG.") from error
        raise DataError(f"the file, which begins {data[:8]!r}, is no image that Pillow knows. {_REMEDY}") from error
    except Image.DecompressionBombError as error:
        raise DataError(f"{error} Shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except (MemoryError, StokerError, StokerWarning):
        raise
    except Exception as error:  # Pillow's decoders raise many types for damaged files
        state = "cut off" if "truncated" in str(error).lower() else "damaged or of an unsupported kind"
        raise DataError(f"the image is {state} ({error}). {_REMEDY}") from error


def load(image: Image.Image, exif: bool) -> None:
    """Decode an opened image, and with `exif` turn it upright."""
    image.load()
    if exif:
        ImageOps.exif_transpose(image, in_place=True)


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _has_low_bytes(image: Any) -> bool:
    """Whether it is 16-bit colour, of which Pillow keeps the high bytes only. Ask before it is loaded."""
    if image.format == "TIFF":
        return image.mode in ("RGB", "RGBA") and 16 in image.tag_v2.get(_BITS_PER_SAMPLE, ())
    if image.format == "PPM":
        return bool(image.mode == "RGB" and image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255)
    return image.format == "PNG" and image.mode in ("RGB", "RGBA") and _raw_mode(image.tile[0]).endswith(";16B")


def _check_colour(image: Image.Image, data: bytes, decoding: Decoding, name: str) -> None:
    """Warn if the high bytes of a 16-bit colour image hold too little of it."""
    levels = np.asarray(image)[..., :3]
    if depth.looks_crushed(levels):
        try:
            values = _with_low_bytes(image, data, decoding.exif)[..., :3]
        except DataError:  # the high bytes are all that can be known
            values = np.asarray(levels * np.uint16(256) + 0x80, np.uint16)
        decoding.notices.check(values, levels, (1 << 16) - 1, name)


def _with_low_bytes(high: Image.Image, data: bytes, exif: bool) -> NDArray[np.uint16]:
    """Return all 16 bits of a colour image, of which `high` has the high bytes.

    The file is decoded again as if it had the other byte order, so that Pillow keeps the low bytes.
    """
    image: Any = opened(data)
    if image.format == "PPM":  # it states its range, which Pillow stretches to 16 bits for grey images too
        stored = np.frombuffer(data, ">u2", 3 * image.height * image.width, image.tile[0].offset)
        stretched = np.minimum(stored * (65535 / image.tile[0].args[-1]) + 0.5, 65535)
        return np.asarray(stretched, np.uint16).reshape(image.height, image.width, 3)
    bands, _, order = _raw_mode(image.tile[0]).partition(";16")
    if bands not in ("RGB", "RGBX", "RGBA", "LA") or getattr(image, "tag_v2", {}).get(_PLANAR, 1) != 1:
        raise DataError(
            "the image is a 16-bit TIFF with separate planes or premultiplied alpha, whose low bits Pillow cannot "
            "read. Convert it to PNG."
        )
    is_little = order == "L" or (order == "N" and sys.byteorder == "little")
    # Pillow has no other order for grey with alpha, but its four bytes can be taken for four channels.
    other = "RGBA" if bands == "LA" else f"{bands};16{'B' if is_little else 'L'}"
    image.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other) for tile in image.tile
    ]
    load(image, exif)
    low = np.asarray(image)[..., [1, 1, 1, 3]] if bands == "LA" else np.asarray(image)
    return np.asarray(np.asarray(high, np.uint16) << 8 | low, np.uint16)


def to_pixels(image: Image.Image, decoding: Decoding, name: str = "") -> Pixels:
    """Convert an image to H x W x C in the decoding's mode. Deep grey is scaled, where Pillow would clip it."""
    if image.mode.startswith(("I", "F")):
        is_16_bit = image.mode == "I" and image.format in ("PNG", "PPM")
        return from_values(np.asarray(image, np.uint16 if is_16_bit else None), decoding, name)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns at any other conversion
    mode = _SHALLOW.get(decoding.mode, decoding.mode)
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    return pixels * np.uint16(257) if decoding.is_deep else pixels


def from_values(values: NDArray[Any], decoding: Decoding, name: str = "") -> Pixels:
    """Convert values of more than 8 bits, H x W for grey or else H x W x 3 or 4, to the decoding's mode."""
    values = np.nan_to_num(values) if values.dtype.kind == "f" else values
    colour = values[..., :3] if values.ndim == 3 else values
    if decoding.is_deep:
        return _with_channels(depth.to_16_bits(colour, decoding.bits), MODES[decoding.mode])
    bits = decoding.bits or depth.guessed_bits(colour)
    levels = depth.to_8_bits(colour, bits)
    if decoding.bits:
        depth.require_range(colour, bits)
    else:
        decoding.notices.check(colour, levels, (1 << bits) - 1, name)
    if values.shape[2:] == (4,):  # alpha uses the whole range of its type
        alpha = values[..., 3]
        levels = np.dstack([levels, depth.to_8_bits(alpha, depth.guessed_bits(alpha))])
    return to_pixels(Image.fromarray(levels), decoding)


def _with_channels(values: NDArray[np.uint16], channels: int) -> Pixels:
    if values.ndim == 2:
        return np.repeat(values[..., None], channels, axis=2)
    return values if channels == 3 else ((values @ _LUMA + 0x8000) >> 16).astype(np.uint16)[..., None]
