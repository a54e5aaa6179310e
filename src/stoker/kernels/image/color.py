"""Colour jitter on uint8 images, rounding where Pillow does so that the bytes agree with it.

Channels are separated first: loops over one plane at a time are the ones that LLVM vectorises.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Bytes, Indices, Keys
from stoker.kernels.jit import helper, inline, kernel
from stoker.kernels.randomness import below, derive, uniform

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # rows of `ranges`; NaN turns one off
ALWAYS = -1.0
Factors = NDArray[np.float64]  # one for each change


@helper
def blend(base: Any, value: Any, factor: Any) -> Any:
    """Return base + factor * (value - base) as a grey level, rounded as by Pillow's `Image.blend`."""
    mixed = np.float32(base) + factor * (np.float32(value) - np.float32(base))
    return np.int32(min(max(mixed, np.float32(0)), np.float32(255)))


@helper
def luma(red: Any, green: Any, blue: Any) -> Any:
    """Return a colour's grey level, by Pillow's weights."""
    return np.int32((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@helper
def _saturate(red: Bytes, green: Bytes, blue: Bytes, factor: Any) -> None:
    for p in range(len(red)):
        r, g, b = red[p], green[p], blue[p]
        grey = luma(r, g, b)
        red[p], green[p], blue[p] = blend(grey, r, factor), blend(grey, g, factor), blend(grey, b, factor)


@helper
def _turn_hue(red: Bytes, green: Bytes, blue: Bytes, turn: int) -> None:
    """Add `turn` to the hue in place, by way of 8-bit HSV."""
    one = np.float32(1)
    for p in range(len(red)):
        r, g, b = np.float32(red[p]), np.float32(green[p]), np.float32(blue[p])
        value = max(r, max(g, b))
        chroma = value - min(r, min(g, b))
        ahead = b if r == value else r if g == value else g
        behind = g if r == value else b if g == value else r
        sixths = 0.0 if r == value else 2.0 if g == value else 4.0
        divisor = max(chroma, one)
        turns = np.float32(sixths + (value - ahead) / divisor - (value - behind) / divisor) / 6.0 + 1.0
        hue = np.int32((np.int32(np.float32(turns - np.floor(turns)) * 255.0) + turn) & 255)
        saturation = np.float32(np.int32(chroma / max(value, one) * 255.0) / 255.0)

        angle = hue * 6.0 / 255.0
        sector = np.floor(angle)
        part = np.float32(angle - sector)
        least = np.floor(value * (1.0 - saturation) + 0.5)
        falling = np.floor(value * (1.0 - saturation * part) + 0.5)
        rising = np.floor(value * (1.0 - saturation * (1.0 - part)) + 0.5)
        sector = 0.0 if sector == 6 else sector
        r = value if sector < 1 else falling if sector < 2 else least if sector < 4 else rising
        g = rising if sector < 1 else value if sector < 3 else falling if sector < 4 else least
        b = least if sector < 2 else rising if sector < 3 else value if sector < 5 else falling
        red[p], green[p], blue[p] = np.int32(value if sector == 5 else r), np.int32(g), np.int32(b)


@helper
def _recolour(image: Bytes, channels: int, changes: Indices, factors: Factors, order: Indices, out: Bytes) -> None:
    """Make these changes to an image of 1 or 3 channels, and write its channels to `out` in this order."""
    size, pixels = len(image), len(image) // channels
    planes = np.empty(size, np.uint8)
    step = pixels if channels == 3 else 0  # a grey image is its own three planes
    red, green, blue = planes[:pixels], planes[step : step + pixels], planes[2 * step :]
    if channels == 3:
        for p in range(pixels):
            red[p], green[p], blue[p] = image[3 * p], image[3 * p + 1], image[3 * p + 2]
    else:
        for p in range(pixels):
            red[p] = image[p]
    for change in changes:
        factor = factors[change]
        if factor != factor or (change >= SATURATION and channels == 1):
            continue
        if change == HUE:
            _turn_hue(red, green, blue, int(factor * 255))
        elif change == SATURATION:
            _saturate(red, green, blue, np.float32(factor))
        else:
            total = 0
            for p in range(pixels if change == CONTRAST else 0):
                total += luma(red[p], green[p], blue[p])
            base = int(total / pixels + 0.5)
            for p in range(size):
                planes[p] = blend(base, planes[p], np.float32(factor))
    first, second, third = planes[order[0] * step :], planes[order[1] * step :], planes[order[2] * step :]
    if channels == 3:
        for p in range(pixels):
            out[3 * p], out[3 * p + 1], out[3 * p + 2] = first[p], second[p], third[p]
    else:
        for p in range(pixels):
            out[p] = red[p]


@inline
def _shuffle(key: Any, items: Indices) -> None:
    """Fill `items` with their own indices in a random order."""
    for n in range(len(items)):
        other = below(key, n, n + 1)
        items[n] = items[other]
        items[other] = n


@kernel
def jitter(
    source: Bytes,
    pixels: int,
    channels: int,
    rows: Indices,
    keys: Keys,
    salt: int,
    ranges: NDArray[np.float64],
    chance: float,
    out: Bytes,
    slots: Indices,
) -> None:
    """Write image `rows[i]`, of 1 or 3 channels, to image `slots[i]` with changes by random amounts.

    If `chance` is `ALWAYS`, all are made, in a random order. Otherwise each is made with that probability, with the
    contrast second or last, and so is a shuffle of the channels.
    """
    size = pixels * channels
    changes, factors, order = np.empty(4, np.int64), np.empty(4), np.empty(3, np.int64)
    for i in range(len(rows)):
        key = derive(keys[i], salt)
        _shuffle(key, changes)
        order[0], order[1], order[2] = 0, 1, 2
        for change in range(4):
            factors[change] = uniform(key, 4 + change, ranges[change, 0], ranges[change, 1])
        if chance != ALWAYS:
            for change in range(4):
                changes[change] = change
                factors[change] = factors[change] if uniform(key, 8 + change, 0.0, 1.0) < chance else np.nan
            if below(key, 12, 2):
                changes[1], changes[2], changes[3] = SATURATION, HUE, CONTRAST
            if uniform(key, 13, 0.0, 1.0) < chance:
                _shuffle(derive(key, 14), order)
        _recolour(
            source[rows[i] * size : (rows[i] + 1) * size], channels, changes, factors, order, out[slots[i] * size :]
        )
