"""A table of image paths and labels: CSV, or JSON Lines."""

import csv
import io
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.sources import Column, Columns
from stoker.errors import DataError
from stoker.formats.decoding import Decoding
from stoker.sources.class_names import label_map
from stoker.sources.collection import Collection, split_named
from stoker.sources.folder_layout import is_image
from stoker.sources.folders import ImageFiles
from stoker.storage.file_list import FileList
from stoker.storage.files import is_there, printable, reading
from stoker.storage.remote import Remote, shown

_LABELS = "label", "labels", "class", "classname", "category", "target", "classid", "labelid", "y"
_PATHS = "image", "imagepath", "img", "path", "filepath", "file", "filename", "sourceref", "url"
_PROSE = "text", "caption", "prompt", "content", "message", "title", "description"
_SPLITS = "split", "set", "subset", "partition"
_HEAD_BYTES, _FIRST_ROWS = 64 << 10, 12
_IMAGE_FOLDERS = "", "images"
Row = tuple[int, dict[Any, Any]]  # its line, and its values by column


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).lower()))


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and is_image(shown(value.strip()))


def _path_column(first: dict[Any, Any]) -> Any:
    """Prose that ends in a file's name is no path."""
    columns = [name for name, value in first.items() if _is_path(value) and name not in _PROSE]
    if len(columns) > 1 and not any(name in _PATHS for name in columns):
        raise DataError(f"any of the columns {columns[:5]} could hold the images. Name that one image.")
    return next((name for name in (*_PATHS, *columns) if name in columns), None)


def _text(data: bytes) -> str:
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:  # as Excel saves it, unless the head merely ends inside a character
        return data.decode("cp1252" if error.end < len(data) else "utf-8-sig", "replace")


def _json_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, {_plain(name): value for name, value in json.loads(line).items()}
            except (ValueError, AttributeError, RecursionError) as error:
                raise DataError(f"line {number} is not a JSON object ({error}). Mend or remove it.") from None


def _csv_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The header is the last row before the first that names an image; what comes before it is a title."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = ((reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))
        header: list[str] = []
        early: list[tuple[int, list[str]]] = []
        for number, cells in islice(rows, _FIRST_ROWS):
            if any(map(_is_path, cells)):
                names = [_plain(name) or n for n, name in enumerate(header)] if len(header) >= len(cells) else []
                for line, row in chain(early, [(number, cells)], rows):
                    yield line, dict(zip(names or range(len(row)), row, strict=False))
                return
            if any(_plain(name) in (*_PATHS, *_LABELS) for name in header) and len(header) == len(cells):
                early.append((number, cells))  # a file without an extension
            else:
                header = cells
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} is not CSV ({error}). Check its quotes.") from None


def _rows(text: str) -> Iterator[Row]:
    if text.lstrip()[:1] == "{":
        return _json_rows(text)

    def columns(delimiter: str) -> int:
        try:
            row = next(_csv_rows(text[:_HEAD_BYTES], delimiter), (0, {}))[1]
        except DataError:
            return 0
        return len(row) if delimiter != " " or len(row) != 2 or str(row.get(1)).isdecimal() else 0

    best = max(",;\t|", key=columns)
    return _csv_rows(text, best if columns(best) or not columns(" ") else " ")


def find(path: Path, decoding: Decoding, remote: Remote) -> Collection | None:
    if not path.is_file():
        return None
    with reading(path):
        with path.open("rb") as file:
            head = _text(file.read(_HEAD_BYTES))
        try:
            rows = [row for _, row in islice(_rows(head), 1 if head.lstrip()[:1] == "{" else _FIRST_ROWS)]
            first = next((row for row in rows if any(map(_is_path, row.values()))), {}) if "\0" not in head else {}
        except DataError:
            return None
        if (source := _path_column(first)) is None:
            _refuse_without_images(path, head)
            return None
        return _collection(path, _rows(_text(path.read_bytes())), first, source, decoding, remote)


def _refuse_without_images(path: Path, head: str) -> None:
    """A table with a column of images would otherwise pass for lines of text."""
    header = re.split(r"[,;\t|]", head.lstrip().partition("\n")[0]) if path.suffix.lower() in (".csv", ".tsv") else []
    if column := next(
        (name.strip(' "\r') for name in header if _plain(name) in (*_PATHS, "imageid", "imagename")), None
    ):
        raise DataError(
            f"its column {column!r} names no image in the first {_FIRST_ROWS} rows. Give each file's name with its "
            'extension, or use format="lines" (--format lines) for the text.'
        )


