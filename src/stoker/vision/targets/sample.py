"""The targets of one sample, as they follow its image from one operator to the next."""

from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import BOXES, FIXED, IMAGE, KEYPOINTS, LABELS, MASK, MASKS, OBJECT_KINDS
from stoker.errors import DataError, UsageError
from stoker.kernels.array_types import Floats
from stoker.kernels.targets.points import move_boxes, move_points
from stoker.vision.alignment import declaration
from stoker.vision.fields import Context
from stoker.vision.passes import Move, Size
from stoker.vision.targets.rasters import Masks
from stoker.vision.targets.values import as_target

_IGNORED = 255
_COCO_FLIP_ORDER = 0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15


def targets_among(names: Collection[str], context: Context) -> list[str]:
    """Return those of these fields that are targets. Without objects, "labels" may be tags or tokens, and are none."""
    found = [name for name in context.targets if name in names]
    has_objects = any(context.targets[name] in (BOXES, MASKS, KEYPOINTS) for name in found)
    return found if has_objects else [name for name in found if context.targets[name] != LABELS]


def row_count(value: Any) -> int | None:
    """Return the length of a list or an array, and None for anything else."""
    return len(value) if isinstance(value, list | Masks) or getattr(value, "ndim", 0) > 0 else None


class Targets:
    """The targets among a sample's `fields`, for an image of this size. Values that it changes are in `values`."""

    def __init__(self, fields: Mapping[str, Any], size: Size, context: Context) -> None:
        self.size, self._fields, self._context = size, fields, context
        self.kinds = {
            name: context.targets[name] for name in targets_among(fields, context) if fields[name] is not None
        }
        self.values = {name: as_target(name, kind, fields[name], size) for name, kind in self.kinds.items()}

    def first(self, kind: str) -> str | None:
        """Return the name of the first field of a kind."""
        return next((name for name, own in self.kinds.items() if own == kind), None)

    def move(self, move: Move, has_levels: bool = True) -> None:
        """Follow a move of the image. `has_levels` says that the image is still uint8."""
        self.size = move.size
        for name, kind in self.kinds.items():
            value = self.values[name]
            if kind == BOXES:
                move_boxes(value, move.matrix, *move.size)
            elif kind == KEYPOINTS:
                move_points(value.reshape(-1, value.shape[2]), move.matrix, *move.size)
                if move.matrix[0] * move.matrix[4] < move.matrix[1] * move.matrix[3] and value.size:
                    self.values[name] = value.take(self._flip_order(name, value.shape[1]), axis=1)
            elif kind == MASKS:
                value.move(move, 0)
            elif kind == MASK:
                fill = self._context.mask_fill if move.mask_fill is None else move.mask_fill
                if value.move(move, _IGNORED if fill is None else fill) and fill is None:
                    self._warn_if_black_and_white(name)
            elif kind == IMAGE:
                value.move(move, has_levels)

    def _flip_order(self, name: str, count: int) -> Any:
        """Return the keypoint that takes the place of each in a mirror image."""
        if (order := self._context.flip_order) is not None:
            if len(order) != count:
                raise UsageError(f"its {name!r} has {count} points for each object, but flip_order has {len(order)}.")
            return order
        is_coco = count == len(_COCO_FLIP_ORDER)
        if count > 1:
            guess = (
                "are taken for COCO's 17" if is_coco else "keep their places, so a left hand would become a right one"
            )
            self._context.notices.warn_once(
                ("flip", name),
                f"An image is mirrored, and nothing says which of its {name!r} are left and right. They {guess}. Put "
                "vision.Fields(flip_order=[...]) before the flip, with the point that takes the place of each; "
                f"if none swap, flip_order=range({count}).",
            )
        return _COCO_FLIP_ORDER if is_coco else range(count)

    def _warn_if_black_and_white(self, name: str) -> None:
        """Warn if the default padding is the very value that a two-valued mask has for its objects."""
        mask, notices = self._fields[name], self._context.notices
        if isinstance(mask, np.ndarray) and mask.ndim > 1 and ("fill", name) not in notices:
            coarse = mask[::8, ::8]  # most masks show a class here, at a small part of the cost
            if ((coarse == 0) | (coarse == _IGNORED)).all() and ((mask == 0) | (mask == _IGNORED)).all() and mask.any():
                notices.warn_once(
                    ("fill", name),
                    f"A {name!r} has only the values 0 and 255, and is padded with 255, so its padding looks like an "
                    "object. Put vision.Fields(mask_fill=0) before this step, or mask_fill=255 if 255 means 'ignore'.",
                )

    def boxes(self, operator: str) -> Floats:
        """Return the boxes as they now are."""
        if (name := self.first(BOXES)) is None:
            raise UsageError(
                f'{operator} needs "boxes", and the sample has none. If they have another name, put '
                f"{declaration('name', BOXES)} before it. For an image without objects, they are an array of 0 x 4."
            )
        boxes: Floats = self.values[name]
        return boxes

    def object_fields(self, operator: str) -> list[str]:
        """Return the fields that have a row for each object. Raises if they differ in their number of rows."""
        rows = {name: row_count(self.values[name]) for name, kind in self.kinds.items() if kind in OBJECT_KINDS}
        counts = {name: count for name, count in rows.items() if count is not None}
        for name in (name for name, count in counts.items() if count != counts[next(iter(counts))]):
            raise DataError(
                f"its fields differ in their number of objects ({counts}), so {operator} cannot keep them in step. "
                f"Give each a row for every object; if one is no such field, put {declaration(name, FIXED)} first."
            )
        return list(counts)

    def undeclared(self, count: int) -> list[str]:
        """Return the fields of no known kind that have so many rows."""
        known = {*self.kinds, *self._context.fixed}
        return [name for name, value in self._fields.items() if name not in known and row_count(value) == count]

    def adopt(self, name: str, operator: str) -> None:
        """Take a field for one with a row for each object, and say so."""
        self._context.notices.warn_once(
            ("objects", name),
            f"The field {name!r} has as many rows as the sample has objects, so {operator} takes it for theirs, and "
            f"drops its rows with them. Put {declaration(name, LABELS)} before this step if that is right, or else "
            f"{declaration(name, FIXED)}.",
        )
        self.kinds[name], self.values[name] = LABELS, self._fields[name]

    def keep(self, kept: NDArray[np.bool_], operator: str, may_guess: bool = True) -> None:
        """Drop the other objects, with all of their fields. With `may_guess`, those include any with a row for each."""
        names = self.object_fields(operator)
        if kept.all():
            return
        for name in self.undeclared(len(kept)) if may_guess else ():
            self.adopt(name, operator)
            names.append(name)
        for name in names:
            if isinstance(value := self.values[name], Masks):
                value.keep(kept)
            else:
                self.values[name] = list(compress(value, kept)) if isinstance(value, list) else value[kept]
