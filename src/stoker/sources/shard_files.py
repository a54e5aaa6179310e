"""Which files are shards of records or Parquet, and the dataset that they make."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stoker.errors import DataError, warn
from stoker.formats.framing import ReaderConfig
from stoker.formats.tar import KEY
from stoker.sources.collection import Collection, Usage
from stoker.sources.layout import is_image
from stoker.sources.options import Options
from stoker.sources.parquet import parquet_files
from stoker.sources.records import cards
from stoker.sources.records.index import SUFFIX
from stoker.sources.records.missing import series_of
from stoker.sources.records.names import split_word_in
from stoker.sources.records.recipe import common_description, first_records
from stoker.sources.records.shard import FRAMINGS, Shard
from stoker.sources.records.sidecars import DESCRIPTION, description_beside
from stoker.sources.records.splitting import Division, divide, some_of, splits_of_matches
from stoker.sources.shard_sources import recipe_of
from stoker.storage.files import printable, version_of, walk
from stoker.storage.remote.client import Url
from stoker.storage.remote.urls import below

FORMATS = [*FRAMINGS, "mxnet"]
NAMED_AS_SHARD = re.compile(r"\.(tfrecords?|rec|recordio|pbr|parquet|arrow)\b|\d-of-\d|\d\.tar\b", re.IGNORECASE)
_TEXT = "jsonl", "lines"
_SIDECAR = re.compile(
    rf"({SUFFIX}|\.idx|\.lst|\.md|\.py|\.ya?ml|\.crc|_stats\.json|\.labels\.txt)$"
    r"|^(readme|licen[cs]e|_success)(\.\w{1,3})?$|^(stoker|dataset_(infos?|dict)|features|state|_info|sizes)\.json$",
    re.IGNORECASE,
)
_TABLE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|arrow)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_NAMED_AS_LABELS = re.compile(r"label|annot|caption|meta|target|\.[ct]sv|\.jsonl", re.IGNORECASE)


def shards_among(paths: Sequence[Path], options: Options, named: bool) -> list[Shard]:
    """Return the shards among files that were `named` one by one, or that a pattern matched."""
    shards, tables = _shards_and_tables(paths, options, named)
    if tables and not shards:
        raise DataError(
            f"{tables[0].name} is a table or a JSON document, and names no images. Say which column does with image= "
            '(--image), pass format="lines" for its lines of text, or read it yourself for stoker.source.'
        )
    if shards and options.format is None and _is_web_page(shards[0]):
        raise DataError(
            f"{shards[0].name} gives a web page, not data. Use the address that downloads the file, end that of a "
            'folder with "/", or pass format="lines" for the lines of the page.'
        )
    if shards and not named:
        _usage_of_rest(paths, [shard.path for shard in shards], options)
    return shards


def _is_web_page(shard: Shard) -> bool:
    if shard.framing != "lines" or not isinstance(shard.path, Url):
        return False
    return bool(
        re.match(rb"\s*<(!doctype html|html)", b"".join(first_records(shard, ReaderConfig(), 3)), re.IGNORECASE)
    )


def _shards_and_tables(paths: Sequence[Path], options: Options, named: bool) -> tuple[list[Shard], list[Shard]]:
    """Return the shards among the files, and the tables and JSON documents that would pass for shards.

    Unless the files were `named`, text counts only where nothing else is found, and sidecars and tables never do.
    """
    framing = "recordio" if options.format == "mxnet" else options.format
    found: dict[Path, Shard | None] = {}
    by_pattern: dict[str, Shard | None] = {}
    tables = []
    for path in (path for path in paths if named or _may_be_shard(path, framing)):
        like = by_pattern.get(_pattern(path))
        # A look at each remote file would take a request.
        shard = like.sibling(path) if like and isinstance(path, Url) else Shard.at(path, framing, options.encoding)
        if shard and not framing and _is_plain_archive(shard, first=not any(by_pattern.values())):
            continue
        if shard and shard.is_document and not (named or framing or options.raw):
            tables.append(shard)
        else:
            found[path], by_pattern[_pattern(path)] = shard, like or shard
    kinds = {shard.framing for shard in found.values() if shard}
    best = kinds if named else kinds - set(_TEXT) or kinds & {"jsonl"} or kinds
    related = {
        key: shard for shard in found.values() if shard and shard.framing in best for key in _series_keys(shard.path)
    }
    shards = []
    for path, shard in found.items():
        if shard and shard.framing in best:
            shards.append(shard)
        elif like := next(
            filter(None, map(related.get, _series_keys(path))), None
        ):  # damaged at its start: to be reported
            shards.append(like.sibling(path))
    return shards, tables


def is_note(path: Path) -> bool:
    """Whether a file is named as a note on the data, such as a README or an index."""
    return bool(_SIDECAR.search(path.name))


def _may_be_shard(path: Path, framing: str | None) -> bool:
    is_json = path.suffix.lower() == ".json" and framing != "jsonl"
    return not (is_json or _SIDECAR.search(path.name) or is_image(path.name)) and version_of(path)[0] > 0


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "", path.name)


def _series_keys(path: Path) -> list[str]:
    return [_pattern(path), *[path.suffix] * (path.suffix not in ("", ".gz", ".txt"))]


def _is_plain_archive(shard: Shard, first: bool) -> bool:
    """Whether a tar holds class folders or CIFAR's batches, which would pass for samples without labels."""
    if shard.framing != "webdataset" or not first:
        return False
    samples = list(first_records(shard, ReaderConfig(), 3))
    names = [f"{sample[KEY]}.{name}" for sample in samples for name in sample if name != KEY]
    in_folders = len(names) == len(samples) and any("/" in name.removeprefix("./") for name in names)
    return in_folders and any(is_image(name) or "batch" in name for name in names)