def _label_column(first: dict[Any, Any], source: Any, split: Any) -> Any:
    if named := next((name for name in _LABELS if name in first), None):
        return named
    others = [
        name for name in first if name not in (source, split, "id", "index") and not str(name).endswith("metadata")
    ]
    others = [name for name in others if isinstance(name, str) or isinstance(source, int)]
    if len(others) > 1:
        raise DataError(f"any of the columns {others[:5]} could hold the labels. Name that one label.")
    return others[0] if others else None


def _collection(
    path: Path, rows: Iterable[Row], first: dict[Any, Any], source: Any, decoding: Decoding, remote: Remote
) -> Collection:
    split_column = next((name for name in _SPLITS if name in first), None)
    label_column = _label_column(first, source, split_column)
    root, moved = _root(path, first[source]), _moved_from(path, first[source])
    found: dict[str, tuple[FileList, list[str]]] = {}
    for line, row in rows:
        split = split_named(str(row.get(split_column))) if split_column else "train"
        label = re.sub(r"^(\d+)\.0*$", r"\1", unicodedata.normalize("NFC", str(row.get(label_column, ""))).strip())
        if label_column is None and any(name in row for name in _LABELS):
            raise DataError(f"line {line} has a label, and the first has none. Give every line one.")
        if not isinstance(row.get(source), str) or not row[source]:
            raise DataError(f"line {line} names no image. Mend or remove it.")
        if split is None:
            raise DataError(f"line {line} has the split {row.get(split_column)!r}. Make it train, val or test.")
        if label_column is not None and (not label or isinstance(row[label_column], list | dict | None)):
            raise DataError(f"line {line} has no single label. Give it one, or remove it.")
        files, labels = found.setdefault(split, (FileList(), []))
        files.append(_located(root, row[source], moved))
        labels.append(label)
    names = {label for _, labels in found.values() for label in labels}
    _warn_of_lookalikes(path, names)
    classes, label_of = (None, {}) if label_column is None else label_map(names, None)

    def columns(files: FileList, labels: list[str]) -> Columns:
        fields: dict[str, Column] = {"image": ImageFiles(files, decoding, remote)}
        if classes is not None:
            fields["label"] = np.array([label_of[label] for label in labels], np.int64)
        return Columns(fields, classes, files.name)

    return Collection(
        printable(path), {split: partial(columns, *lists) for split, lists in found.items()}, layout="manifest"
    )


def _warn_of_lookalikes(path: Path, names: set[str]) -> None:
    """They stay apart, since "a" and "A" may well be two classes."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            message = "%s has the labels %r and %r, which count as two classes."
            logging.getLogger("stoker").warning(message, printable(path), other, name)
            return


def _moved_from(manifest: Path, first: str) -> tuple[str, str]:
    """For paths with a drive, from another machine: their start, and the manifest's folder that stands for it."""
    parts = first.strip().replace("\\", "/").split("/")
    if re.fullmatch(r"[A-Za-z]:", parts[0]) and not os.path.exists(first.strip()):
        for kept in range(1, len(parts)):
            if is_there(manifest.parent / "/".join(parts[kept:])):
                return "/".join(parts[:kept]) + "/", f"{manifest.parent}/"
    return "", ""


def _located(root: Path, name: str, moved: tuple[str, str]) -> str:
    name = name.strip()
    if "://" in name:
        return name
    if "\0" in name:
        raise DataError(f"the path {name!r:.100} holds a zero byte. Mend or remove its line.")
    name = name.replace("\\", "/").removeprefix("./")
    if moved[0] and name.lower().startswith(moved[0].lower()):
        return moved[1] + name[len(moved[0]) :]
    return name if os.path.isabs(name) else f"{root}/{name}"


def _root(manifest: Path, first: str) -> Path:
    """Paths start from the manifest's folder, or from one beside it that is named images or as the manifest is."""
    folders = [
        manifest.parent / name if name else manifest.parent
        for name in (*_IMAGE_FOLDERS, manifest.name.partition(".")[0])
    ]
    relative = first.strip().replace("\\", "/").removeprefix("./")
    return folders[0] if "://" in first else next((each for each in folders if is_there(each / relative)), folders[0])
