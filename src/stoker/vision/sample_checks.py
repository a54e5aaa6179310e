"""What a chain of operators checks of its samples: that each has an image, and nothing that it would leave behind."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.data.chunk import Chunk
from stoker.errors import UsageError
from stoker.vision import alignment
from stoker.vision.fields import Context
from stoker.vision.inputs import MOST_CHANNELS, as_image, no_image_error, refuse_encoded
from stoker.vision.passes import Pass

_MOST_BANDS = 16


class GeometricStep(NamedTuple):
    """The name, context and least input size of an operator that moves pixels, for the checks on masks and boxes."""

    name: str
    context: Context
    size: alignment.Size | None  # that earlier operators of its chain have given the image, if any have


class SampleChecks:
    """The errors and warnings of the chain with this name and these passes."""

    def __init__(self, passes: list[Pass], name: str, context: Context, geometric: list[GeometricStep]) -> None:
        self._passes, self._name, self._context, self._geometric = passes, name, context, geometric
        self._field = context.image_field
        self._plain_fields: tuple[str, ...] | None = None  # the last that were checked and held only numbers or vectors

    def other_fields(self, chunk: Chunk, moved: Collection[str] = ()) -> Sequence[Mapping[str, Any]]:
        """Check the fields that are not `moved`, and return those that can be judged only by their image's size."""
        if (plain := _plain_fields(chunk, self._field)) is not None and plain == self._plain_fields:
            return ()
        self._check_fields(chunk, moved)
        others = alignment.other_fields(chunk, self._geometric[0].context, moved) if self._geometric else ()
        self._plain_fields = plain
        return others

    def as_image(self, value: Any) -> Any:
        """Return a sample's image as an array that the kernels take, or raise."""
        if getattr(value, "dtype", None) == np.uint16:
            for scaling in (getattr(step, "scaling", None) for step in self._passes):
                if scaling and scaling.largest_mean > 2:
                    raise UsageError(
                        f"Normalize's mean reaches {scaling.largest_mean:g}, but its scale is 0 to 1. For a 16-bit "
                        "image, divide it, and std, by 65,535."
                    )
        image = as_image(value, self._context)
        if self._geometric and self._context.sample_kind is None and getattr(value, "ndim", 0) == image.ndim:
            self._warn_of_many_channels(np.asarray(value))
        return image

    def _warn_of_many_channels(self, array: Any) -> None:
        """Warn if the image may be grey frames, T x H x W, which would be cropped and flipped along time."""
        if array.dtype.kind == "u" and array.ndim == 3 + (self._context.stack_kind == "batch"):
            *sides, channels = array.shape[-3:]
            if channels > _MOST_BANDS or channels >= max(min(sides), MOST_CHANNELS + 1):
                self._context.notices.warn_once(
                    "channels",
                    f'The "image" has the shape {array.shape[-3:]}, so {self._geometric[0].name} takes it for one '
                    f'image with {channels} channels. If it is one, put vision.Fields(image="image") before this step. '
                    'If it is a clip of grey frames, or a volume of slices, put vision.Fields(image="clip") there.',
                )

    def warn_of_misaligned(
        self, chunk: Chunk, others: Sequence[Mapping[str, Any]], sizes: Any, is_batch: bool = False
    ) -> None:
        """Warn of each field among `others` that has its image's size, and would not move with it."""
        for i, fields in enumerate(others):
            for name, context, size in self._geometric if fields and i not in chunk.leaving else ():
                met = size or tuple(map(int, sizes[i]))
                action = f"{name} moves the image but not its"
                alignment.warn_of_same_size(fields, met, context, action, is_batch, can_move=True)

    def _check_fields(self, chunk: Chunk, moved: Collection[str]) -> None:
        """Raise if a sample has no image, or has a mask, boxes or keypoints that would be left behind."""
        for i, sample in enumerate(chunk.samples or [{}]):
            if not isinstance(sample, Mapping) or not (self._field in sample or self._field in chunk.table):
                names = [*sample, *chunk.table] if isinstance(sample, Mapping) else None
                refuse_encoded(sample)
                held = f"has the fields {names}" if names else f"is a {type(sample).__name__}"
                raise no_image_error(self._name, self._field, f"{chunk.name(i)} {held}")
            for step in self._geometric[:1]:
                arrays = {name: c[0] if isinstance(c, np.ndarray) else None for name, (c, _) in chunk.table.items()}
                action = f"{step.name} would move the image of {chunk.name(i)} but not its"
                left = {name: value for name, value in {**sample, **arrays}.items() if name not in moved}
                alignment.refuse_targets(left, step.context, action, can_move=True)


def _plain_fields(chunk: Chunk, image_field: str) -> tuple[str, ...] | None:
    """Return the names of the chunk's fields if all but the image are numbers or vectors, so only names can matter."""
    if chunk.samples is not None:
        return None
    for name, (column, _) in chunk.table.items():
        if name != image_field and (type(column) is not np.ndarray or column.ndim > 2 or column.dtype.hasobject):
            return None
    return tuple(chunk.table)