def files_under(folder: Path) -> list[Path]:
    """Return every file beneath a folder."""
    return [folder / below(folder, parent) / name for parent, names in walk(folder) for name in names]


def find_in_folder(path: Path, options: Options) -> Collection | None:
    """Return the dataset of a folder's Parquet files or shards. Parquet goes first, unless it holds no images."""
    if options.format not in (None, "parquet", *FORMATS):
        return None
    files, is_open = files_under(path), options.format is None
    attributes = _dolma_attributes(path, files)
    files = [file for file in files if file not in attributes]
    tables = [file for file in files if options.format in (None, "parquet") and parquet_files.has_table_suffix(file)]
    tables = cards.without_caches([file for file in tables if not is_open or not parquet_files.is_shard_metadata(file)])
    rest = [file for file in files if not parquet_files.has_table_suffix(file) and options.format != "parquet"]
    if not tables or (is_open and rest and not parquet_files.has_images(tables, options)):
        shards = _shards_and_tables(rest, options, named=False)[0]
        if shards and not (shards[0].framing == "lines" and is_open):
            common_description(shards)
            usage, splits, unused = _divided(path, files, [shard.path for shard in shards], options)
            usage += (
                [Usage(some_of(sorted(attributes)), False, "Dolma's scores of the documents")] if attributes else []
            )
            return collection_of(printable(path), shards, splits, options, usage, unused)
    if not tables:
        return None
    usage, splits, _ = _divided(path, files, tables, options)
    return parquet_files.of_splits(printable(path), splits, options, usage)


def _dolma_attributes(folder: Path, files: list[Path]) -> set[Path]:
    """Return the files under `attributes/` that are named as one under the `documents/` beside it."""
    places = {file: "/" + str(file)[len(str(folder)) + 1 :] for file in files if ".json" in file.name}
    documents = {(at.partition("/documents/")[0], file.name) for file, at in places.items() if "/documents/" in at}
    return {file for file, at in places.items() if (at.partition("/attributes/")[0], file.name) in documents}


