"""Thumbnails as data URLs, with a sample's targets drawn on them."""

import base64
import colorsys
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stoker.conventions import BOXES, IMAGE, KEYPOINTS, LABELS, MASK, MASKS, object_count
from stoker.formats.images.masks import IGNORED
from stoker.vision.preprocessing import SMALL_SIDE

_SHOWN_SIDE, _SIDE_WITH_TARGETS = 224, 400
_GOLDEN = 0.618034  # hues this far apart stay distinct for longest
_TINT, _STRIPE = 0.5, 4
Colour = tuple[int, ...]


def colour_of(number: int) -> Colour:
    """Return the colour of a class, an object or a keypoint."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.75, 1))


def targets_of(sample: Mapping[str, Any], kinds: Mapping[str, str]) -> dict[str, str]:
    """Return the kind of each of a sample's fields that can be drawn."""
    found = {name: kind for name, kind in kinds.items() if object_count(sample, {name: kind}) is not None}
    size = _size_of(np.asarray(sample[IMAGE]))
    return found | {
        name: MASK for name, kind in kinds.items() if kind == MASK and np.shape(sample.get(name, 0)) == size
    }


def class_name(label: Any, classes: Sequence[str]) -> str:
    """Return the name of a label, or else the label itself."""
    return classes[label] if isinstance(label, int) and 0 <= label < len(classes) else str(label)


def labels_of(sample: Mapping[str, Any], count: int) -> list[Any]:
    """Return the label of each of so many objects, or nothing."""
    labels = np.asarray(sample.get(LABELS, ()))
    return labels.tolist() if labels.shape == (count,) else []


def picture_of(sample: Mapping[str, Any], kinds: Mapping[str, str], classes: Sequence[str]) -> str:
    """Return a thumbnail of a sample's image, with its targets."""
    image, targets = _as_image(np.asarray(sample[IMAGE])), targets_of(sample, kinds)
    if targets:
        image = _with_targets(image, sample, targets, classes)
    else:
        image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    format = "png" if max(image.size) <= SMALL_SIDE else "jpeg"
    image.save(file := io.BytesIO(), format, quality=88, subsampling=0 if targets else -1)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"


def _size_of(pixels: Any) -> tuple[int, ...]:
    return tuple(pixels.shape[:2] if pixels.dtype in (np.uint8, np.uint16) else pixels.shape[-2:])


def _as_image(pixels: Any) -> Image.Image:
    if pixels.ndim == 2:
        pixels = pixels[..., None] if pixels.dtype in (np.uint8, np.uint16) else pixels[None]
    if pixels.dtype != np.uint8:  # floats state no range, and 16-bit images often use a small part of theirs
        values = pixels.astype(np.float32) if pixels.dtype == np.uint16 else np.moveaxis(pixels, 0, 2)
        values = np.nan_to_num(values, posinf=0, neginf=0)
        pixels = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])


def _with_targets(
    image: Image.Image, sample: Mapping[str, Any], targets: Mapping[str, str], classes: Sequence[str]
) -> Image.Image:
    factor = _SIDE_WITH_TARGETS / max(image.size)
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    scale = np.divide(size, image.size)
    # A small image keeps its square pixels, so that a target that is off by one shows.
    resampling = Image.Resampling.NEAREST if factor > 2 else Image.Resampling.BILINEAR
    pixels = np.array(image.convert("RGB").resize(size, resampling))
    shown = np.ix_(*(((np.arange(size[n]) + 0.5) / scale[n]).astype(int) for n in (1, 0)))
    values = {
        kind: [np.asarray(sample[name]) for name in targets if targets[name] == kind] for kind in targets.values()
    }
    for mask in values.get(MASK, ()):
        _tint_classes(pixels, mask[shown], classes)
    for masks in (each for each in values.get(MASKS, ()) if each.shape[1:] == image.size[::-1]):
        for plane, colour in zip(masks, _colours(sample, len(masks)), strict=True):
            _tint(pixels, plane[shown] != 0, colour)
    draw = ImageDraw.Draw(result := Image.fromarray(pixels))
    for boxes in values.get(BOXES, ()):
        _draw_boxes(draw, boxes.reshape(-1, 4) * np.tile(scale, 2), sample, classes)
    for points in (each for objects in values.get(KEYPOINTS, ()) for each in objects):
        for number, (x, y, *visibility) in enumerate(points.tolist()):
            if min(visibility, default=1) > 0 and np.isfinite(x + y):
                draw.circle((x * scale[0], y * scale[1]), 3, colour_of(number), "black")
    return result


def _colours(sample: Mapping[str, Any], count: int) -> list[Colour]:
    labels = labels_of(sample, count)
    return list(map(colour_of, labels if labels and isinstance(labels[0], int) else range(count)))


def is_background(value: int, classes: Sequence[str]) -> bool:
    """Whether a mask's value is left unpainted."""
    return classes[value].strip("_") == "background" if 0 <= value < len(classes) else value == 0


def _tint_classes(pixels: Any, mask: Any, classes: Sequence[str]) -> None:
    mask = np.nan_to_num(mask).astype(np.int64)
    for value in np.unique(mask)[:1000].tolist():
        if value == IGNORED >= len(classes):
            _tint(pixels, (mask == value) & (np.indices(mask.shape).sum(axis=0) // _STRIPE % 2 == 0), (255,) * 3, False)
        elif not is_background(value, classes):
            _tint(pixels, mask == value, colour_of(value))


def _tint(pixels: Any, region: Any, colour: Colour, has_edge: bool = True) -> None:
    pixels[region] = pixels[region] * (1 - _TINT) + np.multiply(colour, _TINT)
    if has_edge:
        around = np.pad(region, 1, "edge")
        pixels[region & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])] = colour


def _draw_boxes(draw: ImageDraw.ImageDraw, boxes: Any, sample: Mapping[str, Any], classes: Sequence[str]) -> None:
    labels, colours, font = labels_of(sample, len(boxes)), _colours(sample, len(boxes)), ImageFont.load_default(12)
    for n, (left, top, right, bottom) in enumerate(np.nan_to_num(boxes).clip(-1e4, 1e4).round().tolist()):
        if right < left or bottom < top or (right == left and bottom == top):
            continue
        draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colours[n], width=2)
        name = class_name(labels[n], classes) if labels else ""
        # The font has only Latin letters, and a name must not hide its box. The caption has them all.
        if name and name.isascii() and name.isprintable() and font.getlength(name) + 4 <= right - left:
            draw.rectangle((left, top, left + font.getlength(name) + 4, top + 14), colours[n])
            draw.text((left + 2, top), name, "black", font)
