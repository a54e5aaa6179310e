"""The images of Parquet files. One row cannot be read without its whole row group, so a shuffle unpacks them."""

import bisect
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stoker.errors import DataError, StorageError
from stoker.formats.framing import check_size
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.encoded import EncodedImages
from stoker.sources.collection import row_name
from stoker.sources.parquet.arrow_files import ArrowFile, reporting_damage
from stoker.sources.parquet.in_place import RowReader
from stoker.storage.files import is_there, printable, reading
from stoker.storage.pieces import PerProcess, unpack_once
from stoker.storage.remote.client import Url

VERSION = 1


def _at(root: Path, path: str) -> Path:
    return root / path.replace("\\", "/").removeprefix("./")


def _root_of(table: ArrowFile, column: str, path: str, given: Path | None) -> Path:
    """Return the folder that the paths in a column start from, as one of them shows."""
    folder = table.path.parent
    roots = [given] if given else [folder, folder.parent, folder / "images", folder.parent / "images"]
    if (root := next((root for root in roots if is_there(_at(root, path))), None)) is None:
        raise DataError(
            f"The column {column!r} of {table.name} holds paths in place of images, and {path!r} is not in "
            f"{printable(roots[0])}. Say where they start with root= (--root), or name another column with image=."
        )
    return root


def _names_a_file(cell: Any) -> bool:
    """Whether a cell of Hugging Face's has only the path of an image that lies beside the table."""
    return isinstance(cell, dict) and cell.get("bytes") is None and bool(cell.get("path"))


class _Unpacked:
    """A file of one column's images, one after another, then where each ends, then the number of those ends."""

    def __init__(self, table: ArrowFile, column: str, limit: int, root: Path | None) -> None:
        self._path, self._column, self._limit, self._root = table.path, column, limit, root
        # The copy of a file's first column of images is named by the file alone.
        is_first = column == next((each.name for each in table.schema if holds_bytes_and_path(each.type)), None)
        self._target = table.cache_path(f".v{VERSION}", *([] if is_first and not root else [column, str(root)]))
        self._known_ends = PerProcess[list[Any]](list)

    def is_preferred(self) -> bool:
        """Whether there is a copy already, or else every epoch would fetch the file, whose server marks no versions."""
        path: Any = self._path
        is_unkept = isinstance(path, Url) and not (path.remote.local_copy or path.remote.details_in_use(path.text).mark)
        return is_unkept or self._target.exists()

    def ends(self) -> Any:
        """Return the end of each image in the copy, which is made when this is first asked for."""
        if not (known := self._known_ends.get()):
            known[:] = [self._ensure()]
        return known[0]

    def _ensure(self) -> Any:
        """Return the end of each image in the copy, which is made now if it is absent or cut off."""

        def write(out: BinaryIO) -> None:
            ends = np.cumsum([0, *map(out.write, self._images())], dtype="<i8")
            out.write(ends.tobytes() + len(ends).to_bytes(8, "little"))

        unpack_once(self._path, self._target, lambda: self._stored_ends() is not None, write)
        return self._stored_ends()

    def _stored_ends(self) -> Any:
        with contextlib.suppress(FileNotFoundError), self._target.open("rb") as file:
            size = file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
            if 0 < (count := int.from_bytes(file.read(), "little")) <= size // 8:
                start = file.seek(size - 8 * count)
                ends = np.frombuffer(file.read(8 * count), "<i8")
                return ends if ends[0] == 0 and ends[-1] == start and (np.diff(ends) >= 0).all() else None
        return None

    def _images(self) -> Iterator[bytes]:
        """Yield each row's image from the table, or from the file that it names. A missing one has no bytes."""
        table, root, first_lost, any_found = ArrowFile(self._path), None, None, False
        for cell in table.cells(self._column):
            image = cell.get("bytes") if isinstance(cell, dict) else cell
            if _names_a_file(cell):
                try:
                    root = root or _root_of(table, self._column, cell["path"], self._root)
                    with contextlib.suppress(FileNotFoundError):
                        image = _at(root, cell["path"]).read_bytes()
                except DataError as error:
                    first_lost = first_lost or error
            with reading(table.name):
                check_size(len(image or b""), self._limit, "an image")
            any_found |= bool(image)
            yield image or b""
        if first_lost and not any_found:
            raise first_lost

    def __getitem__(self, row: int) -> bytes:
        start, end = self.ends()[row : row + 2].tolist()
        for is_again in (False, True):
            if is_again and not np.array_equal(self._ensure(), self.ends()):  # the cache folder was purged meanwhile
                break
            try:
                with contextlib.suppress(FileNotFoundError), open(self._target, "rb", buffering=0) as images:
                    images.seek(start)
                    if len(image := images.read(end - start)) == end - start:
                        return image
            except OSError as error:
                raise StorageError(f"Reading {self._target} failed: {error.strerror}. Open the data again.") from error
        raise StorageError(f"{printable(self._path)} has changed since it was opened. Open the data again.")


