"""Render windows that involve no resize: crop, pad, flip and normalise in one copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels import window as w
from stoker.kernels.jit import helper, kernel
from stoker.kernels.pixels import OUTSIDE, Layout, fold
from stoker.kernels.randomness import Indices


@helper
def _offsets(axis: Indices, border: int, stride: int, offsets: Indices) -> tuple[int, int]:
    """Fill in the source offset of each output index; return the range of those inside the image."""
    first = end = 0
    for i in range(len(offsets)):
        padded = axis[w.START] + i * axis[w.STEP]
        index = fold(padded - axis[w.PAD_BEFORE], axis[w.SOURCE_LENGTH], border)
        if index != OUTSIDE:
            offsets[i] = (axis[w.SOURCE_START] + index * axis[w.SOURCE_STEP]) * stride
            first, end = (first if end else i), i + 1
    return first, end


@kernel
def gather(
    source: NDArray[Any],
    layout: Layout,
    rows: Indices,
    windows: Indices,
    border: int,
    fill: NDArray[Any],
    table: NDArray[Any] | None,
    out: NDArray[Any],
    out_layout: Layout,
    slots: Indices,
) -> None:
    """Write the window of image `rows[i]` to image `slots[i]` of `out`.

    `table[channel, value]`, if given, replaces each value. `fill` has one output value for each channel.
    """
    height, width, channels, row_stride, column_stride, channel_stride = out_layout
    ys, xs = np.empty(height, np.int64), np.empty(width, np.int64)
    for i in range(len(rows)):
        if windows[i, 0, w.SOURCE_END] > layout[0] or windows[i, 1, w.SOURCE_END] > layout[1]:
            raise IndexError("the window lies outside the image")
        top, bottom = _offsets(windows[i, 0], border, layout[3], ys)
        left, right = _offsets(windows[i, 1], border, layout[4], xs)
        for c in range(channels):
            plane = rows[i] * layout[0] * layout[1] * layout[2] + c * layout[5]
            for y in range(height):
                at = slots[i] * height * width * channels + c * channel_stride + y * row_stride
                first, end = (left, right) if top <= y < bottom else (width, width)
                for x in range(first):
                    out[np.uintp(at + x * column_stride)] = fill[c]
                line = plane + ys[y]
                for x in range(first, end):
                    value = source[np.uintp(line + xs[np.uintp(x)])]
                    out[np.uintp(at + x * column_stride)] = value if table is None else table[c, value]
                for x in range(end, width):
                    out[np.uintp(at + x * column_stride)] = fill[c]
