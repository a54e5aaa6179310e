"""Move masks by lookups: for each row and each column of the result, the one of the source that it shows.

Lookups of several windows compose without rounding, so a mask is written once, however many steps it takes. A negative
entry -1 - k stands for padding with the k-th fill. Where two paddings meet, the later one holds.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Indices
from stoker.kernels.image import window as w
from stoker.kernels.image.pixels import OUTSIDE, fold
from stoker.kernels.image.taps import NEAREST, taps
from stoker.kernels.jit import kernel


@kernel(nogil=False)
def follow(lookup: Indices, axis: Indices, is_resized: bool, border: int, padding: int) -> Indices:
    """Return the lookup after one axis of a window. `padding` is the entry for what lies beyond a constant border."""
    followed = np.empty(axis[w.LENGTH], np.int64)
    if is_resized:
        nearest = taps(axis, NEAREST, False)[0]
        for i in range(len(followed)):
            followed[i] = lookup[nearest[i]]
        return followed
    for i in range(len(followed)):
        index = fold(axis[w.START] + i * axis[w.STEP] - axis[w.PAD_BEFORE], axis[w.SOURCE_LENGTH], border)
        followed[i] = padding if index == OUTSIDE else lookup[axis[w.SOURCE_START] + index * axis[w.SOURCE_STEP]]
    return followed


@kernel
def pick(
    planes: NDArray[Any], chosen: Indices, rows: Indices, columns: Indices, fills: NDArray[Any], out: NDArray[Any]
) -> None:
    """Write to `out[n]` the pixels of `planes[chosen[n]]` that the lookups name."""
    is_padded = False
    for x in range(len(columns)):
        is_padded |= columns[x] < 0
    for n in range(len(chosen)):
        for y in range(len(rows)):
            line, row = out[n, y], rows[y]
            if y and row == rows[y - 1]:
                above = out[n, y - 1]
                for x in range(len(line)):
                    line[x] = above[x]
            elif row < 0 or is_padded:
                for x in range(len(line)):
                    least = min(row, columns[x])
                    line[x] = fills[-1 - least] if least < 0 else planes[chosen[n], row, columns[x]]
            else:
                source = planes[chosen[n], row]
                for x in range(len(line)):
                    line[x] = source[np.uintp(columns[x])]
