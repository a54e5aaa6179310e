"""TFRecord, RecordIO and lines of text: where one record ends and the next begins."""

import logging
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from stoker.errors import DataError
from stoker.kernels.crc import masked_crc
from stoker.kernels.records.framing import RECORDIO_MAGIC

MAX_RECORD_BYTES = 512 << 20
MAGIC = RECORDIO_MAGIC.to_bytes(4, "little")
_TF_HEADER, _IO_HEADER = struct.Struct("<8sI"), struct.Struct("<4sI")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS, _SMALL_BYTES = 29, 64
_REMEDY = "Fetch or write the data again."


@dataclass(frozen=True)
class ReaderConfig:
    """The limits and the variants of a format with which a file is divided into records."""

    max_record_bytes: int = MAX_RECORD_BYTES
    max_corrupt: int = 0
    only_in_a_row: bool = False  # a sound record resets the count of corrupt ones
    magic_between_parts: bool = False
    dots_in_keys: bool = False  # the key of a tar's member ends at its last dot, not at its first
    newline: bytes = b"\n"  # as the text's encoding writes it


def check_size(size: int, limit: int, what: str = "it") -> None:
    """Raise a `DataError` if a record, or the part of it that `what` names, claims more than `limit` bytes."""
    if size > limit:
        raise DataError(
            f"{what} claims {size:,} bytes, and the limit is {limit:,}. If that is so, raise max_record_bytes."
        )


class Cursor:
    """A position in a file of records. With `skips`, large payloads are passed over instead of read."""

    def __init__(self, file: BinaryIO, name: str, config: ReaderConfig, skips: bool = False) -> None:
        self.file, self.name, self.config, self.skips = file, name, config, skips
        self.position = self.start = self.end = 0  # the last two of the current record
        self.number = -1
        self.counts_lines = False

    def begin(self, at: int | None = None) -> None:
        """Start the next record, at byte `at` or at the current position."""
        self.start, self.number = self.position if at is None else at, self.number + 1

    def where(self) -> str:
        """Name the current record, for a message."""
        return record_name(self.name, self.number, self.start, (self.number + 1) * self.counts_lines)

    def take(self, size: int, may_end: bool = False) -> bytes:
        """Read exactly `size` bytes. With `may_end`, the end of the file gives no bytes and no error."""
        data = self.file.read(size)
        self.position = self.end = self.position + len(data)
        if len(data) < size and (data or not may_end):
            raise DataError(f"it is cut off, {size - len(data):,} bytes or more before its end. {_REMEDY}")
        return data

    def payload(self, size: int) -> bytes:
        """Read a payload of `size` bytes. One that is skipped comes as no bytes."""
        if not self.skips or size <= _SMALL_BYTES:
            return self.take(size)
        self.file.seek(size - 1, os.SEEK_CUR)
        self.position += size - 1
        return self.take(1)[:0]


def record_name(file: str, number: int, start: int, line: int = 0) -> str:
    """Name a record, for a message. In text it has a `line`, which counts from 1."""
    return f"line {line}, " * bool(line) + f"record {number} of {file}, at byte {start}"


def _crc(data: bytes) -> int:
    return masked_crc(np.frombuffer(data, np.uint8))


def is_tfrecord(head: bytes) -> bool:
    """Whether `head` starts with a TFRecord header whose checksum is right."""
    return len(head) >= _TF_HEADER.size and _crc(head[:8]) == _TF_HEADER.unpack_from(head)[1]


def tfrecords(cursor: Cursor) -> Iterator[bytes]:
    """Yield the payloads of a TFRecord file, leaving out as many corrupt ones as the cursor's config allows."""
    corrupt, config = 0, cursor.config
    while True:
        cursor.begin()
        if not (header := cursor.take(_TF_HEADER.size, may_end=True)):
            return
        if not is_tfrecord(header):
            raise DataError(f"its length fails its checksum, so no later record can be found. {_REMEDY}")
        check_size(size := int.from_bytes(header[:8], "little"), config.max_record_bytes)
        payload, checksum = cursor.payload(size), int.from_bytes(cursor.take(4), "little")
        if cursor.skips or _crc(payload) == checksum:
            corrupt *= not config.only_in_a_row
            yield payload
        elif (corrupt := corrupt + 1) > config.max_corrupt:
            raise DataError(
                f"it fails its checksum. {_REMEDY} Or raise the limit of corrupt records from {config.max_corrupt}."
            )
        else:
            logging.getLogger("stoker").warning("Skipped %s: it fails its checksum.", cursor.where())


