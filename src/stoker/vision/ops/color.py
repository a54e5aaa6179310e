"""Operators on colour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.spec.arguments import whole_number
from stoker.errors import UsageError
from stoker.kernels.array_types import Keys
from stoker.kernels.effects.tones import solarize, to_grey
from stoker.kernels.image.color import ALWAYS, jitter
from stoker.kernels.image.pixels import flat_input
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.ops.random_apply import Conditional
from stoker.vision.passes import ImageSpec, ImageStack, Pass
from stoker.vision.window import Chain

Amount = float | Sequence[float] | None


def _require_grey_or_rgb(operator: str, spec: ImageSpec) -> None:
    if spec.channels not in (1, 3):
        raise UsageError(f"{operator} takes images of 1 or 3 channels, not {spec.channels}. Select them first.")


def require_uint8(operator: str, spec: ImageSpec) -> None:
    """Raise unless the image is uint8."""
    if spec.planar:
        raise UsageError(
            f"{operator} takes uint8 images, and this one is float or 16-bit. Put it before Normalize, "
            "and decode to an 8-bit mode."
        )


def require_bytes(operator: str, spec: ImageSpec) -> None:
    """Raise unless the image is uint8, and grey or RGB."""
    require_uint8(operator, spec)
    _require_grey_or_rgb(operator, spec)


@dataclass(frozen=True, eq=False)
class _Jitter(Pass):
    ranges: NDArray[np.float64]
    salt: int
    chance: float = ALWAYS

    def result(self, spec: ImageSpec) -> ImageSpec:
        require_bytes("ColorJitter" if self.chance == ALWAYS else "RandomPhotometricDistort", spec)
        return spec

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        height, width, channels = images.spec[:3]
        source, target = flat_input(images.array), out.array.reshape(-1)
        draws = keys, self.salt, self.ranges, self.chance
        jitter(source, height * width, channels, images.rows, *draws, target, out.rows)


def _range(name: str, amount: Any, neutral: float, low: float, high: float) -> tuple[float, float]:
    """Return the range of one of ColorJitter's amounts, or NaNs if it changes nothing."""
    if amount is not None and len(arguments.listed(amount)) == 1:
        [spread] = arguments.numbers(name, amount, (1,), 0, high)
        amount = max(low, neutral - spread), neutral + spread
    bounds = (neutral, neutral) if amount is None else arguments.interval(name, amount, low, high)
    return (math.nan, math.nan) if bounds == (neutral, neutral) else bounds


class ColorJitter(ImageOperator):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is a (least, most) pair, or a spread around no change: 1 for the factors, 0 for the hue.
    """

    _is_random = _keeps_shape = True

    def __init__(self, brightness: Amount = 0, contrast: Amount = 0, saturation: Amount = 0, hue: Amount = 0) -> None:
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        ranges = [_range(name, amount, 1, 0, math.inf) for name, amount in factors.items()]
        self._ranges = np.array([*ranges, _range("hue", hue, 0, -0.5, 0.5)])

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(_Jitter(self._ranges, salt))


class RandomPhotometricDistort(ColorJitter):
    """Change colours as SSD does: brightness, contrast, saturation, hue and the order of the channels.

    Each change is made with probability `p`. The other arguments are as for `ColorJitter`.
    """

    def __init__(
        self,
        brightness: Amount = (0.875, 1.125),
        contrast: Amount = (0.5, 1.5),
        saturation: Amount = (0.5, 1.5),
        hue: Amount = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        super().__init__(brightness, contrast, saturation, hue)
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(_Jitter(self._ranges, salt, self._probability))


class _Triple(Pass):
    def result(self, spec: ImageSpec) -> ImageSpec:
        _require_grey_or_rgb("RGB", spec)
        return spec._replace(channels=3)

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        out.array[out.rows] = images.array[images.rows]


class RGB(ImageOperator):
    """Repeat a grey image's channel three times. A colour image stays as it is."""

    def __init__(self) -> None:
        """It takes no arguments."""

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(_Triple())


@dataclass(frozen=True, eq=False)
class _Grey(Pass):
    name: str
    channels: int | None  # of the result, or None for as many as the image has

    def result(self, spec: ImageSpec) -> ImageSpec:
        require_bytes(self.name, spec)
        return spec._replace(channels=self.channels or spec.channels)

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        height, width, channels = images.spec[:3]
        if channels == 1:
            out.array[out.rows] = images.array[images.rows]
        else:
            source, target = flat_input(images.array), out.array.reshape(-1)
            to_grey(source, height * width, images.rows, out.spec.channels, target, out.rows)


class Grayscale(ImageOperator):
    """Turn the image grey, in one channel or in three equal ones."""

    _keeps_shape = True  # if the image has that many channels, which is checked when it arrives

    def __init__(self, num_output_channels: int = 1) -> None:
        self._channels = whole_number("num_output_channels", num_output_channels, 1)
        if self._channels not in (1, 3):
            raise UsageError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}.")

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(_Grey("Grayscale", self._channels))


class RandomGrayscale(ImageOperator):
    """Turn the image grey with probability `p`. It keeps its number of channels."""

    _is_random = _keeps_shape = True

    def __init__(self, p: float = 0.1) -> None:
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(Conditional([_Grey("RandomGrayscale", None)], self._probability, salt))


@dataclass(frozen=True, eq=False)
class _Solarize(Pass):
    threshold: int

    def result(self, spec: ImageSpec) -> ImageSpec:
        require_bytes("RandomSolarize", spec)
        return spec

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        source, target = flat_input(images.array), out.array.reshape(-1)
        solarize(source, images.array[0].size, images.rows, self.threshold, target, out.rows)


class RandomSolarize(ImageOperator):
    """With probability `p`, invert the values that reach `threshold`, which is a grey level such as 128."""

    _is_random = _keeps_shape = True

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        [level] = arguments.numbers("threshold", threshold, (1,), 0, 256)
        if 0 < level < 1:
            raise UsageError(
                f"threshold is {level:g}, but RandomSolarize works on grey levels from 0 to 255. Multiply it by 255."
            )
        self._threshold = math.ceil(level)
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(Conditional([_Solarize(self._threshold)], self._probability, salt))
