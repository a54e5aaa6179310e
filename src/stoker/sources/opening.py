"""`stoker.open`: from paths, patterns and names to a `Dataset`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stoker.data.dataset import Dataset, concat
from stoker.data.spec.arguments import one_of, whole_number
from stoker.data.spec.recipe import Recipe
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, UsageError, warn
from stoker.formats.framing import MAX_RECORD_BYTES, ReaderConfig
from stoker.sources import named, shard_files, text_files, zips
from stoker.sources.annotated import finding as annotated
from stoker.sources.annotated.annotations import TASKS
from stoker.sources.arguments import remote_of, with_columns, with_sample_by
from stoker.sources.collection import SPLITS, Collection, name_splits, split_named
from stoker.sources.folders import image_folders
from stoker.sources.layout import is_image_file
from stoker.sources.locations import expand
from stoker.sources.options import Options
from stoker.sources.parquet import parquet_files
from stoker.sources.recognition import IMAGE_FORMATS, recognise, why_not
from stoker.sources.records.index import SUFFIX as INDEX_SUFFIX
from stoker.sources.records.parsing import decoding_of, schema_of
from stoker.sources.records.shard import Shard
from stoker.sources.tables import finding as tables
from stoker.sources.tables.reading import is_in_memory, refuse_as_lines
from stoker.sources.tokens import finding as tokens
from stoker.sources.tokens.files import TokenFile
from stoker.storage.files import printable

Location = str | os.PathLike[str]
_LISTS = re.compile(r"\.(csv|tsv|jsonl?|manifest)$")


def open(
    path: Location | Iterable[Location] | Any,
    *,
    split: str | None = None,
    format: str | None = None,
    raw: bool = False,
    dtypes: Mapping[str, Any] | None = None,
    mode: Literal["RGB", "L", "RGBA", "I;16", "RGB;16"] | None = "RGB",
    exif: bool = True,
    draft: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    max_corrupt: int = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    multipart: Literal["auto", "mxnet", "plain"] = "auto",
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 60.0,
    retries: int = 6,
    local_copy: bool = False,
    image: str | int | None = None,
    label: str | int | Iterable[str | int] | re.Pattern[str] | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    columns: Iterable[str | int] = (),
    bits: int | None = None,
    sample_by: Literal["line", "paragraph", "document"] | None = None,
    indexed: bool = False,
    task: Literal["detection", "instances", "keypoints", "segmentation"] | None = None,
    eos: int | None = None,
) -> Dataset:
    """Open the data at `path` as a `Dataset`, recognising its layout and its format.

    It reads folders of images, tables that name images (CSV, JSON, DataFrames), Parquet and Arrow, CIFAR, IDX and
    `.npz` arrays, zip and tar archives of these, TFRecord, RecordIO, WebDataset, JSON Lines and text; and images with
    boxes, masks or keypoints. Where the reading is a guess,
    a `StokerWarning` names the evidence and the argument that settles it.

    Args:
        path: A folder, a file, a URL, a glob or brace pattern, or a list of these; or one of the names "digits",
            "cifar10", "fashion-mnist" and "bloodmnist". Several datasets are joined, with their classes merged by
            name. A table of images may also be a DataFrame, an Arrow table or a dict of columns.
        split: "train", "val", "test", or the name of another. By default the training split, or the only one.
        format: Names the layout instead of having it recognised: "folder", "images", "cifar", "idx", "npz",
            "tokens", "manifest", "parquet", "tfrecord", "recordio", "mxnet", "webdataset", "jsonl", "lines",
            "coco", "voc", "yolo" or "masks".
        raw: Give each record unparsed. `stoker.parse` is the step that parses it later.
        dtypes: The types of the fields of records, as in `stoker.parse`. For a table, whether a column or the
            "label" is "str" or a number type.
        mode: The Pillow mode that encoded images are converted to. "I;16" and "RGB;16" give uint16. In records
            and Parquet, None leaves images as the fields that they are. Images stored as arrays keep their channels.
        exif: Whether to turn encoded images upright, as their EXIF orientation says.
        draft: Decode large JPEGs at a half, a quarter or an eighth of their size, as long as both sides keep this
            length, which must be at least 16. It is faster, and loses detail.
        shapes: The shapes of the fields of records, as in `stoker.parse`. For a table of pixels, that of "image".
        defaults: The value of each field for the records that lack it. For a table, what its blank cells stand for.
        max_corrupt: How many records of each TFRecord file may fail their checksum, and are then left out.
        max_record_bytes: A longer record, or one that inflates to more, is refused before it is read.
        multipart: How the parts of a RecordIO record are joined: with the magic number between them ("mxnet"), or
            without ("plain"). "auto" takes "mxnet" for `.rec` files and for MXNet's images.
        storage_options: Options for the fsspec file system of a URL, such as credentials or an endpoint.
        timeout: The seconds that a request to a URL may stay silent.
        retries: How many times a failed request is made again, if its fault may pass.
        local_copy: Copy whole shards and image files from a URL to the cache folder, and read them there. Without it, a
            `Loader` keeps what it fetches within the budget that `STOKER_REMOTE_CACHE` sets.
        image: The column, field or array that holds or names the images. A column may go by its number from 0.
        label: The column of labels: classes, tags or a number. A list of columns gives a vector, a list of one column
            of text a vector of tags, and `()` no label. A compiled pattern takes its group from each image's path.
        root: The folder where the paths of a table or of annotations start. By default they are looked for around it.
        encoding: The encoding of text, such as "shift_jis". By default text is taken for Unicode, and a table that
            is not is read as Windows-1252, with a warning.
        columns: Further columns, which are kept as fields of each sample. Of Parquet, Arrow or JSON Lines without
            images, the only ones to give.
        bits: How many bits the values of 16-bit images use, such as 12. That range is then scaled to the mode's.
        sample_by: What a sample of plain text is: a "line", which is the default; a "paragraph" between blank
            lines; or a "document", which is a whole file.
        indexed: Have a `Loader` read compressed JSON Lines and text by position, and not as a stream. That takes one
            pass ahead, and a global shuffle unpacks them into the cache folder.
        task: The targets to give, of COCO, Pascal VOC, YOLO, or paired folders of images and masks: "boxes" and
            "labels" for "detection", with "masks" for "instances" or "keypoints" for "keypoints"; a "mask" for
            "segmentation". By default, the cheapest that the data has.
        eos: The id that ends each document in a flat file of tokens, which is otherwise one long document. Such a file
            needs `dtypes={"input_ids": "uint16"}` or the like, unless it has a header or a Megatron `.idx`.

    Returns:
        A dataset whose samples are dicts: `{"image": uint8 H x W x C, "label": int}` for labelled images, and the
            fields of each record for other data. Compressed files of records give a stream, which has no length
            unless they are text.

    Raises:
        MissingError: The path does not exist, or the pattern matches nothing.
        DataError: The data is damaged, or of no kind that Stoker recognises.
        UsageError: An argument is invalid or does not fit the data, as a split that it does not have.
        StorageError: The disk or the network has failed.
        MissingExtraError: The format or the URL needs a package that is not installed.

    Examples:
        ```python
        train = stoker.open("photos", split="train")
        birds = stoker.open("birds.csv", image="file", label="species", root="images")
        shards = stoker.open("s3://bucket/train-*.tfrecord")
        ```
    """
    limit = whole_number("max_record_bytes", max_record_bytes, 1)
    options = Options(
        format=format,
        raw=bool(raw),
        schema=schema_of(dtypes, shapes, defaults, limit),
        decoding=decoding_of(mode, exif, draft, bits),
        reader=ReaderConfig(limit, whole_number("max_corrupt", max_corrupt, 0)),
        multipart=one_of("multipart", multipart, ["auto", "mxnet", "plain"]),
        eos=None if eos is None else whole_number("eos", eos, 0),
        remote=remote_of(storage_options, timeout, retries, local_copy),
        indexed=bool(indexed),
        only_streams=False,
        any_columns=True,
        task=None if task is None else one_of("task", task, list(TASKS)),
    )
    options = with_sample_by(options, sample_by)
    if raw and options.schema.names:
        raise UsageError("raw=True leaves records unparsed. Pass dtypes, shapes and defaults to stoker.parse instead.")
    options = with_columns(options, image, label, columns, root, encoding)
    if not (split is None or isinstance(split, str)):
        raise UsageError(f'split takes a name, such as "val" or "1", not {split!r}.')
    found = find(path, options)
    for each in (each for each in found if not each.is_records):
        has_columns = each.layout in ("manifest", "parquet") or options.label_pattern is not None
        if raw or (mode is None and each.layout != "parquet") or (options.schema.names and not has_columns):
            raise UsageError(
                f"raw and dtypes apply to files of records, as does mode=None, and {each.location} holds images."
            )
    return open_split(found, split)


def splits_of(found: list[Collection]) -> list[str]:
    """Return which of train, val and test there are, in that order; or, if there is none of them, the other splits."""
    return [split for split in every_split(found) if split in SPLITS] or every_split(found)


def every_split(found: list[Collection]) -> list[str]:
    """Return train, val and test, as far as they are there, and then the splits of other names."""
    names = {split for collection in found for split in collection.splits.keys() - collection.only_by_name}
    # Numbered splits beside a training split divide that one.
    others = [name for name in names if name not in SPLITS and not (name.isdecimal() and "train" in names)]
    return [*(split for split in SPLITS if split in names), *sorted(others)]


def _chosen_split(found: list[Collection], wanted: str | None) -> str:
    """Return the split that `wanted` spells, or the default one. Raises `UsageError` if there is no such split."""
    available, where = splits_of(found), found[0].location
    if wanted is None and available[0] not in SPLITS and len(available) > 1:
        raise UsageError(
            f"{where} has the splits {available}, and none is named train. Choose one with split=, or "
            "name their column in columns= if it holds no splits."
        )
    if wanted is None and available[0] != "train" and len(available) > 1:
        warn(f"{where} has no training split, so its {available[0]} split is opened. Name one with split=.")
    if wanted is None:
        return available[0]
    names = {split for collection in found for split in collection.splits}
    spellings = wanted, split_named(wanted), wanted.lower(), name_splits([wanted])[wanted]
    if split := next((each for each in spellings if each in names), None):
        return split
    name = os.path.basename(where)
    own = tables.split_word(name) if "." in name else split_named(name)
    if len(found) == len(available) == 1 and own is not None and own in spellings:
        return available[0]  # the folder or table is that split
    usual = "" if split_named(wanted) else " The usual ones are 'train', 'val', 'test'."
    raise UsageError(
        f"{where} has no {split_named(wanted) or wanted} split, only {' and '.join(every_split(found))}.{usual} "
        "Open one of those; to hold some of it out, call split(fraction)."
    )


def open_split(found: list[Collection], split: str | None) -> Dataset:
    """Load one split of these datasets, and join them."""
    split = _chosen_split(found, split)
    parts = {n: collection.splits[split]() for n, collection in enumerate(found) if split in collection.splits}
    labelled = {"label" in part.columns: found[n].location for n, part in parts.items() if isinstance(part, Columns)}
    if len(labelled) > 1:
        raise DataError(
            f"{labelled[True]} has labels and {labelled[False]} has none, so they cannot be joined. "
            'Leave one out, or use format="images" for no labels.'
        )
    datasets = []
    for n, collection in enumerate(found):
        if n in parts:
            datasets.append(_as_dataset(parts[n]))
            stem = os.path.basename(collection.location).partition(".")[0]
            for source, _ in datasets[-1]._recipe.paths():
                holder: Any = getattr(source, "items", source)
                holder.is_test_split = "test" in (split, split_named(stem) if len(collection.splits) == 1 else None)
        elif True in labelled:  # its classes still count, so that all splits share their labels
            datasets.append(_as_dataset(next(iter(collection.splits.values()))()).take(0))
    return datasets[0] if len(datasets) == 1 else concat(datasets)


def _as_dataset(part: Columns | Recipe) -> Dataset:
    return Dataset(part if isinstance(part, Recipe) else Recipe(part))


@dataclass
class _Found:
    """What some locations hold. Loose files of one kind become one dataset at the end."""

    found: list[Collection] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    parquet: list[Path] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    token_files: list[TokenFile] = field(default_factory=list)
    by_pattern: bool = False


def find(path: Location | Iterable[Location] | Any, options: Options) -> list[Collection]:
    """Return the datasets at these locations. Loose files of one kind among them count as one."""
    annotated.require_targets(found := _find(path, options), options)
    return found


def _find(path: Location | Iterable[Location] | Any, options: Options) -> list[Collection]:
    if options.format is not None:
        formats = [*IMAGE_FORMATS, tokens.FORMAT, "manifest", "parquet", *shard_files.FORMATS, *annotated.LAYOUTS]
        one_of("format", options.format, formats)
    if is_in_memory(path):
        return [tables.find_in_memory(path, options)]
    locations = list(path) if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise UsageError(f"stoker.open takes a path or a list of paths, not {path!r:.100}. See stoker.source.")
    every = _Found()
    texts = list(map(os.fsdecode, locations))
    if options.sample_by is not None:
        every.found.append(text_files.find(texts, options))
    for location in texts if options.sample_by is None else ():
        name = location.lower().replace("_", "-").replace("cifar-", "cifar")
        is_named = name in named.NAMES and not os.path.exists(location)
        own = _Found([named.find(name)]) if is_named else _gather(tokens.with_suffix(location), options)
        every.found += own.found
        every.images += own.images
        every.parquet += own.parquet
        every.shards += own.shards
        every.token_files += own.token_files
        every.by_pattern |= own.by_pattern
    if every.token_files:
        every.found.append(tokens.from_files(every.token_files))
    if options.eos is not None and not any(each.layout == tokens.FORMAT for each in every.found):
        raise UsageError("eos= divides a flat file of tokens into documents. For text, pass it to text.Tokenize.")
    if every.parquet:
        every.found.append(parquet_files.from_files(every.parquet, options, every.by_pattern, texts))
    if every.shards:
        every.found.append(shard_files.from_shards(every.shards, options, every.by_pattern, texts))
    if every.images and options.names_columns:
        raise UsageError("image=, label= and columns= name the columns of a table. Open that, and not its images.")
    return every.found + ([image_folders.from_files(every.images, options, every.by_pattern)] if every.images else [])


def _gather(location: str, options: Options) -> _Found:
    """Return what one path or pattern holds."""
    format, (paths, by_pattern) = options.format, expand(location, options.remote)
    paths = paths if format in shard_files.FORMATS else zips.as_folders(paths, by_pattern)
    token_files, folders = tokens.among(paths, options, by_pattern)
    if token_files or folders:
        return _Found(folders, token_files=token_files, by_pattern=by_pattern)
    own, others = _Found(by_pattern=by_pattern), list[Path]()
    for each in (each for each in paths if not (by_pattern and each.suffix == INDEX_SUFFIX)):
        if format in (None, "images", "folder") and is_image_file(each):
            own.images.append(each)
        elif format != "manifest" and _is_like(each, others):
            others.append(each)
        elif collection := recognise(each, options, by_pattern):
            own.found.append(collection)
        elif each.is_file() and format in (None, "parquet") and parquet_files.is_parquet(each):
            own.parquet.append(each)
        elif each.is_file():
            others.append(each)
        elif collection := text_files.find_in_folder(each, options):
            own.found.append(collection)
        else:
            raise DataError(why_not(each, format))
    if by_pattern and not (own.found or own.images or own.parquet) and format is None and not options.raw:
        own.found += filter(None, (tables.find(each, options) for each in others if _LISTS.search(each.name)))
    if by_pattern and (own.found or own.images or own.parquet):  # a pattern may well match a README or a file of labels
        if left := next((each for each in others if shard_files.NAMED_AS_SHARD.search(each.name)), None):
            warn(f"{printable(left)} is left out, since the pattern matches other data. Narrow the pattern.")
        _warn_of_joined_splits(location, own.found, options)
        return own
    for each in others if format == "manifest" or (format is None and not options.raw and not by_pattern) else ():
        refuse_as_lines(each, options)
    own.shards = (
        shard_files.shards_among(others, options, not by_pattern) if format in (None, *shard_files.FORMATS) else []
    )
    if unknown := [each for each in others if not by_pattern and each not in {shard.path for shard in own.shards}]:
        raise DataError(why_not(unknown[0], format))
    if not (own.shards or own.found or own.images or own.parquet):
        raise DataError(why_not(paths[0], format))
    return own


def _warn_of_joined_splits(pattern: str, found: list[Collection], options: Options) -> None:
    """Warn if a pattern has matched the folders or tables of several splits, which become one."""
    names = [os.path.basename(each.location) for each in found if list(each.splits) == ["train"]]
    splits = {tables.split_word(name): name for name in names}
    held = [name for split, name in splits.items() if split not in (None, "train")]
    if options.format is None and len(splits) > 1 and held:
        warn(
            f"{printable(pattern)} matches several splits, so {printable(held[0])} is joined with the training data. "
            "Open the folder above them, or give the paths as a list if that is meant."
        )


def _is_like(path: Path, others: list[Path]) -> bool:
    """Whether a file is named as the last unrecognised one, apart from its number, and so need not be examined."""
    return bool(others) and re.sub(r"\d+", "", str(path)) == re.sub(r"\d+", "", str(others[-1])) and path.is_file()
