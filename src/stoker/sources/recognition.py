"""Which layout a single file or folder has."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stoker.errors import StokerError, collecting_warnings
from stoker.sources import shard_files
from stoker.sources.annotated import finding as annotated
from stoker.sources.arrays import cifar, idx, npz
from stoker.sources.collection import Collection
from stoker.sources.folders import image_folders
from stoker.sources.layout import class_folders, inside_wrappers
from stoker.sources.options import Options
from stoker.sources.tables import finding as tables
from stoker.sources.tables import pixels
from stoker.sources.tables.reading import NAMED_AS_TABLE
from stoker.sources.tokens.finding import ADVICE as TOKENS_ADVICE
from stoker.storage.files import entries, listed_once, printable, version_of

IMAGE_FORMATS = "cifar", "idx", "folder", "npz", "images"


def recognise(path: Path, options: Options, by_pattern: bool) -> Collection | None:
    """Return the dataset at a path. A single shard or Parquet file gives None, since several make one dataset."""
    format = options.format
    if not (path.is_dir() or path.is_file()):
        return None
    with listed_once():
        inner = inside_wrappers(path) if format != "images" else path
        with_targets = annotated.find(path, options, by_pattern)
        may_yield = with_targets is not None and annotated.may_yield_to_table(path, with_targets, options)
    if with_targets and not (may_yield and _has_table_of_labels(path, options)):
        annotated.warn_of_unused_lists(path, with_targets, options)
        return with_targets

    def arrays(name: str, find: Callable[[Path, Options], Collection | None]) -> Collection | None:
        found = find(inner, options) if format in (None, name) and options.label_pattern is None else None
        return found and replace(found, layout=name)

    if found := arrays("cifar", cifar.find) or arrays("idx", idx.find):
        return found
    if not path.is_dir():
        # In a pattern, a file of labels lies beside the images that the pattern is meant for.
        as_manifest = format == "manifest" or (format is None and not options.raw and not by_pattern)
        found = arrays("npz", npz.find)
        return found or ((pixels.find(path, options) or tables.find(path, options)) if as_manifest else None)
    takes_images = format in ("folder", "images", "manifest") or (not format and bool(class_folders(inner)))
    found = image_folders.find(path, options) if takes_images else None
    # Beside shards, a loose image or archive is a preview or a statistic.
    shards = [name for name in entries(path)[1] if shard_files.NAMED_AS_SHARD.search(name)]
    if found is None and format is None and not all(map(tables.METADATA.fullmatch, shards)):
        found = shard_files.find_in_folder(path, options)
    found = found or arrays("npz", npz.find) or (image_folders.find(path, options) if format is None else None)
    return found or (
        shard_files.find_in_folder(path, options) if format in (None, "parquet", *shard_files.FORMATS) else None
    )


def _has_table_of_labels(path: Path, options: Options) -> bool:
    """Whether a table in a folder gives each image a label, beyond doubt."""
    with contextlib.suppress(StokerError), collecting_warnings() as doubts:
        found = image_folders.find(path, options)
        if found and found.layout == "manifest" and "train" in found.splits:
            return "label" in getattr(found.splits["train"](), "columns", ()) and not doubts
    return False


def why_not(path: Path, format: str | None) -> str:
    """Return the message for a path that holds no data of a known kind."""
    expected = "class folders of images, a folder of images, CIFAR batches, IDX files, an .npz, a manifest or records"
    if format:
        return f"{printable(path)} does not hold data in the format {format!r}. Check the path, or leave format out."
    if path.is_file() and not version_of(path)[0]:
        return f"The file {printable(path)} is empty. Fetch or write it again."
    if not path.is_dir():
        archive = path.name.lower().endswith((".tar", ".tgz", ".tar.gz", ".7z", ".rar"))
        remedy = "Unpack it and open the folder." if archive else f"Stoker reads {expected}."
        if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
            remedy = "Save it as CSV, or load it with pandas.read_excel and pass the DataFrame in place of the path."
        if path.suffix.lower() in (".bin", ".npy"):
            remedy += f" {TOKENS_ADVICE}"
        return f"{printable(path)} is not a kind of data that Stoker recognises. {remedy}"
    below, files = entries(path)
    if not below and not files:
        return f"The folder {printable(path)} is empty. Put images in it, in one subfolder for each class."
    inner = inside_wrappers(path)
    if table := next(filter(NAMED_AS_TABLE.search, entries(inner)[1]), None):
        return f"{printable(path)} holds no images. If {printable(inner / table)} names or holds them, open that."
    sample = ", ".join(map(printable, [*below, *files][:3]))
    return (
        f"No data found in {printable(path)}, which holds {sample}{', ...' * (len(below + files) > 3)}. Stoker "
        f"reads {expected}; to join several datasets, use a pattern such as {printable(path / '*')}. "
        'For text, pass sample_by="line", "paragraph" or "document" (--sample-by).'
        + f" {TOKENS_ADVICE}"
        * any(name.endswith((".bin", ".npy")) for name in files)
    )
