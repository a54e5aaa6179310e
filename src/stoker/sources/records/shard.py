"""One file of records: what it is, and its records in order."""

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
from stoker.formats.framing import Cursor, Rules
from stoker.storage.files import printable, reading, version_of
from stoker.storage.remote import Url

FRAMINGS: dict[str, Callable[[Cursor], Iterator[Any]]] = {
    "tfrecord": framing.tfrecords,
    "recordio": framing.recordios,
    "webdataset": tar.samples,
    "jsonl": framing.filled_lines,
    "lines": framing.lines,
}
_NEVER_TEXT = re.compile(r"\.(zip|t(ar|gz)|tfrec\w*|rec\w*|pbr?|bin|parquet)(\.gz)?$", re.IGNORECASE)
_HEAD_BYTES, _BUFFER_BYTES = 4096, 64 << 10


def framing_of(head: bytes) -> str | None:
    """By its first bytes. A TFRecord file may begin as gzip does, so this is asked first."""
    if framing.is_tfrecord(head):
        return "tfrecord"
    return "recordio" if head.startswith(framing.MAGIC) else "webdataset" if tar.is_tar(head) else None


def _text_framing(head: bytes) -> str | None:
    text = head.decode("utf-8-sig", "replace")
    if not text or "\ufffd" in text[:-1] or any(c < " " and c not in "\t\n\r\f\x1b" for c in text):
        return None
    first, ended, _ = text.lstrip().partition("\n")
    if not first.startswith(("{", "[")):
        return "lines"
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(first)
        return "jsonl"
    return "lines" if ended else "jsonl"  # a first line that is longer than the head


@dataclass(frozen=True)
class Shard:
    path: Path
    name: str
    size: int
    version: str
    framing: str
    compression: str | None

    @staticmethod
    def at(path: Path, named: str | None = None) -> "Shard | None":
        """`named` is its framing, if the user has said."""
        size, version = version_of(path)
        with reading(path):
            if isinstance(path, Url):
                head = path.remote.read(path.text, 0, min(size, _HEAD_BYTES))
            else:
                with path.open("rb") as file:
                    head = file.read(_HEAD_BYTES)
            if compression := None if framing_of(head) else compression_of(head):
                try:
                    with path.open("rb") as file:
                        head = inflated(file, compression).read1(_HEAD_BYTES)  # type: ignore[attr-defined]
                except DataError:
                    if compression == "gzip":  # the others' marks are short enough to be text
                        raise
                    compression = None
        found = named or framing_of(head) or (None if _NEVER_TEXT.search(path.name) else _text_framing(head))
        return Shard(path, printable(path), size, version, found, compression) if found else None

    def sibling(self, path: Path) -> "Shard":
        """A file that is taken to be of the same kind."""
        size, version = version_of(path)
        return replace(self, path=path, name=printable(path), size=size, version=version)

    def fetched(self) -> "Shard":
        """Its local copy, if one was asked for."""
        wanted = isinstance(self.path, Url) and self.path.remote.local_copy
        return replace(self, path=self.path.local()) if wanted else self  # type: ignore[attr-defined]

    def open(self) -> BinaryIO:
        return self.path.open("rb") if isinstance(self.path, Url) else self.path.open("rb", _BUFFER_BYTES)

    def records(self, rules: Rules, skipping: bool = False) -> Iterator[tuple[Any, Cursor]]:
        """With `skipping`, large payloads may be left out."""
        with reading(self.name):
            file = self.open()
        with file:
            size = self.size if skipping and not self.compression and not rules.max_corrupt else None
            cursor = Cursor(inflated(file, self.compression), self.name, rules, size)
            with located(cursor):
                for record in FRAMINGS[self.framing](cursor):
                    yield record, cursor


@contextlib.contextmanager
def located(cursor: Cursor) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{cursor.where()}: {error}") from error
    except OSError:
        with reading(cursor.name):
            raise
