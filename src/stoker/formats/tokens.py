"""Files of token ids: Megatron's index, NumPy's and llm.c's headers, and bare arrays."""

import struct
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, UsageError
from stoker.formats.payloads import npy_header

Read = Callable[[int, int], bytes]  # from a start to an end
MEGATRON_MAGIC, NPY_MAGIC = b"MMIDIDX\0\0", b"\x93NUMPY"
HEAD_BYTES = 1 << 16
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents plus one
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_TYPES, _LLMC_HEADER_BYTES = {(20240520, 1): "<u2"}, 1024
_AT_ONCE, _LARGEST_USUAL_ID, _FEWEST_TO_JUDGE = 1 << 18, 1 << 24, 64
_REMEDY = "Fetch or write the pair again."


class Flat(NamedTuple):
    """The tokens of a file: their type, first byte and number, and how many make a row if it says."""

    dtype: np.dtype[Any]
    start: int
    count: int  # type: ignore[assignment]
    width: int | None = None


def flat_of(head: bytes, size: int, given: np.dtype[Any] | None) -> Flat | None:
    """Return what a file of this size holds, by its header or else by the `given` type. Without either, None."""
    if head.startswith(NPY_MAGIC):
        try:
            shape, is_fortran, dtype = npy_header(file := BytesIO(head))
        except ValueError as error:
            raise DataError(f"its header is damaged ({error}). Save it again.") from None
        if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_fortran and len(shape) == 2):
            raise DataError(f"it holds {dtype} in the shape {shape}. Save token ids as whole numbers, flat or in rows.")
        flat = Flat(dtype, file.tell(), int(np.prod(shape)), shape[1] if len(shape) == 2 else None)
    elif len(head) >= _LLMC_HEADER_BYTES and (known := _LLMC_TYPES.get(struct.unpack_from("<2i", head))):
        flat = Flat(np.dtype(known), _LLMC_HEADER_BYTES, struct.unpack_from("<I", head, 8)[0])
    elif given is None:
        return None
    elif size % given.itemsize:
        raise DataError(
            f"its {size:,} bytes are no whole number of {given}. Check dtypes=, and that the file is whole."
        )
    else:
        return Flat(given, 0, size // given.itemsize)
    require_type(flat.dtype, given)
    if size != (expected := flat.start + flat.count * flat.dtype.itemsize):
        raise DataError(f"it has {size:,} bytes, where its header says {expected:,}. Fetch or write it again.")
    return flat


def require_type(own: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    """Raise if the user has named another type than the file does."""
    if given is not None and given != own:
        raise UsageError(f"This file of tokens says that it holds {own}, and dtypes= says {given}. Leave that out.")


def doubt_about_type(head: bytes, dtype: np.dtype[Any]) -> str:
    """Return the sign that a bare array is not of this type, if there is one."""
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(ids) >= _FEWEST_TO_JUDGE and (ids[1::2] <= 3).all() and np.count_nonzero(ids[::2] > 3) > len(ids) // 4:
        return f"every second id is near 0, as if they had {16 * dtype.itemsize} bits"
    if len(ids) and not 0 <= ids.min() <= ids.max() < _LARGEST_USUAL_ID:
        return f"its ids run from {ids.min():,} to {ids.max():,}, which no usual vocabulary does"
    return ""


class MegatronIndex:
    """The `.idx` file of `size` bytes that `read` reads."""

    def __init__(self, read: Read, size: int) -> None:
        if size < _MEGATRON_HEADER.size:
            raise DataError(f"it is cut off in its header. {_REMEDY}")
        _, version, code, self._sequences, self._edges = _MEGATRON_HEADER.unpack(read(0, _MEGATRON_HEADER.size))
        if version != 1 or code not in _MEGATRON_TYPES:
            raise DataError(f"it has version {version} and type {code}. Stoker reads version 1, with whole numbers.")
        expected = _MEGATRON_HEADER.size + 12 * self._sequences + 8 * self._edges
        if size not in (expected, expected + self._sequences):
            raise DataError(f"it has {size:,} bytes, where its header says {expected:,}. {_REMEDY}")
        self._read, self.dtype = read, np.dtype(_MEGATRON_TYPES[code])
        if size > expected and any(read(expected, size)):
            raise DataError("it is multimodal, and some sequences are not text. Stoker reads only tokens.")
        self.documents: int = self._edges - 1 if self._edges > 1 else self._sequences

    def _array(self, start: int, dtype: str, first: int, stop: int) -> NDArray[Any]:
        start, size = start + _MEGATRON_HEADER.size, np.dtype(dtype).itemsize
        return np.frombuffer(self._read(start + first * size, start + stop * size) if stop > first else b"", dtype)

    def lengths(self, data_bytes: int) -> Iterator[NDArray[Any]]:
        """Yield the documents' lengths, some at a time, and check that they fill a `.bin` of this size end to end."""
        reached = at = 0
        for first in range(0, self.documents, _AT_ONCE):
            stop = min(first + _AT_ONCE, self.documents)
            if self._edges > 1:
                edges = self._array(12 * self._sequences, "<i8", first, stop + 1)
            else:  # a writer that never ends a document leaves each sequence as one
                edges = np.arange(first, stop + 1)
            spans = np.diff(edges)
            if edges[0] != reached or spans.min() < 0 or edges[-1] > self._sequences:
                raise DataError(f"its documents from {first:,} on do not follow each other. {_REMEDY}")
            sizes = self._array(0, "<i4", reached, int(edges[-1]))
            offsets = self._array(4 * self._sequences, "<i8", reached, int(edges[-1]))
            if len(sizes):
                gaps = np.diff(offsets) != np.multiply(sizes[:-1], self.dtype.itemsize, dtype=np.int64)
                if offsets[0] != at or sizes.min() < 0 or gaps.any():
                    raise DataError(f"its sequences from {reached:,} on do not lie end to end. {_REMEDY}")
                at = int(offsets[-1]) + int(sizes[-1]) * self.dtype.itemsize
            if len(sizes) == len(spans) and spans.min() == 1:
                yield sizes
            else:
                yield np.diff(np.append(0, sizes.cumsum(dtype=np.int64))[edges - reached])
            reached = int(edges[-1])
        if reached != self._sequences:
            raise DataError(f"its documents cover {reached:,} of its {self._sequences:,} sequences. {_REMEDY}")
        if at != data_bytes:
            raise DataError(f"it describes {at:,} bytes of tokens, and the .bin has {data_bytes:,}. {_REMEDY}")
