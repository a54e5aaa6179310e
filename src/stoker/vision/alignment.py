"""Find the fields that are aligned with an image, such as masks, and would be left behind when it is moved."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from stoker.conventions import LABELS
from stoker.data.chunk import Chunk
from stoker.errors import UsageError
from stoker.vision.fields import Context

Size = tuple[int, ...]  # height and width
_TARGET_NAMES = frozenset(
    ["mask", "masks", "segmentation", "box", "boxes", "bbox", "bboxes", "bounding_boxes", "keypoints"]
)
_SHAPELESS = frozenset([int, float, bool, str, bytes, type(None)])


def refuse_targets(fields: Mapping[Any, Any], context: Context, action: str, can_move: bool = False) -> None:
    """Raise if a field is known by its name to describe places in the image. `action` begins the message.

    `can_move` says that the step would move it, if it were declared.
    """
    if name := _first_target(fields, context):
        raise UsageError(f"{action} {name!r}. {_remedy(name, can_move)}")


def _first_target(fields: Mapping[Any, Any], context: Context) -> str | None:
    """Return the name of a mask, boxes or keypoints among the fields, at any depth."""
    size = getattr(fields.get(context.image_field), "shape", ())[:2]
    for name, value in fields.items():
        if str(name) in context.fixed:
            continue
        is_map_of_labels = name == "label" and len(size) == 2 and tuple(getattr(value, "shape", ())[:2]) == size
        is_declared = context.targets.get(name, LABELS) != LABELS
        if str(name).lower() in _TARGET_NAMES or is_map_of_labels or is_declared:
            return str(name)
        inner = value[0] if isinstance(value, list) and value else value  # COCO lists its annotations
        if isinstance(inner, Mapping) and (found := _first_target(inner, context)):
            return found
    return None


def warn_of_same_size(
    fields: Mapping[Any, Any], size: Size, context: Context, action: str, is_batch: bool = False, can_move: bool = False
) -> None:
    """Warn once of each field that has the image's `size`. In a batch, first axes count the samples."""
    others = {name: value for name, value in fields.items() if name != context.image_field}
    for name, shape in _shapes(others, "", context.fixed, int(is_batch)):
        # H x W, with or without leading axes and a last one for channels.
        if size in (shape[-2:], shape[-3:-1]) and ("field", name) not in context.notices:
            context.notices.warn_once(
                ("field", name),
                f"{action} {name!r}, which has the image's size ({size[0]} x {size[1]}), so the two would no longer "
                f"match. {_remedy(name, can_move)}",
            )


def _shapes(value: Any, name: str, fixed: Collection[str], skipped: int) -> Iterator[tuple[str, Size]]:
    """Yield the innermost name and the shape, less its `skipped` first axes, of each array within a value."""
    if type(value) in _SHAPELESS:
        return
    if isinstance(value, Mapping):
        for key, item in value.items():
            if str(key) not in fixed:
                yield from _shapes(item, str(key), fixed, skipped)
    elif isinstance(value, Image.Image):
        yield name, (value.height, value.width)
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim):
        if len(shape := _shape_of_lists(value)) > 0:
            yield name, shape[skipped:]
        else:
            for item in value:
                yield from _shapes(item, name, fixed, skipped if isinstance(value, tuple) else 0)
    elif isinstance(shape := getattr(value, "shape", ()), tuple):
        yield name, tuple(shape[skipped:])


def _shape_of_lists(value: Any) -> Size:
    """Return the shape of nested lists of numbers, going by their first items. It is empty for anything else."""
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    return tuple(shape) if isinstance(value, Number) else ()


def other_fields(chunk: Chunk, context: Context, moved: Collection[str]) -> Sequence[Mapping[str, Any]]:
    """Return each sample's fields that stay behind and could have a size. It is empty if no sample has any."""
    moved = {context.image_field, *moved}
    found: dict[int, dict[str, Any]] = {}
    for i, sample in enumerate(chunk.samples or ()):
        for name, value in sample.items():
            if name not in moved and type(value) not in _SHAPELESS and name not in chunk.table:
                found.setdefault(i, {})[name] = value
    for name, (column, indices) in list(chunk.table.items()):
        is_numbers = isinstance(column, np.ndarray) and not column.dtype.hasobject
        if name in moved or name in context.fixed or (is_numbers and np.ndim(column) < 3):  # type: ignore[arg-type]
            continue
        if not isinstance(column, np.ndarray | list):
            chunk.set_field(name, _loaded(chunk, name))
            column, indices = chunk.table[name]
        for i, index in enumerate(indices.tolist()):
            if type(value := column[index]) not in _SHAPELESS:
                found.setdefault(i, {})[name] = value
    return [found.get(i, {}) for i in range(len(chunk))] if found else ()


def _loaded(chunk: Chunk, name: str) -> list[Any]:
    column, indices = chunk.table[name]
    values = chunk.each("reading", lambda i: column[int(indices[i])])
    chunk.clock.lap(f"read {name}", len(chunk))
    return values


def declaration(name: str, kind: str) -> str:
    """Return the source of the step that gives a field a kind."""
    return f'vision.Fields({name}="{kind}")' if name.isidentifier() else f'vision.Fields(**{{{name!r}: "{kind}"}})'


def _remedy(name: str, can_move: bool) -> str:
    moving = "Move both in a function of your own, or drop the field first."
    if can_move:
        moving = (
            f'To move it, say what it is, as with {declaration(name, "mask")}; other kinds are "image", "masks", '
            '"boxes" (x1, y1, x2, y2 in pixels) and "keypoints". It must be a field of the sample itself, not nested.'
        )
    return f"{moving} If it is meant to stay as it is, put {declaration(name, 'fixed')} before this step."
