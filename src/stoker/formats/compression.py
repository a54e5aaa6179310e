"""Compressed files as streams, so that nothing is inflated beyond what is asked for."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from typing import Any, BinaryIO, cast

import zstandard

from stoker.errors import DataError, StokerError

_BUFFER_BYTES = 256 << 10
_ZSTD_BYTES = 8 << 10  # that are inflated at once, to at most 256 MiB


def compression_of(head: bytes) -> str | None:
    """Return "gzip", "zlib", "bzip2", "xz" or "zstd" if a file that starts with `head` is compressed so."""
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # a frame, or one that is skipped
        return "zstd"
    if head[:1] == b"\x78" and len(head) > 1 and int.from_bytes(head[:2]) % 31 == 0 and not head[1] & 0x20:
        return "zlib"
    starts = {b"\x1f\x8b\x08": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz"}
    return next((name for start, name in starts.items() if head.startswith(start)), None)


class _Zlib:
    """Reads zlib streams that follow one another, for which the standard library has no file class."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._state = file, zlib.decompressobj()

    def read1(self, size: int) -> bytes:
        while True:
            if self._state.eof:  # another stream may follow
                if not (given := self._state.unused_data or self._file.read(_BUFFER_BYTES)):
                    break
                self._state = zlib.decompressobj()
            else:
                given = self._state.unconsumed_tail or self._file.read(_BUFFER_BYTES)
            if data := self._state.decompress(given, size):
                return data
            if not given and not self._state.eof:
                raise EOFError("it ends before its end marker")
        return b""


class _Zstd:
    """Reads Zstandard frames. The library's own file class takes a file that is cut off for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._decompressor = file, zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame, self._ready = self._decompressor.decompressobj(), memoryview(b"")

    def read1(self, size: int) -> memoryview:
        while not self._ready:
            given = (self._frame.unused_data if self._frame.eof else b"") or self._file.read(_ZSTD_BYTES)
            if not given and self._frame.eof:
                break
            if not given:
                raise EOFError("it ends within a frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._ready = memoryview(self._frame.decompress(given))
        data, self._ready = self._ready[:size], self._ready[size:]
        return data


class _Inflating(io.RawIOBase):
    """A raw file over a decompressor, which reports damaged data as a `DataError`."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._reader.read1(min(len(buffer), 4 * _BUFFER_BYTES))
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if isinstance(error, StokerError) or getattr(error, "errno", None):
                raise
            raise DataError(f"the compressed file is cut off or damaged ({error}). Fetch or write it again.") from error
        buffer[: len(data)] = data
        return len(data)


def inflated(file: BinaryIO, compression: str | None) -> BinaryIO:
    """Return a file that reads `file` decompressed. Closing it leaves `file` open."""
    if compression is None:
        return file
    readers: dict[str, Any] = {"gzip": gzip.open, "zlib": _Zlib, "bzip2": bz2.open, "xz": lzma.open, "zstd": _Zstd}
    return cast(BinaryIO, io.BufferedReader(_Inflating(readers[compression](file)), _BUFFER_BYTES))
