"""Operators that resize, pad, crop and flip."""

from collections.abc import Sequence
from typing import Any

from stoker.data.spec.arguments import one_of
from stoker.errors import UsageError
from stoker.kernels.image import pixels
from stoker.kernels.image import window as w
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.render import Padding, Resizing
from stoker.vision.window import Chain

Size = int | Sequence[int]
_PADDING_MODES = {
    "constant": pixels.CONSTANT,
    "edge": pixels.EDGE,
    "reflect": pixels.REFLECT,
    "symmetric": pixels.SYMMETRIC,
}


class Resizer(ImageOperator):
    """An operator that resizes."""

    _moves_pixels = True

    def _interpolate_by(self, interpolation: Any, antialias: bool | None) -> None:
        name = self._arguments["interpolation"] = arguments.interpolation_named(interpolation)
        self._resizing = Resizing(arguments.METHODS[name], bool(antialias))


def _margins(padding: Size) -> tuple[int, int, int, int]:
    """Return the top, left, bottom and right margins that a `padding` argument stands for."""
    sides = [arguments.side("padding", each, 0) for each in arguments.listed(padding)]
    if len(sides) not in (1, 2, 4):
        raise UsageError(f"padding must be 1, 2 or 4 numbers, not {padding!r}.")
    left, top, right, bottom = sides * (4 // len(sides))
    return top, left, bottom, right


def _padding(mode: str, fill: tuple[float, ...]) -> Padding:
    return Padding(_PADDING_MODES[one_of("padding_mode", mode, list(_PADDING_MODES))], fill)


class Resize(Resizer):
    """Resize the image.

    Args:
        size: `(height, width)`, or one number for the shorter side, which keeps the aspect ratio.
        interpolation: "bilinear", "bicubic" or "nearest", as a string or as torchvision's or Pillow's constant.
        max_size: The limit of the longer side, if `size` is one number or None.
        antialias: Whether to widen the filter when shrinking, as Pillow does.
    """

    def __init__(
        self,
        size: Size | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self._limit = 0 if max_size is None else arguments.side("max_size", max_size)
        self._size = (0, 0) if size is None and self._limit else arguments.size_pair(size)
        self._exact = len(arguments.listed(size)) == 2
        if self._limit and (self._exact or self._limit <= self._size[0]):
            raise UsageError(f"max_size needs size to be one number below it, but they are {max_size} and {size}.")
        self._interpolate_by(interpolation, antialias)

    def _add_to(self, chain: Chain, salt: int) -> None:
        if self._exact:
            chain.resize(self._resizing, w.RESIZE, *self._size)
        else:
            chain.resize(self._resizing, w.RESIZE_SHORT, self._size[0], self._limit)
        chain.least_size = (0, 0) if self._limit else self._size


class CenterCrop(ImageOperator):
    """Crop the middle of the image to `size`, one number or `(height, width)`. A smaller image is padded with zeros.

    `mask_fill` is as for `RandomCrop`.
    """

    _moves_pixels = True

    def __init__(self, size: Size, *, mask_fill: float | None = None) -> None:
        self._size, self._mask_fill = arguments.size_pair(size), arguments.mask_fill_value(mask_fill)

    def _add_to(self, chain: Chain, salt: int) -> None:
        if any(wanted > sure for wanted, sure in zip(self._size, chain.least_size, strict=True)):
            chain.pad(Padding(), self._mask_fill, w.PAD_CENTER, *self._size)
        chain.select(w.CROP_CENTER, salt, *self._size)
        chain.least_size = self._size


class Pad(ImageOperator):
    """Pad the image. The arguments are as for `RandomCrop`."""

    _moves_pixels = True

    def __init__(
        self,
        padding: Size,
        fill: arguments.Fill = 0,
        padding_mode: str = "constant",
        *,
        mask_fill: float | None = None,
    ) -> None:
        fill, self._mask_fill = arguments.fills(fill, mask_fill)
        self._margins, self._padding = _margins(padding), _padding(padding_mode, fill)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.pad(self._padding, self._mask_fill, w.PAD, *self._margins)
        if all(chain.least_size):
            (height, width), (top, left, bottom, right) = chain.least_size, self._margins
            chain.least_size = top + height + bottom, left + width + right


class RandomCrop(ImageOperator):
    """Pad the image, and then crop it at a uniformly random place.

    Args:
        size: `(height, width)` of the crop, or one number for both.
        padding: One number, (left and right, top and bottom), or (left, top, right, bottom).
        pad_if_needed: Whether to pad an image that is smaller than `size`, which is otherwise an error.
        fill: The value of constant padding: one number, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
        mask_fill: The value of constant padding in a "mask". By default 255, or what `Fields` has said.
    """

    _moves_pixels = _is_random = True

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: arguments.Fill = 0,
        padding_mode: str = "constant",
        *,
        mask_fill: float | None = None,
    ) -> None:
        fill, self._mask_fill = arguments.fills(fill, mask_fill)
        self._size = arguments.size_pair(size)
        self._margins = *_margins(0 if padding is None else padding), *(self._size if pad_if_needed else (0, 0))
        self._padding = _padding(padding_mode, fill)

    def _add_to(self, chain: Chain, salt: int) -> None:
        if any(self._margins):
            chain.pad(self._padding, self._mask_fill, w.PAD, *self._margins)
        chain.select(w.CROP_RANDOM, salt, *self._size)
        chain.least_size = self._size


class RandomResizedCrop(Resizer):
    """Crop a random part of the image, and resize it.

    Args:
        size: `(height, width)` of the result, or one number for both.
        scale: The range of the crop's share of the area.
        ratio: The range of the crop's width over its height.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
    """

    _is_random = True

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._size = arguments.size_pair(size)
        self._ranges = *arguments.interval("scale", scale, 0), *arguments.positive_interval("ratio", ratio)
        self._interpolate_by(interpolation, antialias)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.resize(self._resizing, w.RESIZE, *self._size, crop=(w.CROP_AREA, salt, *self._ranges))
        chain.least_size = self._size


class _RandomFlip(ImageOperator):
    _moves_pixels = _is_random = _keeps_shape = True
    _axis: int

    def __init__(self, p: float = 0.5) -> None:
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.select(w.FLIP, salt, self._axis, self._probability)


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right with probability `p`."""

    _axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom with probability `p`."""

    _axis = 0
