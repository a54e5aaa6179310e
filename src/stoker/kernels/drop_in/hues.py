"""Turn the hue of an image of bytes as torchvision's v2 does for a tensor: in float32, with each of its roundings."""

from typing import Any

import numpy as np

from stoker.kernels.array_types import Bytes
from stoker.kernels.jit import inline, kernel

_ZERO, _ONE, _SIX = np.float32(0), np.float32(1), np.float32(6)
_TO_UNIT, _TO_LEVELS = np.float32(1 / 255), np.float32(256 - 0.001)


@inline
def _hue(red: Any, green: Any, blue: Any, value: Any, chroma: Any) -> Any:
    ahead = blue if red == value else red if green == value else green
    behind = green if red == value else blue if green == value else red
    sixths = _ZERO if red == value else np.float32(2) if green == value else np.float32(4)
    divisor = chroma if chroma > 0 else _ONE
    turns = ((value - ahead) / divisor + sixths - (value - behind) / divisor) * np.float32(1 / 6) + _ONE
    return turns - np.floor(turns)


@inline
def _level(unit: Any) -> Any:
    return np.int32(min(max(unit, _ZERO), _ONE) * _TO_LEVELS)


@kernel
def turn_hue_as_torch(planes: Bytes, factor: float) -> Bytes:
    """Add `factor` turns to the hue of a contiguous 3 x H x W image."""
    out, turn = np.empty_like(planes), np.float32(factor)
    reds, greens, blues = planes[0].reshape(-1), planes[1].reshape(-1), planes[2].reshape(-1)
    to_red, to_green, to_blue = out[0].reshape(-1), out[1].reshape(-1), out[2].reshape(-1)
    for i in range(len(reds)):
        red, green = np.float32(reds[i]) * _TO_UNIT, np.float32(greens[i]) * _TO_UNIT
        blue = np.float32(blues[i]) * _TO_UNIT
        value = max(red, max(green, blue))
        chroma = value - min(red, min(green, blue))
        saturation = chroma / (value if chroma > 0 else _ONE)
        hue = _hue(red, green, blue, value, chroma) + turn
        angle = (hue - np.floor(hue)) * _SIX
        sector = np.floor(angle)
        lost, least = saturation * (angle - sector), _ONE - saturation
        middle = (_ONE - lost if np.int32(sector) & 1 else lost + least) * value
        least *= value
        to_red[i] = _level(value if (sector < 1) | (sector > 4) else least if (sector > 1) & (sector < 4) else middle)
        to_green[i] = _level(value if (sector > 0) & (sector < 3) else least if (sector > 3) & (sector < 6) else middle)
        to_blue[i] = _level(value if (sector > 2) & (sector < 5) else least if (sector < 2) | (sector > 5) else middle)
    return out
