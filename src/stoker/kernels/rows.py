"""Write packed rows, and read their tokens from files straight into place.

A piece is a stretch of one document, described by one row of a table with the columns below.
"""

from typing import Any

import numpy as np

from stoker.kernels.array_types import Indices
from stoker.kernels.files import _READ_ONLY, _close, _open, pread
from stoker.kernels.jit import kernel

# Its tokens' file, byte offset and number; their place in the flat output; its source, and its document there.
FILE, OFFSET, COUNT, TARGET, SOURCE, INDEX, START, LENGTH = range(8)
COLUMNS = 8
_AT_ONCE = 8192


@kernel(nogil=False)
def mark_rows(
    pieces: Indices, edges: Indices, rows: Indices, slots: Indices, pad: int, ids: Any, positions: Any, segments: Any
) -> Indices:
    """Write the positions, segments and padding of these rows at their slots. Returns their pieces, with targets.

    Row r has the pieces from `edges[r]` to `edges[r + 1]`.
    """
    total = 0
    for row in rows:
        total += edges[row + 1] - edges[row]
    placed, n, length = np.empty((total, COLUMNS), np.int64), 0, ids.shape[1]
    for i in range(len(rows)):
        slot, at, segment = slots[i], 0, 0
        for piece in range(edges[rows[i]], edges[rows[i] + 1]):
            count = pieces[piece, COUNT]
            for column in range(COLUMNS):
                placed[n, column] = pieces[piece, column]
            placed[n, TARGET], n, segment = slot * length + at, n + 1, segment + (count > 0)
            counting = positions[slot, at : at + count]
            for k in range(len(counting)):
                counting[k] = k
            segments[slot, at : at + count] = segment
            at += count
        ids[slot, at:], positions[slot, at:], segments[slot, at:] = pad, 0, 0
    return placed


@kernel
def read_pieces(paths: Any, pieces: Indices, like: Any, out: Indices) -> bool:
    """Read each piece's tokens, which have the type of `like`, to its target. Returns False on any fault.

    Each row of `paths` is a path that ends in a zero.
    """
    buffer, descriptor, opened, is_sound = np.empty(_AT_ONCE, like.dtype), -1, -1, True
    for n in range(len(pieces)):
        if pieces[n, FILE] != opened:
            if descriptor >= 0:
                _close(descriptor)
            descriptor, opened = _open(paths[pieces[n, FILE]].ctypes.data, _READ_ONLY), pieces[n, FILE]
        for done in range(0, pieces[n, COUNT], _AT_ONCE):
            count, target = min(_AT_ONCE, pieces[n, COUNT] - done), pieces[n, TARGET] + done
            size, offset = count * like.itemsize, pieces[n, OFFSET] + done * like.itemsize
            is_sound &= pread(descriptor, buffer.ctypes.data, size, offset) == size
            part = out[target : target + count]
            for k in range(len(part)):
                part[k] = buffer[k]
    if descriptor >= 0:
        _close(descriptor)
    return is_sound
