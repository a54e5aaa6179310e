"""Bring the targets that users give into one form for each kind, or say what is wrong with them."""

import os
from typing import Any

import numpy as np
from PIL import Image

from stoker.conventions import BOXES, FIXED, IMAGE, KEYPOINTS, LABELS, MASK, MASKS
from stoker.errors import DataError, UsageError
from stoker.formats.images.masks import decode_mask, values_of
from stoker.formats.outlines import Outlines
from stoker.storage.files import read_bytes, reading
from stoker.vision.alignment import declaration
from stoker.vision.passes import Size
from stoker.vision.targets.rasters import Masks, Picture, has_channels_last

_FORMS = {
    MASK: "H x W, as the image is",
    IMAGE: "H x W, H x W x C or C x H x W, as the image is",
    MASKS: "N x H x W, with a plane for each object",
    BOXES: "N x 4: x1, y1, x2, y2 in pixels",
    KEYPOINTS: "N x K x 3: x, y and visibility of each object's points",
}


def as_target(name: str, kind: str, value: Any, size: Size) -> Any:
    """Return a field of an image of this size as `Masks`, a `Picture`, a float32 copy or, for labels, as it is."""
    if kind == LABELS:
        return value
    if kind == MASKS and isinstance(value, Outlines) and value.size == size:
        return Masks(value)
    array = _as_array(value, kind)
    shape, is_none = array.shape, array.shape in ((0,), (1, 0))
    if array.dtype.kind in "biuf":
        if kind == BOXES and (is_none or shape[1:] == (4,)):
            return _checked_boxes(name, array.astype(np.float32, order="C").reshape(-1, 4))
        if kind == KEYPOINTS and (is_none or shape[2:] in ((2,), (3,))):
            return np.empty((0, 0, 3), np.float32) if is_none else array.astype(np.float32, order="C")
        if kind == MASKS and (is_none or shape[1:] == size or (array.ndim == 3 and not len(array))):
            return Masks(np.empty((0, *size), np.uint8 if is_none else array.dtype) if not array.size else array)
        if kind in (MASK, IMAGE) and (last := has_channels_last(shape, size, array.dtype.kind != "f")) is not None:
            return Masks(array, last) if kind == MASK else Picture(array, last)
        if kind in (MASK, IMAGE, MASKS) and array.ndim >= 2 + (kind == MASKS):
            raise DataError(
                f"its {name!r} is {' x '.join(map(str, shape))}, but the image is {size[0]} x {size[1]}. Give them one "
                f"size; if it is no target, put {declaration(name, FIXED)} before this step."
            )
    raise UsageError(
        f"its {name!r} is {array.dtype} of shape {shape}, but operators take it for {kind}, which must be "
        f"{_FORMS[kind]}. Convert it in a map; if it is no target, put {declaration(name, FIXED)} before this step."
    )


def _as_array(value: Any, kind: str) -> Any:
    if isinstance(value, Outlines):
        return value.drawn(*map(np.arange, value.shape))
    if kind == MASK and isinstance(value, Image.Image):
        return values_of(value)
    if kind == MASK and isinstance(value, bytes):
        return decode_mask(value)
    if kind == MASK and isinstance(value, str | os.PathLike):
        with reading(path := os.fsencode(value)):
            return decode_mask(read_bytes(path))
    if kind == BOXES and (form := getattr(getattr(value, "format", None), "name", "XYXY")) != "XYXY":
        raise UsageError(f"its boxes are torchvision's {form}, but operators take XYXY. Convert them in a map.")
    try:
        return np.asarray(value)
    except ValueError:  # its rows differ in length
        return np.empty(len(value), object)


def _checked_boxes(name: str, boxes: Any) -> Any:
    if not (is_sound := (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)).all():
        number = int(is_sound.argmin())
        raise DataError(
            f"row {number} of its {name!r} is {boxes[number].tolist()}, but a box is x1, y1, x2, y2, with x1 <= x2 and "
            "y1 <= y2. If these are widths and heights, add x1 and y1 to them in a map."
        )
    return boxes
