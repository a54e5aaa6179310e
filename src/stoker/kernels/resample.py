"""Render windows that involve a resize: crop, resize, flip and normalise in one pass.

The arithmetic is Pillow's: across, round to 8 bits, then down, in fixed point. (Pillow 13 goes down first
for some shapes, and then rounds differently.)

Mixing whole rows vectorises by itself; mixing neighbours within a row does not. So 16 rows at a time are
transposed, which makes each column a vector, and transposed back once they are resized. The way back also
separates the channels at no cost.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from stoker.kernels.jit import helper, kernel
from stoker.kernels.pixels import Layout
from stoker.kernels.randomness import Indices
from stoker.kernels.simd import LANES, load, narrow, splat, store, to_float, to_grey_levels, transpose, widen
from stoker.kernels.taps import FRACTION_BITS, taps

Bytes = NDArray[np.uint8]
Taps = tuple[Indices, Indices, NDArray[np.int32]]
_HALF = 1 << FRACTION_BITS - 1


@helper
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@helper
def _reach(axis: Taps, limit: int) -> tuple[int, int]:
    """The first source index that the taps read, and how many."""
    firsts, counts, _ = axis
    first = min(firsts[0], firsts[-1])
    end = max(firsts[0] + counts[0], firsts[-1] + counts[-1])
    if first < 0 or end > limit:
        raise IndexError("the window lies outside the image")
    return first, end - first


@helper
def _mix_columns(columns: Bytes, left: int, channels: int, axis: Taps, out: Bytes, planar: bool) -> None:
    firsts, counts, weights = axis
    pixel, plane = (LANES, len(firsts) * LANES) if planar else (channels * LANES, LANES)
    for x in range(len(firsts)):
        at, to = (firsts[x] - left) * channels * LANES, x * pixel
        if channels == 3:
            red = green = blue = splat(np.int32(_HALF))
            for k in range(counts[x]):
                weight = splat(weights[x, k])
                red = red + widen(load(columns, at)) * weight
                green = green + widen(load(columns, at + LANES)) * weight
                blue = blue + widen(load(columns, at + 2 * LANES)) * weight
                at += 3 * LANES
            store(out, to, narrow(to_grey_levels(red, FRACTION_BITS)))
            store(out, to + plane, narrow(to_grey_levels(green, FRACTION_BITS)))
            store(out, to + 2 * plane, narrow(to_grey_levels(blue, FRACTION_BITS)))
            continue
        for c in range(channels):
            total = splat(np.int32(_HALF))
            for k in range(counts[x]):
                total = total + widen(load(columns, at + (k * channels + c) * LANES)) * splat(weights[x, k])
            store(out, to + c * plane, narrow(to_grey_levels(total, FRACTION_BITS)))


@helper
def _resize_across(source: Bytes, start: int, height: int, layout: Layout, axis: Taps, planar: bool) -> Bytes:
    """`height` rows, from offset `start`, at their new width. Each is padded to whole vectors."""
    channels, stride = layout[2], layout[3]
    left, width = _reach(axis, layout[1])
    span, line = _whole_vectors(width * channels), _whole_vectors(len(axis[0]) * channels)
    columns, mixed = np.empty(span * LANES, np.uint8), np.empty(line * LANES, np.uint8)
    rows = np.empty(_whole_vectors(height) * line + LANES, np.uint8)
    for y in range(0, height, LANES):
        at = start + y * stride + left * channels
        for x in range(0, span, LANES):
            if at + (LANES - 1) * stride + x + LANES <= len(source):
                transpose(source, at + x, stride, columns, x * LANES, LANES)
                continue
            for row in range(min(LANES, height - y)):  # a whole block would reach past the array's end
                for column in range(x, min(x + LANES, width * channels)):
                    columns[column * LANES + row] = source[at + row * stride + column]
        _mix_columns(columns, left, channels, axis, mixed, planar)
        for x in range(0, line, LANES):
            transpose(mixed, x * LANES, LANES, rows, y * line + x, line)
    return rows


def _emit(out: NDArray[Any], at: int, levels: Any, scale: Any, bias: Any) -> None:
    """Store a vector of grey levels: as bytes, or scaled and biased if `out` holds floats."""


def _compile_emit(out, at, levels, scale, bias):  # type: ignore[no-untyped-def]
    if out.dtype == types.uint8:
        return lambda out, at, levels, scale, bias: store(out, at, narrow(levels))
    return lambda out, at, levels, scale, bias: store(out, at, to_float(levels) * scale + bias)


overload(_emit)(_compile_emit)


@kernel
def resample(
    source: Bytes,
    layout: Layout,
    rows: Indices,
    windows: Indices,
    method: int,
    antialias: bool,
    normal: NDArray[np.float32],
    out: NDArray[Any],
    slots: Indices,
) -> None:
    """Write the window of uint8 image `rows[i]` to image `slots[i]` of `out`.

    `out` is uint8 H x W x C, or float32 C x H x W with `normal`'s scale and bias for each channel.
    """
    channels, planar = layout[2], out.itemsize > 1
    short_run = np.empty(LANES, out.dtype)
    for i in range(len(rows)):
        across, down = taps(windows[i, 1], method, antialias), taps(windows[i, 0], method, antialias)
        firsts, counts, weights = down
        height, width = len(firsts), len(across[0])
        top, needed = _reach(down, layout[0])
        start = (rows[i] * layout[0] + top) * layout[3]
        resized = _resize_across(source, start, needed, layout, across, planar)
        line = _whole_vectors(width * channels)
        planes, run = (channels, width) if planar else (1, width * channels)
        for c in range(planes):
            scale, bias = splat(normal[c, 0]), splat(normal[c, 1])
            for y in range(height):
                at, to = (firsts[y] - top) * line + c * run, ((slots[i] * planes + c) * height + y) * run
                for step in range(0, run, LANES):
                    x = max(0, min(step, run - LANES))  # the last vector overlaps the one before it
                    total = splat(np.int32(_HALF))
                    for k in range(counts[y]):
                        total = total + widen(load(resized, at + k * line + x)) * splat(weights[y, k])
                    levels = to_grey_levels(total, FRACTION_BITS)
                    if run >= LANES:
                        _emit(out, to + x, levels, scale, bias)
                        continue
                    _emit(short_run, 0, levels, scale, bias)
                    for x in range(run):
                        out[to + x] = short_run[x]


@kernel
def resample_floats(
    source: NDArray[np.float32],
    rows: Indices,
    windows: Indices,
    method: int,
    antialias: bool,
    out: NDArray[np.float32],
    slots: Indices,
) -> None:
    """The same for N x C x H x W images that are already normalised: no rounding, and no hurry."""
    for i in range(len(rows)):
        across, down = taps(windows[i, 1], method, antialias), taps(windows[i, 0], method, antialias)
        top, needed = _reach(down, source.shape[2])
        _reach(across, source.shape[3])
        resized = np.empty((needed, out.shape[3]), np.float64)
        for c in range(source.shape[1]):
            for y in range(needed):
                for x in range(out.shape[3]):
                    total = 0.0
                    for k in range(across[1][x]):
                        total += source[rows[i], c, top + y, across[0][x] + k] * across[2][x, k]
                    resized[y, x] = total
            for y in range(out.shape[2]):
                for x in range(out.shape[3]):
                    total = 0.0
                    for k in range(down[1][y]):
                        total += resized[down[0][y] - top + k, x] * down[2][y, k]
                    out[slots[i], c, y, x] = total / (1 << 2 * FRACTION_BITS)
