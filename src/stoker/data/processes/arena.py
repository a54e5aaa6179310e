"""The memory that one worker shares with the training process."""

import mmap
import os
import struct

import numpy as np

from stoker.data.memory import Buffer, aligned_buffer

# The nursery writes the first two words when the worker has ended: 1, and its exit code.
ENDING = struct.Struct("ii")
_NAME = struct.Struct("1000s")
_HEADER_BYTES = mmap.PAGESIZE


class Arena:
    """Only the pages that batches have touched take up memory."""

    def __init__(self, descriptor: int, size: int | None = None) -> None:
        if size is not None:
            os.ftruncate(descriptor, _HEADER_BYTES + size)
        self._map = mmap.mmap(descriptor, 0)
        self.bytes: Buffer = np.frombuffer(self._map, np.uint8)
        self._address, self._used = self.bytes.ctypes.data, _HEADER_BYTES

    def allocate(self, size: int) -> Buffer:
        """For a `Pool`, which reuses what it is given. Once the arena is full, that is private memory."""
        grain = max(mmap.PAGESIZE, 1 << (size.bit_length() - 3))  # so that batches of varying size can share
        start, size = self._used, -(-size // grain) * grain
        if start + size > len(self.bytes):
            return aligned_buffer(size)
        self._used += size
        return self.bytes[start : start + size]

    def offset_of(self, buffer: Buffer) -> int | None:
        offset = buffer.ctypes.data - self._address
        return offset if 0 <= offset < len(self.bytes) else None

    def announce(self, sample: str) -> None:
        _NAME.pack_into(self._map, ENDING.size, sample.encode(errors="replace"))

    def announced(self) -> str:
        name: bytes = _NAME.unpack_from(self._map, ENDING.size)[0]
        return name.rstrip(b"\0").decode(errors="replace")

    def exit_code(self) -> int | None:
        ended, code = ENDING.unpack_from(self._map)
        return int(code) if ended else None
