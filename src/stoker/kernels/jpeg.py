"""Walk a JPEG's markers from its first byte to its last. The bytes are untrusted: every read is checked."""

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.jit import helper, kernel

Bytes = NDArray[np.uint8]
_BLOCK = 256
_FRAMES = 0xC0, 0xC1, 0xC2  # baseline, extended and progressive, all Huffman-coded
_TABLES = 0xC4, 0xDB, 0xDD, 0xFE  # Huffman tables, quantisers, restart interval, comment
_END, _SCAN, _APP0, _APP1, _APP15 = 0xD9, 0xDA, 0xE0, 0xE1, 0xEF


@helper
def _number(data: Bytes, at: int, size: int) -> int:
    """Big-endian. The cast matters: Numba makes a float of a sum of signed and unsigned integers."""
    value = 0
    for i in range(size):
        value = value << 8 | int(np.int64(data[at + i]))
    return value


@helper
def _ends_scan(first: np.uint8, second: np.uint8) -> bool:
    """Within a scan, FF is followed only by a stuffed zero, a restart marker or more FF."""
    return bool((first == 0xFF) & (second != 0) & (second != 0xFF) & ((second < 0xD0) | (second > 0xD7)))


@helper
def _skip_scan(data: Bytes, at: int) -> int:
    while at + _BLOCK < len(data):
        found = False
        for i in range(_BLOCK):  # no early exit, so that it vectorises
            found |= _ends_scan(data[np.uintp(at + i)], data[np.uintp(at + i + 1)])
        if found:
            break
        at += _BLOCK
    while at + 1 < len(data) and not _ends_scan(data[at], data[at + 1]):
        at += 1
    return at


@kernel
def walk_markers(data: Bytes) -> tuple[int, int, int, int, int, int]:
    """Height, width, components, the offset of the height field, and the span of the APP1 segments.

    The height is 0 unless the file is an ordinary 8-bit JPEG that is whole up to its end marker.
    """
    unusual = 0, 0, 0, 0, 0, 0
    if len(data) < 4 or data[0] != 0xFF or data[1] != 0xD8:
        return unusual
    height = width = components = height_at = notes_start = notes_end = scans = 0
    at = 2
    while at + 1 < len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == 0xFF:
            at += 1
            continue
        if marker == _END:
            return (height, width, components, height_at, notes_start, notes_end) if scans else unusual
        if at + 3 >= len(data):
            break
        end = at + 2 + _number(data, at + 2, 2)
        if end < at + 4 or end > len(data):
            break
        if marker in _FRAMES:
            if height_at or end < at + 10 or data[at + 4] != 8:
                break
            height_at, components = at + 5, _number(data, at + 9, 1)
            height = _number(data, at + 5, 2)
            width = _number(data, at + 7, 2)
        elif marker == _SCAN:
            scans += 1
            end = _skip_scan(data, end)
        elif marker == _APP1 and not scans:
            notes_start, notes_end = notes_start or at, end
        elif not (_APP0 <= marker <= _APP15 or marker in _TABLES):
            break
        at = end
    return unusual