class _Files:
    """The image files that one column names. They are read where they lie."""

    def __init__(self, table: ArrowFile, column: str, root: Path | None) -> None:
        self._paths = table.values(column)
        there = (path for path in self._paths if path)
        self.root = _root_of(table, column, first, root) if (first := next(there, None)) else table.path.parent

    def location(self, row: int) -> str:
        return str(_at(self.root, self._paths[row])) if self._paths[row] else ""

    def __getitem__(self, row: int) -> bytes:
        if not self._paths[row]:
            raise DataError("it names no image. Give it one, or remove it.")
        with reading(path := _at(self.root, self._paths[row])):
            return path.remote.contents(path.text) if isinstance(path, Url) else path.read_bytes()


def holds_bytes_and_path(kind: Any) -> bool:
    """Whether this Arrow type is the one that Hugging Face stores images and other files in."""
    return str(kind).startswith("struct<") and "bytes" in {field.name for field in kind}


class ImageBytes:
    """A column of several files, as the bytes of each row's image."""

    def __init__(self, tables: Sequence[ArrowFile], column: str, limit: int, root: Path | None) -> None:
        self._names = [table.name for table in tables]
        self._files = [
            _Files(table, column, root)
            if "string" in str(kind := table.schema.field(column).type) and not holds_bytes_and_path(kind)
            else _Unpacked(table, column, limit, root)
            for table in tables
        ]
        self._reader, self._limit = RowReader(tables, [column], may_unpack=False), limit
        self._paths, self.counts = [table.path for table in tables], self._reader.counts
        self._firsts = self._reader.firsts
        self._has_copy = PerProcess[dict[int, bool]](dict)
        # Images that lie beside the table are looked for now, so that a wrong root= shows at once.
        first = self._files[0]
        if isinstance(first, _Unpacked) and self.counts[0] and (first.is_preferred() or _names_a_file(self._cell(0))):
            first.ends()

    def _cell(self, index: int) -> Any:
        """Read a row's value where it lies."""
        batch, row, _ = self._reader.at(index)
        self._reader.pieces.count_served(1, 1)
        with reporting_damage(self._paths[self._reader.file_of(index)]):
            (cells := batch.slice(row, 1)).validate(full=True)
            return cells.column(0)[0].as_py()

    def __len__(self) -> int:
        return self._firsts[-1]

    def name(self, index: int) -> str:
        """Name a row, for a message."""
        return row_name("row", self._names, self._firsts, index)

    def are_remote_files(self) -> bool:
        """Whether the tables name their images, and those lie at URLs."""
        return all(isinstance(file, _Files) and isinstance(file.root, Url) for file in self._files)

    def location(self, index: int) -> str:
        """Return the path or URL of the file that a row names, or nothing if it names none."""
        file = bisect.bisect_right(self._firsts, index) - 1
        return files.location(index - self._firsts[file]) if isinstance(files := self._files[file], _Files) else ""

    def __getitem__(self, index: int) -> bytes:
        file = bisect.bisect_right(self._firsts, index) - 1
        images, has_copy = self._files[file], self._has_copy.get()
        if isinstance(images, _Unpacked) and not self._reader.pieces.is_scattered:
            if file not in has_copy:
                has_copy[file] = images.is_preferred()
            if not has_copy[file] and not _names_a_file(cell := self._cell(index)):
                image = (cell.get("bytes") if isinstance(cell, dict) else cell) or b""
                check_size(len(image), self._limit, "an image")
                return image
            has_copy[file] = True
        return images[index - self._firsts[file]]


class ParquetImages(EncodedImages):
    """The column of images that samples are decoded from."""

    def __init__(self, images: ImageBytes, decoding: Decoding) -> None:
        self._images, self.decoding = images, decoding

    def __len__(self) -> int:
        return len(self._images)

    def encoded(self, index: int) -> bytes:
        return self._images[index]
