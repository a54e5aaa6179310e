"""Memory for batches. Fresh pages cost more than filling them, so a buffer is reused once nobody holds it."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Buffer = NDArray[np.uint8]
SMALL_BYTES = 64 << 10  # malloc reuses these well enough
_ALIGNMENT = 64


def aligned_buffer(size: int) -> Buffer:
    """Allocate bytes that begin at a cache line."""
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


class _Lease:
    """The base of a pooled array. Every view and tensor of it keeps this alive, so it dies with the last."""

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any], pool: "Pool") -> None:
        self._buffer, self._pool = buffer, pool
        self.__array_struct__ = np.ndarray(shape, dtype, buffer).__array_struct__

    def __del__(self) -> None:
        self._pool.give_back(self._buffer)


class Pool:
    """Hands out arrays, and reuses their memory once the last reference has gone.

    It takes no lock: a buffer can come back at any moment, on any thread, from the garbage collector.
    """

    def __init__(self, allocate: Callable[[int], Buffer] = aligned_buffer, idle_bytes: int = 256 << 20) -> None:
        self._allocate, self._idle_bytes = allocate, idle_bytes
        self._idle: deque[Buffer] = deque()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised array, like `np.empty`."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind == "V" and dtype.name == "bfloat16":
            return self.empty(shape, np.int16).view(dtype)
        if size <= SMALL_BYTES or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self._take(size), shape, dtype, self))

    def _take(self, size: int) -> Buffer:
        for _ in range(len(self._idle)):
            try:
                buffer = self._idle.pop()
            except IndexError:  # another thread took the last one
                break
            if size <= len(buffer) <= 4 * size:
                return buffer
            self._idle.appendleft(buffer)
        return self._allocate(size)

    def give_back(self, buffer: Buffer) -> None:
        """Keep a buffer for reuse, and free the oldest if too much is idle."""
        self._idle.append(buffer)
        while len(self._idle) > 3 and sum(map(len, self._idle.copy())) > self._idle_bytes:
            with contextlib.suppress(IndexError):  # other threads took the rest
                self._idle.popleft()

    def close(self) -> None:
        """Free what is idle, and whatever comes back later."""
        self._idle = deque(maxlen=0)


class BatchMemory:
    """The arrays of one batch, which its chunks fill side by side."""

    def __init__(self, size: int, pool: Pool) -> None:
        self.size, self.pool, self.nbytes = size, pool, 0
        self.arrays: dict[str, NDArray[Any]] = {}
        self._parts: dict[int, BatchMemory] = {}
        self._lock = threading.Lock()

    def part(self, number: int) -> "BatchMemory":
        """Return the memory for one item of the fields that are tuples."""
        return self._parts.setdefault(number, BatchMemory(self.size, self.pool))

    def tuples_in(self, samples: list[Any]) -> dict[str, tuple[Any, ...]]:
        """Return the batch of each field whose items lie in the parts, for all of these samples."""
        parts = [self._parts[number].arrays for number in sorted(self._parts)]
        found = {field: tuple(each.get(field) for each in parts) for field in (parts[0] if parts else ())}

        def lies_in(value: Any, arrays: tuple[Any, ...]) -> bool:
            bases = [id(getattr(item, "base", None)) for item in value] if type(value) is tuple else []
            return bases == [array is not None and id(array) for array in arrays]

        return {name: each for name, each in found.items() if all(lies_in(one.get(name), each) for one in samples)}

    def claim_alike(self, fields: Sequence[str], shape: tuple[int, ...], dtype: DTypeLike) -> Sequence[Any] | None:
        """Do as `claim` does for fields that are always claimed together. One buffer costs less than several."""
        with self._lock:
            if not self.arrays:
                whole = self.pool.empty((len(fields), self.size, *shape), dtype)
                arrays, self.nbytes = [whole[number] for number in range(len(fields))], whole.nbytes
                self.arrays.update(zip(fields, arrays, strict=True))
                return arrays
        claimed = [self.claim(field, shape, dtype) for field in fields]
        return None if any(array is None for array in claimed) else claimed

    def claim(self, field: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any] | None:
        """Return the batch's array for a field, or None if another chunk has given it another shape or type."""
        with self._lock:
            if (array := self.arrays.get(field)) is None:
                array = self.arrays[field] = self.pool.empty((self.size, *shape), dtype)
                self.nbytes += array.nbytes
        return array if array.shape[1:] == shape and array.dtype == dtype else None