def recordios(cursor: Cursor) -> Iterator[bytes]:
    """Yield the payloads of a RecordIO file, with the parts of each joined."""
    while True:
        cursor.begin()
        parts: list[bytes] = []
        total, aligned, flag = 0, True, _FIRST
        while flag in (_FIRST, _MIDDLE):
            if not (header := cursor.take(_IO_HEADER.size, may_end=not parts)):
                return
            magic, word = _IO_HEADER.unpack(header)
            flag, size = divmod(word, 1 << _LENGTH_BITS)
            if magic != MAGIC:
                raise DataError(
                    f"it has {magic.hex()} where RecordIO has {MAGIC.hex()}. Check the format and the wrapping."
                )
            if flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise DataError(f"its parts are out of order (flag {flag}). {_REMEDY}")
            check_size(total := total + size + _IO_HEADER.size * bool(parts), cursor.config.max_record_bytes)
            parts.append(cursor.payload(size))
            cursor.take(-size % 4)
            aligned &= size % 4 == 0 or flag == _LAST
        # MXNet splits a record where it holds the magic, and leaves that out. It does so only at multiples of 4.
        yield (MAGIC if cursor.config.magic_between_parts and aligned else b"").join(parts)


def lines(cursor: Cursor) -> Iterator[bytes]:
    """Yield each line of a text file as bytes, without its newline."""
    limit, newline = cursor.config.max_record_bytes, cursor.config.newline
    cursor.counts_lines = True
    while True:
        cursor.begin()
        if not (line := rest_of_line(cursor)):
            return
        cursor.position = cursor.end = cursor.position + len(line)
        check_size(len(line := line.removesuffix(newline)), limit, "the line, so far,")
        yield line


def rest_of_line(cursor: Cursor) -> bytes:
    """Read up to the next newline, or to just past the limit of a record."""
    if cursor.config.newline == b"\n":
        return cursor.file.readline(cursor.config.max_record_bytes + 1)
    # In UTF-16 and UTF-32, the byte of a newline also occurs within other characters.
    line, limit, newline = bytearray(), cursor.config.max_record_bytes, cursor.config.newline
    while not line.endswith(newline) and len(line) <= limit and (more := cursor.file.readline(limit + 1)):
        line += more + cursor.file.read(-len(more) % len(newline))
    return bytes(line)


def filled_lines(cursor: Cursor) -> Iterator[bytes]:
    """Yield the lines that hold more than white space and a byte-order mark."""
    blank = blank_bytes(cursor.config.newline)
    return (line for line in lines(cursor) if line.strip(blank))


def blank_bytes(newline: bytes) -> bytes:
    """Return the bytes of white space and of a byte-order mark, in the encoding that has this newline."""
    return b" \t\r" + (b"\xef\xbb\xbf" if newline == b"\n" else b"\0\xfe\xff")


def as_tfrecord(payload: bytes) -> bytes:
    """Frame a payload as a TFRecord record."""
    length = len(payload).to_bytes(8, "little")
    return b"".join([_TF_HEADER.pack(length, _crc(length)), payload, _crc(payload).to_bytes(4, "little")])


def recordio_header(size: int) -> bytes:
    """Return the header of a RecordIO record of `size` bytes in one part, which every reader takes alike."""
    if size >> _LENGTH_BITS:
        raise DataError(f"a RecordIO record holds under 512 MiB, not {size:,} bytes. Use another format.")
    return _IO_HEADER.pack(MAGIC, size)


def as_recordio(payload: bytes) -> bytes:
    """Frame a payload as a RecordIO record."""
    return b"".join([recordio_header(len(payload)), payload, bytes(-len(payload) % 4)])
