"""Which files are plain text, and the splits that their folders and names make."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stoker.errors import DataError, warn
from stoker.sources import shard_files
from stoker.sources.collection import Collection, Usage, name_splits, split_named, split_order
from stoker.sources.locations import expand
from stoker.sources.options import Options
from stoker.sources.records import cards
from stoker.sources.records.names import split_word_in
from stoker.sources.records.recipe import SAMPLE_BY_ADVICE, first_records
from stoker.sources.records.shard import Shard
from stoker.sources.records.splitting import Division, divide, some_of
from stoker.storage.files import printable, version_of
from stoker.storage.remote.client import Url
from stoker.storage.remote.urls import common_folder

NAMED_AS_TEXT = re.compile(r"\.te?xt(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)


def find(locations: Sequence[str], options: Options) -> Collection:
    """Return the dataset of the text at these locations, for a user who has said what a sample is."""
    whole, shards = Division(), list[Shard]()
    for location in locations:
        paths, by_pattern = expand(location, options.remote)
        files = [path for path in paths if not path.is_dir()]
        parts = [Division({"train": files})] if files else []
        if files and by_pattern:
            parts = [_by_names(common_folder(files), files, options)]
        # A pattern with ** matches the folders of its files too.
        parts += [_of_folder(path, options) for path in paths if path.is_dir() and not (files and by_pattern)]
        for part in parts:
            for split, own in part.splits.items():
                whole.splits.setdefault(split if len(part.splits) > 1 else "train", []).extend(own)
                shards += _shards(own, options)
            whole.left_out += part.left_out
            whole.warnings += part.warnings
    return shard_files.collection_of(printable(locations[0]), shards, whole.splits, options, whole.report())


def find_in_folder(folder: Path, options: Options) -> Collection | None:
    """Return the dataset of a folder that holds several text files and nothing else, or JSON Lines named `.json`."""
    if options.format is not None or not folder.is_dir():
        return None
    files = [file for file in shard_files.files_under(folder) if not shard_files.is_note(file)]
    if len(files) > 1 and all(NAMED_AS_TEXT.search(file.name) for file in files):
        warn(f"{printable(folder)} holds text files, and each line is taken for a sample. {SAMPLE_BY_ADVICE}")
        return find([str(folder)], replace(options, sample_by="line"))
    if files and all(file.suffix.lower() == ".json" for file in files) and _is_json_lines(files[0], options):
        return shard_files.find_in_folder(folder, replace(options, format="jsonl"))
    return None


def _is_json_lines(path: Path, options: Options) -> bool:
    shard = Shard.at(path, None, options.encoding)
    if shard is None or shard.framing != "jsonl" or shard.is_document:
        return False
    return len(list(first_records(shard, replace(options.reader, newline=shard.newline), 2))) == 2


def _of_folder(folder: Path, options: Options) -> Division:
    """Divide a folder's `.txt` files, or if it has none, all of its files that are text."""
    every = shard_files.files_under(folder)
    files = [file for file in every if not shard_files.is_note(file) and version_of(file)[0]]
    texts = [file for file in files if NAMED_AS_TEXT.search(file.name)] or [
        file for file in files if (shard := Shard.at(file, None, options.encoding)) and shard.framing == "lines"
    ]
    if not texts:
        raise DataError(f"{printable(folder)} holds no text files. Name them by a pattern, or leave sample_by out.")
    division = cards.declared(folder, texts, set(every)) or _by_names(str(folder), texts, options)
    if rest := sorted(set(every) - set(texts)):
        division.left_out.append(Usage(some_of(rest), False, "empty, a note, or not named as text"))
    return division


def _by_names(folder: str, paths: list[Path], options: Options) -> Division:
    """Divide files by their first folder, or as shards if all are named after splits.

    One word of a title, as in `the-last-train.txt`, makes no split.
    """
    firsts = [str(path)[len(folder) + 1 :].partition("/")[0].partition(".")[0] for path in paths]
    if any(map(split_named, firsts)) and options.sample_by == "document":
        split_of, splits = name_splits(firsts), dict[str, list[Path]]()
        for first, path in zip(firsts, paths, strict=True):
            splits.setdefault(split_of[first], []).append(path)
        return Division(dict(sorted(splits.items(), key=lambda pair: split_order(pair[0]))))
    are_shards = all(any(map(split_word_in, str(path)[len(folder) + 1 :].split("/"))) for path in paths)
    if not (are_shards or any(map(split_named, firsts))):
        return Division({"train": paths})
    return divide(folder, paths)


def _shards(paths: list[Path], options: Options) -> list[Shard]:
    """Return the shard of each file. A look at each remote file would take a request, so one speaks for its suffix."""
    shards, first_of = list[Shard](), dict[str, Shard]()
    for path in paths:
        like = first_of.get(path.suffix) if isinstance(path, Url) else None
        shard = like.sibling(path) if like else Shard.at(path, "lines", options.encoding)
        assert shard is not None
        shards.append(shard)
        first_of.setdefault(path.suffix, shard)
    return shards
