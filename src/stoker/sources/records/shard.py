"""One file of records: what it is, and its records in order."""

import codecs
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from stoker.errors import DataError
from stoker.formats import framing, tar
from stoker.formats.compression import compression_of, inflated
from stoker.formats.framing import Cursor, ReaderConfig
from stoker.storage.files import printable, read_range, reading, version_of
from stoker.storage.remote.client import Url

FRAMINGS: dict[str, Callable[[Cursor], Iterator[Any]]] = {
    "tfrecord": framing.tfrecords,
    "recordio": framing.recordios,
    "webdataset": tar.samples,
    "jsonl": framing.filled_lines,
    "lines": framing.lines,
}
_NEVER_TEXT = re.compile(r"\.(zip|t(ar|gz)|tfrec\w*|rec\w*|pbr?|bin|parquet)(\.gz)?$", re.IGNORECASE)
_DOCUMENT = re.compile(r"\.(csv|tsv|(geo)?json)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_JSON_START = re.compile(r"\s*(\[\s*\n|\[?\s*\{\s*\n)")
_WIDE = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"  # the first one's mark begins with the third one's
_HEAD_BYTES, _BUFFER_BYTES, _LEAST_TEXT = 4096, 64 << 10, 64


def framing_of(head: bytes) -> str | None:
    """Return the framing that a file's first bytes show. Ask this before compression: TFRecord may begin as gzip."""
    if framing.is_tfrecord(head):
        return "tfrecord"
    return "recordio" if head.startswith(framing.MAGIC) else "webdataset" if tar.is_tar(head) else None


def _encoding_of(head: bytes, given: str | None) -> str | None:
    """Return the encoding of each line. Only the first has a byte-order mark, so the byte order is made explicit."""
    name = given and codecs.lookup(given).name
    if name not in (None, "utf-16", "utf-32"):
        return "UTF-8" if name == "utf-8-sig" else given
    wide = (each for each in _WIDE if each.startswith(name or "") and head.startswith("\ufeff".encode(each)))
    return next(wide, name and f"{name}-le")


def _text_framing(text: str) -> str | None:
    """Return "jsonl" or "lines", or None for no text. Text that is not UTF-8 counts, so that reading can ask for it."""
    if not text or ("\ufffd" in text[:-1] and "\n" not in text and len(text) < _LEAST_TEXT):
        return None
    if any(c < " " and c not in "\t\n\r\f\x1b" for c in text):
        return None
    first, ended, _ = text.lstrip().partition("\n")
    if not first.startswith(("{", "[")):
        return "lines"
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(first)
        return "jsonl"
    return "lines" if ended else "jsonl"  # a first line that is longer than the head


def _is_document(name: str, text: str, framing: str | None) -> bool:
    """Whether this text is a table or a single JSON value, whose lines are no records."""
    if framing == "lines":
        return bool(_DOCUMENT.search(name) or _JSON_START.match(text))
    return framing == "jsonl" and bool(_DOCUMENT.search(name)) and "\n" not in text.strip() and text.lstrip()[0] == "["


@dataclass(frozen=True)
class Shard:
    """A file of records, with its framing and its compression."""

    path: Path
    name: str
    size: int
    version: str
    framing: str
    compression: str | None
    encoding: str | None = None  # of its text, if that is not UTF-8
    is_document: bool = False

    @staticmethod
    def at(path: Path, named: str | None = None, encoding: str | None = None) -> "Shard | None":
        """Recognise the file at `path`, or return None if it holds no records.

        `named` is the framing that the user gave.
        """
        size, version = version_of(path)
        with reading(path):
            head = read_range(path, 0, min(size, _HEAD_BYTES))
            if compression := None if framing_of(head) else compression_of(head):
                try:
                    with path.open("rb") as file:
                        head = inflated(file, compression).read1(_HEAD_BYTES)  # type: ignore[attr-defined]
                except DataError:
                    if compression in ("gzip", "zstd"):  # the others' marks are short enough to be text
                        raise
                    compression = None
        found, is_document = named or framing_of(head), False
        if found in (None, "jsonl", "lines"):
            encoding = _encoding_of(head, encoding)
            text = head.decode(encoding or "utf-8", "replace").removeprefix("\ufeff")  # the head may end in a character
            found = found or (None if _NEVER_TEXT.search(path.name) else _text_framing(text))
            is_document = not named and _is_document(path.name, text, found)
        return Shard(path, printable(path), size, version, found, compression, encoding, is_document) if found else None

    @property
    def newline(self) -> bytes:
        """The bytes that end a line in its encoding."""
        is_wide = self.encoding is not None and codecs.lookup(self.encoding).name in _WIDE
        return "\n".encode(self.encoding or "") if is_wide else b"\n"

    def sibling(self, path: Path) -> "Shard":
        """Return the shard of another file, which is taken to be of the same kind without being read."""
        size, version = version_of(path)
        return replace(self, path=path, name=printable(path), size=size, version=version)

    def fetched(self) -> "Shard":
        """Return the shard of its local copy if `local_copy` is set, or else this one."""
        wanted = isinstance(self.path, Url) and self.path.remote.local_copy
        return replace(self, path=self.path.local()) if wanted else self  # type: ignore[attr-defined]

    def open(self) -> BinaryIO:
        """Open the file as it is stored, without decompressing it."""
        return self.path.open("rb") if isinstance(self.path, Url) else self.path.open("rb", _BUFFER_BYTES)

    def records(
        self, config: ReaderConfig, skipping: bool = False, opener: Callable[[], BinaryIO] | None = None
    ) -> Iterator[tuple[Any, Cursor]]:
        """Yield each record with the cursor that says where it lies.

        With `skipping`, large payloads may be left out. An `opener` takes the place of `open`.
        """
        with self.cursor(config, skipping, opener) as cursor:
            for record in FRAMINGS[self.framing](cursor):
                yield record, cursor

    @contextlib.contextmanager
    def cursor(
        self, config: ReaderConfig, skipping: bool = False, opener: Callable[[], BinaryIO] | None = None
    ) -> Iterator[Cursor]:
        """Yield a cursor at the start of the file's inflated content. The block's errors say where it then stands."""
        with reading(self.name):
            file = (opener or self.open)()
        skips = skipping and not self.compression and not config.max_corrupt
        with file, located(cursor := Cursor(inflated(file, self.compression), self.name, config, skips)):
            yield cursor


@contextlib.contextmanager
def located(cursor: Cursor) -> Iterator[None]:
    """Name the cursor's current record in the block's `DataError`s, and its file in the faults of the disk."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{cursor.where()}: {error}") from error
    except OSError:
        with reading(cursor.name):
            raise
