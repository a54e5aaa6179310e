"""Draw objects from their polygons or run lengths, to the very pixels that pycocotools gives.

An object is drawn within its own bounds on a blank of the image's size, and goes from there through the lookups of
`masks` to its plane. So the work follows the object's area, and a moved mask equals the drawn one moved.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Bytes, Indices
from stoker.kernels.jit import helper, inline, kernel

FIFTHS = 5  # a polygon's corners are whole fifths of a pixel
FIRST_PART, END_PART, IS_RUNS = range(3)  # the columns of `objects`
Bounds = tuple[int, int, int, int]  # top, left, bottom, right


@inline
def _cross(crossings: Bytes, column: int, fifths: int) -> None:
    """Note that the outline crosses a column's centre at this height. The first pixel centre below is marked."""
    row = max(0, (fifths + 2) // FIFTHS)
    if 0 <= column < crossings.shape[1] and row < crossings.shape[0]:
        crossings[row, column] ^= 1


@inline
def _trace(crossings: Bytes, x0: int, y0: int, x1: int, y1: int) -> None:
    """Mark where one edge passes from fifth 2 to fifth 3 of each column. It is stepped along its longer axis."""
    across, down = abs(x1 - x0), abs(y1 - y0)
    if (x0 > x1) if across >= down else (y0 > y1):
        x0, y0, x1, y1 = x1, y1, x0, y0
    if across >= down:
        for column in range(max(0, (x0 + 2) // FIFTHS), min(crossings.shape[1], (x1 + 2) // FIFTHS)):
            slope, step = (y1 - y0) / across, FIFTHS * column + 2 - x0
            _cross(crossings, column, min(int(y0 + slope * step + 0.5), int(y0 + slope * (step + 1) + 0.5)))
        return
    slope, before = (x1 - x0) / down, int(x0 + 0.5)
    for step in range(1, down + 1):
        x = int(x0 + slope * step + 0.5)
        if x != before and min(x, before) % FIFTHS == 2:
            _cross(crossings, min(x, before) // FIFTHS, y0 + step - 1)
        before = x


@helper
def _fill_polygon(corners: Any, crossings: Bytes, blank: Bytes) -> Bounds:
    """Set the pixels that lie under an odd number of crossings, and leave `crossings` clear again."""
    height, width = crossings.shape
    top, left, bottom, right = height, width, 0, 0
    x0, y0 = int(np.int64(corners[-2])), int(np.int64(corners[-1]))
    for n in range(0, len(corners), 2):
        x, y = int(np.int64(corners[n])), int(np.int64(corners[n + 1]))
        _trace(crossings, x0, y0, x, y)
        top, left = min(top, y // FIFTHS - 1), min(left, x // FIFTHS - 1)
        bottom, right, x0, y0 = max(bottom, y // FIFTHS + 2), max(right, x // FIFTHS + 2), x, y
    top, left, bottom, right = max(top, 0), max(left, 0), min(bottom, height), min(right, width)
    inside = np.zeros(max(0, right - left), np.uint8)
    for y in range(top, bottom):
        marks, line = crossings[y, left:], blank[y, left:]
        for x in range(len(inside)):
            inside[x] ^= marks[x]
            line[x] |= inside[x]
            marks[x] = 0
    return top, left, bottom, right


@inline
def _fill_runs(runs: Any, height: int, width: int, blank: Bytes) -> Bounds:
    """Set the pixels of every second run. They go down the columns."""
    top, left, bottom, right, at = height, width, 0, 0, 0
    for n in range(len(runs)):
        x, y = at // height, at % height
        for _ in range(min(runs[n], height * width - at) if n & 1 else 0):
            blank[y, x] = 1
            top, left, bottom, right = min(top, y), min(left, x), max(bottom, y + 1), x + 1
            x, y = (x, y + 1) if y + 1 < height else (x + 1, 0)
        at += max(0, runs[n])
    return top, left, bottom, right


@kernel
def draw_outlines(
    numbers: NDArray[np.int32],
    edges: Indices,
    objects: Indices,
    size: tuple[int, int],
    rows: Indices,
    columns: Indices,
    out: Bytes,
) -> None:
    """Draw each object of an image of this size to its plane of `out`, which must be zero.

    Part p of an object is `numbers[edges[p]:edges[p + 1]]`: the x and y of a polygon's corners, or run lengths.
    """
    height, width = size
    blank, crossings = np.zeros((height, width + 1), np.uint8), np.zeros((height, width), np.uint8)
    shown = np.empty(len(columns), np.uintp)
    for x in range(len(columns)):
        shown[x] = columns[x] if columns[x] >= 0 else width  # padding reads the spare column
    for n in range(len(objects)):
        top, left, bottom, right = height, width, 0, 0
        for part in range(objects[n, FIRST_PART], objects[n, END_PART]):
            own = numbers[edges[part] : edges[part + 1]]
            new = _fill_runs(own, height, width, blank) if objects[n, IS_RUNS] else _fill_polygon(own, crossings, blank)
            top, left, bottom, right = min(top, new[0]), min(left, new[1]), max(bottom, new[2]), max(right, new[3])
        first = end = 0
        for x in range(len(columns)):
            if left <= columns[x] < right:
                first, end = first if end else x, x + 1
        wanted = shown[first:end]
        for y in range(len(rows)):
            if top <= rows[y] < bottom:
                source, line = blank[rows[y]], out[n, y, first:end]
                for x in range(len(line)):
                    line[x] = source[wanted[x]]
        for y in range(top, bottom):
            line = blank[y, left:right]
            for x in range(len(line)):
                line[x] = 0
