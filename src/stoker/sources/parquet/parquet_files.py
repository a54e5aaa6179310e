"""Parquet and Arrow files as a dataset: images with labels and further columns, or else rows with any columns."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.source import Column
from stoker.data.spec.recipe import Recipe
from stoker.data.spec.sources import Columns, wrap
from stoker.errors import DataError, StokerError, UsageError, warn
from stoker.formats.images.decoding import Decoding
from stoker.sources.collection import SPLITS, Collection, Usage, warn_of_split_field
from stoker.sources.image_files import RemoteImages
from stoker.sources.options import Options
from stoker.sources.parquet.arrow_files import ArrowFile
from stoker.sources.parquet.columns import Header
from stoker.sources.parquet.images import ImageBytes, ParquetImages
from stoker.sources.parquet.labels import labels_of
from stoker.sources.parquet.rows import TableRows, chosen_columns
from stoker.sources.records.cards import without_caches
from stoker.sources.records.sources import map_shards
from stoker.sources.records.splitting import divide, splits_of_matches
from stoker.storage.files import files_in, is_there, printable, reading

Splits = dict[str, list[Path]]


def has_table_suffix(path: Path) -> bool:
    """Whether a file is named as Parquet or Arrow."""
    return path.suffix.lower() in (".parquet", ".arrow")


def is_shard_metadata(path: Path) -> bool:
    """Whether this is the table of addresses and captions that img2dataset writes beside each shard."""
    numbered = re.fullmatch(r"(\d+)\.parquet", path.name)
    return bool(numbered and any(is_there(path.with_name(numbered[1] + ending)) for ending in (".tar", ".tfrecord")))


def is_parquet(path: Path) -> bool:
    """Whether the file is a table of samples, in Parquet or Arrow."""
    if has_table_suffix(path):
        return not is_shard_metadata(path)
    with reading(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


def has_images(paths: Sequence[Path], options: Options) -> bool:
    """Whether the first or the last of these files has a column of encoded images, or the one that `image=` names."""
    headers = (Header(ArrowFile(path)) for path in dict.fromkeys([paths[0], paths[-1]]))
    return any(options.image in each.names or any(map(each.holds_files, each.images)) for each in headers)


def from_files(paths: list[Path], options: Options, by_pattern: bool, written: Sequence[str] = ()) -> Collection:
    """Return the dataset in files that were listed or matched. `written` has the locations as the user gave them."""
    paths = (without_caches(paths) if by_pattern else None) or paths
    splits, usage = splits_of_matches(paths, by_pattern, written)
    return of_splits(printable(paths[0]), splits, options, usage, partial(_splits_around, paths))


def _splits_around(paths: list[Path]) -> Splits:
    """Return all splits in the folder of these files, if its names plainly make them part of one dataset."""
    folder = paths[0].parent
    with contextlib.suppress(StokerError):  # object storage may refuse to list
        if set(paths) < set(files := list(filter(has_table_suffix, files_in(folder)))):
            division = divide(folder, files)
            if not division.warnings and sum(split in SPLITS for split in division.splits) > 1:
                return division.splits
    return {}


def of_splits(
    location: str, splits: Splits, options: Options, usage: list[Usage], around: Callable[[], Splits] = dict
) -> Collection:
    """Return the dataset of these files. `around` finds others that were not opened, but whose classes count too."""
    tables = _Tables(splits, options, usage, around)
    return Collection(location, {split: partial(tables.load, split) for split in splits}, layout="parquet", usage=usage)


class _Tables:
    """The files of all splits, which share their choice of columns and their classes."""

    def __init__(self, splits: Splits, options: Options, usage: list[Usage], around: Callable[[], Splits]) -> None:
        self._splits, self._options, self._usage, self._around = splits, options, usage, around
        self._header = cache(lambda path: Header(ArrowFile(path)))

    def load(self, split: str) -> Columns | Recipe:
        """Choose the columns, and return the source of one split."""
        options, headers, warnings = self._options, map_shards(self._header, self._splits[split]), list[str]()
        if options.any_columns and (options.decoding is None or (options.image is None and not headers[0].images)):
            return Recipe(self._rows(split, headers))
        image = headers[0].image(options, warnings)
        kept = [headers[0].named(column, "columns") for column in options.columns]
        labels = self._label_columns(split, image, kept, warnings)
        for header in headers[1:]:
            if lacking := [name for name in (image, *labels, *kept) if name not in header.names]:
                raise DataError(
                    f"{header.file.name} has no column {lacking[0]!r}, as {headers[0].file.name} does. "
                    "Open the files that belong together by a pattern."
                )
            if not labels and options.label is None and (own := header.labels(image, kept, options, [])):
                raise DataError(
                    f"{header.file.name} has labels in {own[0]!r}, and {headers[0].file.name} has none. "
                    "Open the files that belong together by a pattern, or pass label=()."
                )
        images, classes = self._bytes(headers, image), None
        columns: dict[str, Column] = {IMAGE: ParquetImages(images, options.decoding or Decoding())}
        if labels:
            # Numbers mean the same in every file, while the number of a text depends on all the others.
            splits = (self._around() if headers[0].holds_text(labels[0]) else None) or self._splits
            every = self._labelled(labels, splits)
            columns["label"], classes = labels_of(labels, headers, images.counts, every, options)
        for name in kept:
            if name in columns:
                raise UsageError(f"columns= cannot keep {name!r}, since the sample's own {name} has that name.")
            columns[name] = self._kept(headers, name, images.counts)
        for warning in warnings:
            warn(warning)
        roles = dict.fromkeys(kept, "kept") | dict.fromkeys(labels, "the label") | {image: "the image"}
        shared = [name for name in headers[0].names if name not in roles and all(name in h.names for h in headers)]
        warn_of_split_field(headers[0].file.name, shared, lambda name: [v for h in headers for v in h.values(name, 1)])
        for name in headers[0].names:
            line = Usage(f"column {name!r}", name in roles, roles.get(name, "columns= would keep it"))
            self._usage += [line] * (line not in self._usage)
        if images.are_remote_files():
            return RemoteImages(columns, classes, images.name, images.location, options.remote)
        return Columns(columns, classes, images.name)

    def _rows(self, split: str, headers: list[Header]) -> TableRows:
        """Return the source of files without images. No column is taken for the label unless `label=` names it."""
        options, first, warnings = self._options, headers[0], list[str]()
        kept = [first.named(column, "columns") for column in options.columns]
        labels = self._label_columns(split, "", kept, warnings) if options.label_columns else []
        names = chosen_columns(first, kept, labels, options.schema)
        source = TableRows(headers, names, options.schema)
        if labels:
            every = self._labelled(labels, (self._around() if first.holds_text(labels[0]) else None) or self._splits)
            source.label, classes = labels_of(labels, headers, source.counts, every, options)
            source.classes = None if classes is None else tuple(classes)
        wider = (header for header in headers if not kept and set(header.names) - set(first.names))
        for header in islice(wider, 1):
            warnings.append(
                f"{header.file.name} has the columns {sorted(set(header.names) - set(first.names))[:8]}, which "
                f"{first.file.name} lacks, and so they are left out. Choose the columns with columns= (--column)."
            )
        for warning in warnings:
            warn(warning)
        roles = dict.fromkeys(names, "a field") | dict.fromkeys(labels, "the label")
        for name in first.names:
            line = Usage(f"column {name!r}", name in roles, roles.get(name, "not named in columns="))
            self._usage += [line] * (line not in self._usage)
        return source

    def _label_columns(self, split: str, image: str, kept: list[str], warnings: list[str]) -> list[str]:
        """Return a split's label columns. It may lack those that `label=` names, if another split has them."""
        header = self._header(self._splits[split][0])
        try:
            return header.labels(image, kept, self._options, warnings)
        except UsageError:
            names = list(map(str, self._options.label_columns))
            if not self._labelled(names, self._splits):
                raise
        warnings.append(
            f"{header.file.name} lacks {names}, which other splits have, and so has no labels. Pass label=()."
        )
        return []

    def _labelled(self, labels: list[str], splits: Splits) -> list[Header]:
        """Return the files that have these columns, in the order of the splits."""
        found = []
        for name, paths in splits.items():
            try:
                headers = list(map(self._header, paths))
            except DataError as error:
                warn(f"{error} Until then the classes of the {name} split are not counted.")
                continue
            found += [header for header in headers if set(labels) <= set(header.names)]
        return found

    def _bytes(self, headers: list[Header], name: str) -> ImageBytes:
        files, options = [header.file for header in headers], self._options
        return ImageBytes(files, name, options.reader.max_record_bytes, options.root)

    def _kept(self, headers: list[Header], name: str, counts: list[int]) -> Column:
        if headers[0].holds_files(name):
            return self._bytes(headers, name)
        values = [value for header, count in zip(headers, counts, strict=True) for value in header.values(name, count)]
        if all(type(value) in (int, float, bool) for value in values):
            return np.array(values)
        return wrap({name: values}, True).columns[name]  # type: ignore[union-attr, no-any-return]
