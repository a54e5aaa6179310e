"""`RandAugment`, `TrivialAugmentWide` and `RandomErasing`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.data.spec.arguments import whole_number
from stoker.errors import UsageError
from stoker.kernels.array_types import Keys
from stoker.kernels.image import augment as a
from stoker.kernels.image.erase import erase
from stoker.kernels.image.pixels import CONSTANT, flat_input, layout_of
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.ops.color import require_bytes
from stoker.vision.passes import IDENTITY, ImageSpec, ImageStack, Move, Pass, Size
from stoker.vision.window import Chain

_MOST_BINS = 10_000


class _Limits(NamedTuple):
    """The strongest amount of each kind of change."""

    shear: float
    shift_pixels: float
    shift_share: float
    angle: float
    colour: float
    lost_bits: int


@dataclass(frozen=True, eq=False)
class _Augment(Pass):
    name: str
    count: int
    limits: _Limits
    bins: int
    chosen: tuple[int, int]  # the range of bins to draw from
    bilinear: bool
    fill: tuple[float, ...]
    salt: int = 0

    def result(self, spec: ImageSpec) -> ImageSpec:
        require_bytes(self.name, spec)
        arguments.fill_for(self.fill, spec.channels, planar=False)
        return spec

    def _draw(self, keys: Keys, size: Size) -> a.Draws:
        magnitudes = _magnitudes(self.limits, self.bins, *size)[:, slice(*self.chosen)]
        return a.draw_changes(keys, self.salt, self.count, np.ascontiguousarray(magnitudes))

    def moves(self, key: Keys, size: Size) -> list[Move]:
        [changes], [amounts] = self._draw(key, size)
        matrices = (a.matrix_of(*drawn, *size) for drawn in zip(changes.tolist(), amounts.tolist(), strict=True))
        return [Move(each, size, CONSTANT, self.fill, None, self.bilinear) for each in matrices if each != IDENTITY]

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        spec, source, layout = images.spec, flat_input(images.array), layout_of(images.array)
        draws, fill = self._draw(keys, spec[:2]), arguments.fill_for(self.fill, spec.channels, planar=False)
        a.augment(source, layout, images.rows, draws, self.bilinear, fill, out.array.reshape(-1), out.rows)


def _linspace(start: float, end: float, bins: int) -> NDArray[np.float64]:
    """Return evenly spaced values, rounded as by torch.linspace: in float32, and from the nearer end.

    The last bit decides some grey levels.
    """
    first, last, numbers = float(np.float32(start)), float(np.float32(end)), np.arange(bins)
    step = float(np.float32(last - first) / np.float32(bins - 1))
    values = np.where(numbers < bins // 2, first + step * numbers, last - step * numbers[::-1])
    return values.astype(np.float32).astype(np.float64)


@functools.lru_cache(maxsize=256)
def _magnitudes(limits: _Limits, bins: int, height: int, width: int) -> NDArray[np.float64]:
    """Return the amount of each change (rows) in each bin (columns)."""
    most = np.zeros(a.CHANGES)
    most[[a.SHEAR_X, a.SHEAR_Y]], most[a.ROTATE] = limits.shear, limits.angle
    most[a.SHIFT_X], most[a.SHIFT_Y] = (limits.shift_pixels + limits.shift_share * side for side in (width, height))
    most[a.BRIGHTNESS : a.SHARPNESS + 1] = limits.colour
    magnitudes = np.array([_linspace(0, each, bins) for each in most])
    magnitudes[a.POSTERIZE] = np.round(
        8 - np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / limits.lost_bits)
    )
    magnitudes[a.SOLARIZE] = 255 * _linspace(1, 0, bins)
    return magnitudes


class _Policy(ImageOperator):
    """An operator that makes random choices among the fourteen changes of `kernels.image.augment`."""

    _moves_pixels = _is_random = _keeps_shape = True

    def _choose(self, count: int, limits: _Limits, bins: int, only: int | None, interpolation: Any, fill: Any) -> None:
        if whole_number("num_magnitude_bins", bins, 2) > _MOST_BINS:
            raise UsageError(f"num_magnitude_bins is {bins:,}, and the limit is {_MOST_BINS:,}.")
        if only is not None and only >= bins:
            raise UsageError(f"magnitude must be below num_magnitude_bins, {bins}, not {only}.")
        name = type(self).__name__
        interpolation = self._arguments["interpolation"] = arguments.warp_interpolation(name, interpolation)
        bilinear, chosen = interpolation == "bilinear", (0, bins) if only is None else (only, only + 1)
        self._pass = _Augment(name, count, limits, bins, chosen, bilinear, arguments.fill_values(fill))

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(replace(self._pass, salt=salt))


class RandAugment(_Policy):
    """Make changes that are chosen at random from fourteen changes of shape and colour.

    Args:
        num_ops: How many changes each image gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins` - 1.
        num_magnitude_bins: How many strengths there are.
        interpolation: "nearest" or "bilinear".
        fill: The value outside a moved image: one number, or one for each channel.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: float | Sequence[float] | None = None,
    ) -> None:
        count, only = whole_number("num_ops", num_ops, 0), whole_number("magnitude", magnitude, 0)
        self._choose(count, _Limits(0.3, 0, 150 / 331, 30, 0.9, 4), num_magnitude_bins, only, interpolation, fill)


class TrivialAugmentWide(_Policy):
    """Make one of fourteen changes of shape and colour, of a random strength. Arguments are as for `RandAugment`."""

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: float | Sequence[float] | None = None
    ) -> None:
        self._choose(1, _Limits(0.99, 32, 0, 135, 0.99, 6), num_magnitude_bins, None, interpolation, fill)


@dataclass(frozen=True, eq=False)
class _Erase(Pass):
    probability: float
    ranges: NDArray[np.float64]
    values: tuple[float, ...]  # none for noise
    salt: int = 0
    works_in_place = True

    def result(self, spec: ImageSpec) -> ImageSpec:
        if not (self.values or spec.planar):
            raise UsageError('RandomErasing with value="random" draws normal noise. Put it after Normalize.')
        self._values_for(spec)
        return spec

    def _values_for(self, spec: ImageSpec) -> NDArray[Any]:
        if not self.values:
            return np.empty(0, np.float32)
        return arguments.fill_for(self.values, spec.channels, spec.planar, "value")

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        if images.array is not out.array:
            out.array[out.rows] = images.array[images.rows]
        how = self.salt, self.probability, self.ranges, self._values_for(images.spec)
        erase(out.array.reshape(-1), layout_of(out.array), out.rows, keys, *how)


class RandomErasing(ImageOperator):
    """Fill a random rectangle of the image.

    Args:
        p: The probability that an image gets one.
        scale: The range of its share of the area.
        ratio: The range of its height over its width.
        value: A number, one for each channel, or "random" for normal noise, which needs `Normalize` first.
        inplace: Accepted for torchvision's sake. It changes nothing.
    """

    _is_random = _keeps_shape = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        [probability] = arguments.numbers("p", p, (1,), 0, 1)
        ranges = np.array([*arguments.interval("scale", scale, 0, 1), *arguments.positive_interval("ratio", ratio)])
        is_noise = isinstance(value, str) and value == "random"
        counts = (max(1, len(arguments.listed(value))),)
        values = [] if is_noise else arguments.numbers('value, unless "random",', value, counts, -math.inf, math.inf)
        self._pass = _Erase(probability, ranges, tuple(values))

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(replace(self._pass, salt=salt))
