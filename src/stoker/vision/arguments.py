"""Reading operators' arguments in every form that torchvision takes."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.spec.arguments import whole_number
from stoker.errors import UsageError
from stoker.kernels.image import taps

Fill = float | Sequence[float] | Mapping[Any, Any]
_INTERPOLATIONS: dict[str | int, str] = {
    **{name: name for name in ("nearest", "bilinear", "bicubic")},
    "nearest-exact": "nearest",
    0: "nearest",
    2: "bilinear",
    3: "bicubic",  # Pillow's constants
}
METHODS = {"nearest": taps.NEAREST, "bilinear": taps.BILINEAR, "bicubic": taps.BICUBIC}
_LONGEST_SIDE = 1 << 16


def listed(value: Any) -> list[Any]:
    """Return the items of a sequence, or a single value in a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def side(name: str, value: Any, least: int = 1) -> int:
    """Check a length in pixels."""
    if (number := whole_number(name, value, least)) > _LONGEST_SIDE:
        raise UsageError(f"{name} is {number:,} pixels, and the limit is {_LONGEST_SIDE:,}.")
    return number


def size_pair(size: Any) -> tuple[int, int]:
    """Return the height and width that one number or two stand for."""
    sides = [side("size", each) for each in listed(size)]
    if len(sides) not in (1, 2):
        raise UsageError(f"size must be one number or (height, width), not {size!r}.")
    return sides[0], sides[-1]


def numbers(name: str, value: Any, counts: tuple[int, ...], low: float, high: float) -> list[float]:
    """Check that the value is as many finite numbers as one of `counts`, each from `low` to `high`, and return them."""
    values = listed(value)
    valid = all(isinstance(v, Real) and math.isfinite(v) and low <= float(v) <= high for v in values)
    if len(values) not in counts or not valid:
        amount = " or ".join(map(str, counts))
        raise UsageError(f"{name} must be {amount} number(s) from {low:g} to {high:g}, not {value!r}.")
    return [float(v) for v in values]


def interval(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    """Check a (least, most) pair."""
    first, last = numbers(name, value, (2,), low, high)
    if first > last:
        raise UsageError(f"{name} must be (least, most), not {value!r}.")
    return first, last


def positive_interval(name: str, value: Any) -> tuple[float, float]:
    """Check a (least, most) pair above 0."""
    bounds = interval(name, value, 0)
    if bounds[0] == 0:
        raise UsageError(f"{name} must be above 0, not {value!r}.")
    return bounds


def interpolation_named(value: Any) -> str:
    """Return the name of an interpolation given as a string, torchvision's InterpolationMode or a Pillow constant."""
    key = getattr(value, "value", value)
    name = _INTERPOLATIONS.get(key.lower() if isinstance(key, str) else key if isinstance(key, int) else "")
    if name is None:
        raise UsageError(f"interpolation must be 'nearest', 'bilinear' or 'bicubic', not {value!r}.")
    return name


def warp_interpolation(operator: str, value: Any) -> str:
    """Return the name of an interpolation that an affine warp can do."""
    if (name := interpolation_named(value)) == "bicubic":
        raise UsageError(f"{operator} interpolates by 'nearest' or 'bilinear', not 'bicubic'.")
    return name


def fill_values(fill: Any) -> tuple[float, ...]:
    """Check a `fill` argument: None, a number, or one for each channel."""
    values = listed(0 if fill is None else fill)
    return tuple(numbers("fill", values, (max(1, len(values)),), -math.inf, math.inf))


def mask_fill_value(value: Any) -> float | None:
    """Check a `mask_fill` argument."""
    return None if value is None else numbers("mask_fill", value, (1,), -math.inf, math.inf)[0]


def fills(fill: Any, mask_fill: Any) -> tuple[tuple[float, ...], float | None]:
    """Check `fill` and `mask_fill`. As in torchvision, `fill` may be a dict with the value for each type of input."""
    if isinstance(fill, Mapping):
        by_name = {getattr(kind, "__name__", kind): value for kind, value in fill.items()}
        if odd := by_name.keys() - {"Image", "Tensor", "Video", "Mask", "BoundingBoxes", "KeyPoints", "others"}:
            raise UsageError(f'The keys of fill are types such as tv_tensors.Mask, or "others", not {odd.pop()!r}.')
        fill = next((by_name[name] for name in ("Image", "Tensor", "Video", "others") if name in by_name), 0)
        mask_fill = by_name.get("Mask", by_name.get("others")) if mask_fill is None else mask_fill
    return fill_values(fill), mask_fill_value(mask_fill)


def per_channel(name: str, values: Any, channels: int) -> NDArray[np.float64]:
    """Return one value for each channel, from as many or from a single one."""
    if len(values) not in (1, channels):
        raise UsageError(
            f"{name} has {len(values)} values, but the image has {channels} channel(s). "
            "Give one value for each; vision.RGB() turns one channel into three."
        )
    return np.resize(np.asarray(values, np.float64), channels)


def fill_for(fill: tuple[float, ...], channels: int, planar: bool, name: str = "fill") -> NDArray[Any]:
    """Return a fill as one pixel of the image's type, or raise if it does not suit the image."""
    values = per_channel(name, fill, channels)
    if planar:
        return values.astype(np.float32)
    if values.min() < 0 or values.max() > 255:
        raise UsageError(f"{name} is {fill}, but before Normalize it must be a grey level from 0 to 255.")
    return values.astype(np.uint8)
