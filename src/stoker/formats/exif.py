"""The orientation that a JPEG declares, found without Pillow's cost for each file."""

import struct

_ORIENTATION, _SHORT = 0x0112, 3


def orientation(segments: bytes) -> int | None:
    """1 to 8 from a JPEG's APP1 segments, or None if they are unusual and Pillow should be asked."""
    at = segments.find(b"Exif\0\0")
    declared = _from_tiff(memoryview(segments)[at + 6 :]) if at == 4 else 0 if at < 0 else None
    if declared == 0:  # then XMP may say
        return None if b"tiff:Orientation" in segments else 1
    return declared


def _from_tiff(tiff: memoryview) -> int | None:
    order = {b"II*\0": "<", b"MM\0*": ">"}.get(bytes(tiff[:4]))
    if order is None:
        return None
    try:
        [start] = struct.unpack_from(order + "I", tiff, 4)
        [count] = struct.unpack_from(order + "H", tiff, start)
        for tag, kind, values, value in struct.iter_unpack(order + "HHIH2x", tiff[start + 2 :][: 12 * count]):
            if tag == _ORIENTATION:
                return (value if 1 <= value <= 8 else 1) if (kind, values) == (_SHORT, 1) else None
    except struct.error:
        return None
    return 0
