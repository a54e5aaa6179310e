"""Operators that work out a size for each image: `ScaleJitter`, `RandomShortestSize`, `RandomZoomOut`, `LetterBox`."""

from collections.abc import Sequence
from typing import Any

from stoker.errors import UsageError
from stoker.kernels.image import window as w
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.ops.detection.draws import uniforms
from stoker.vision.ops.geometry import Resizer
from stoker.vision.passes import Objects, Size
from stoker.vision.render import Padding
from stoker.vision.window import Chain

_MOST_ZOOM = 64


def _scaled(size: Size, factor: float) -> Size:
    return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


class ScaleJitter(Resizer):
    """Resize the image to fit a size, and then by a random factor. It keeps its aspect ratio.

    Args:
        target_size: The `(width, height)` to fit, in the order in which torchvision uses them, or one number for both.
        scale_range: The range of the factor.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
    """

    _is_random = True

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._width, self._height = arguments.size_pair(target_size)
        self._range = arguments.positive_interval("scale_range", scale_range)
        arguments.side("target_size times scale_range", int(max(self._width, self._height) * self._range[1]), 0)
        self._interpolate_by(interpolation, antialias)

    def _size_for(self, key: int, size: Size, objects: Objects) -> Size:
        (low, high), [draw] = self._range, uniforms(key, 1)
        return _scaled(size, min(self._height / size[0], self._width / size[1]) * (low + draw * (high - low)))

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.resize_by(self._size_for, salt, self._resizing)


class RandomShortestSize(Resizer):
    """Resize the image so that its shorter side has one of several lengths. It keeps its aspect ratio.

    Args:
        min_size: The lengths to choose from, or one.
        max_size: The limit of the longer side.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
    """

    _is_random = True

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._lengths = [arguments.side("min_size", each) for each in arguments.listed(min_size)]
        if not self._lengths:
            raise UsageError("min_size must be one length or a list of them, but it is empty.")
        self._limit = None if max_size is None else arguments.side("max_size", max_size)
        self._interpolate_by(interpolation, antialias)

    def _size_for(self, key: int, size: Size, objects: Objects) -> Size:
        factor = self._lengths[int(uniforms(key, 1)[0] * len(self._lengths))] / min(size)
        return _scaled(size, factor if self._limit is None else min(factor, self._limit / max(size)))

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.resize_by(self._size_for, salt, self._resizing)


class RandomZoomOut(ImageOperator):
    """With probability `p`, put the image at a random place on a larger canvas.

    Args:
        fill: The canvas's value: one number, or one for each channel.
        side_range: The range of the canvas's sides over the image's.
        p: The probability that an image gets one.
        mask_fill: As for `RandomCrop`.
    """

    _moves_pixels = _is_random = True

    def __init__(
        self,
        fill: arguments.Fill = 0,
        side_range: Sequence[float] = (1.0, 4.0),
        p: float = 0.5,
        *,
        mask_fill: float | None = None,
    ) -> None:
        fill, self._mask_fill = arguments.fills(fill, mask_fill)
        self._padding = Padding(fill=fill)
        self._range = arguments.interval("side_range", side_range, 1, _MOST_ZOOM)
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)

    def _margins_for(self, key: int, size: Size, objects: Objects) -> list[int]:
        (low, high), (chance, zoom, down, across) = self._range, uniforms(key, 4)
        height, width = _scaled(size, low + zoom * (high - low)) if chance < self._probability else size
        top, left = int((height - size[0]) * down), int((width - size[1]) * across)
        return [top, left, height - size[0] - top, width - size[1] - left]

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.pad(self._padding, self._mask_fill, w.PAD, rule=self._margins_for, salt=salt)


class LetterBox(Resizer):
    """Resize the image to fit `size`, keeping its aspect ratio, and pad it to that size.

    Args:
        size: `(height, width)` of the result, or one number for both.
        fill: The value of the padding: one number, or one for each channel.
        center: Whether the image lies in the middle, or else at the top left.
        scaleup: Whether a smaller image is enlarged.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
        mask_fill: As for `RandomCrop`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        fill: float | Sequence[float] = 114,
        *,
        center: bool = True,
        scaleup: bool = True,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
        mask_fill: float | None = None,
    ) -> None:
        self._size, self._is_centred, self._enlarges = arguments.size_pair(size), bool(center), bool(scaleup)
        self._padding, self._mask_fill = Padding(fill=arguments.fill_values(fill)), arguments.mask_fill_value(mask_fill)
        self._interpolate_by(interpolation, antialias)

    def _size_for(self, key: int, size: Size, objects: Objects) -> list[int]:
        factor = min(self._size[0] / size[0], self._size[1] / size[1])
        return [max(1, round(side * (factor if self._enlarges else min(factor, 1)))) for side in size]

    def _margins_for(self, key: int, size: Size, objects: Objects) -> list[int]:
        down, across = self._size[0] - size[0], self._size[1] - size[1]
        top, left = (down // 2, across // 2) if self._is_centred else (0, 0)
        return [top, left, down - top, across - left]

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.resize_by(self._size_for, salt, self._resizing)
        chain.pad(self._padding, self._mask_fill, w.PAD, rule=self._margins_for)
        chain.least_size = self._size