def _divided(
    folder: Path, files: list[Path], paths: list[Path], options: Options
) -> tuple[list[Usage], dict[str, list[Path]], list[str]]:
    """Return the usage of a folder's files, the shards of each split, and the unused files that may hold labels."""
    packed = as_packed(folder, paths) if folder / DESCRIPTION in files else None
    division = packed or cards.declared(folder, paths, set(files)) or divide(folder, paths)
    usage = division.report()
    division.check_shards()
    unused, tables = _usage_of_rest(files, paths, options)
    return usage + unused, division.splits, tables


def as_packed(folder: Path, paths: list[Path]) -> Division | None:
    """Return the splits that `stoker pack` wrote, if the folder holds no other shards."""
    splits = description_beside(folder / DESCRIPTION).splits
    split_of = {folder / name: split for split, names in splits.items() for name in names}
    if not all(path in split_of for path in paths):
        return None
    found = {split: [path for path in paths if split_of[path] == split] for split in splits}
    return Division({split: own for split, own in found.items() if own})


def _usage_of_rest(files: Sequence[Path], shards: Sequence[Path], options: Options) -> tuple[list[Usage], list[str]]:
    """Return the usage of the files that are no shards, and those of them that may hold labels.

    The user is warned of those that look like more of the data, unless `format` has settled which kind is meant.
    """
    used, stems = set(shards), {(path.parent, path.name.partition(".")[0]) for path in shards}
    reasons: dict[tuple[str, str], list[Path]] = {}
    more, tables = [], []
    for path in (path for path in files if path not in used):
        why = "not a shard of the kind that is opened"
        if _SIDECAR.search(path.name) or (path.suffix == ".arrow" and path.name.startswith("cache-")):
            why = "a note on the shards"
        elif is_image(path.name):
            why = "an image file beside the shards"
        elif not version_of(path)[0]:
            why = "empty"
        elif (path.parent, path.name.partition(".")[0]) in stems and _TABLE.search(path.name):
            why = "a table about the shard of the same name"
            tables += [] if parquet_files.is_shard_metadata(path) else [printable(path)]
        elif _is_named_as_part(path, shards[0]):
            more.append(path)
        elif _TABLE.search(path.name) and _NAMED_AS_LABELS.search(path.name):
            tables.append(printable(path))
        kind = path.suffix if is_image(path.name) else series_of(path.name)
        reasons.setdefault((why, kind), []).append(path)
    if more and options.format is None:
        warn(
            f"{some_of(more)}: left out, being of another kind than {printable(shards[0])}. Say which kind you want "
            "with format= (--format), or open each by a pattern."
        )
    return [Usage(some_of(paths), False, why) for (why, _), paths in reasons.items()], tables


def _is_named_as_part(path: Path, shard: Path) -> bool:
    """Whether a file is named as a shard, as JSON Lines or as the JSON of a split, and not as a table of labels."""
    stem = path.name.partition(".")[0]
    if _TABLE.search(path.name) and _NAMED_AS_LABELS.search(stem):
        return False
    is_alike = split_word_in(stem) or series_of(stem) == series_of(shard.name.partition(".")[0])
    return bool(NAMED_AS_SHARD.search(path.name) or ".jsonl" in path.name or (is_alike and ".json" in path.name))


def collection_of(
    location: str,
    shards: list[Shard],
    paths: dict[str, list[Path]],
    options: Options,
    usage: list[Usage],
    tables: Sequence[str] = (),
) -> Collection:
    """Return the dataset of these shards. `paths` has those of each split."""
    shard_at = {shard.path: shard for shard in shards}
    splits = {split: [shard_at[path] for path in own] for split, own in paths.items()}
    loaders = {split: partial(recipe_of, split, splits, options, tables) for split in splits}
    return Collection(location, dict(loaders), is_records=True, usage=usage)


def from_shards(shards: list[Shard], options: Options, by_pattern: bool, written: Sequence[str] = ()) -> Collection:
    """Return the dataset in shards that were listed or matched. `written` has the locations as the user gave them."""
    splits, usage = splits_of_matches([shard.path for shard in shards], by_pattern, written)
    return collection_of(shards[0].name, shards, splits, options, usage)
