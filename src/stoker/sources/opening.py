"""`stoker.open`: from paths, patterns and names to a `Dataset`."""

import contextlib
import difflib
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from stoker.data.arguments import one_of
from stoker.data.dataset import Dataset, concat
from stoker.data.recipe import Recipe
from stoker.errors import DataError, MissingError, UsageError
from stoker.formats.image import MODES, Decoding
from stoker.sources import cifar, folders, idx, named, npz
from stoker.sources.collection import SPLITS, Collection, split_named
from stoker.sources.folder_layout import is_image
from stoker.storage.files import entries, printable

Location = str | os.PathLike[str]
_FORMATS: dict[str, Callable[[Path, Decoding], Collection | None]] = {
    "cifar": cifar.find,
    "idx": idx.find,
    "folder": folders.find_classes,
    "npz": npz.find,
    "images": folders.find_unlabelled,
}
_MOST_WRAPPERS = 4


def open(
    path: Location | Iterable[Location],
    *,
    split: Literal["train", "val", "test"] | None = None,
    format: str | None = None,
    raw: bool = False,
    dtypes: Mapping[str, Any] | None = None,
    mode: Literal["RGB", "L", "RGBA"] = "RGB",
    exif: bool = True,
) -> Dataset:
    """Recognise what `path` holds and present it as `{"image": uint8 H x W x C, "label": int}` samples.

    Args:
        path: A folder, a file, a glob pattern, the name of a well-known data set, or a list of these.
            Several data sets are joined, with their classes merged by name.
        split: Which split to open. By default the training split, or the only one there is.
        format: "folder", "images", "cifar", "idx" or "npz", to name the layout instead of recognising it.
        raw, dtypes: For files of records. Image data refuses them.
        mode: The Pillow mode that encoded images are converted to. Arrays keep their channels.
        exif: Whether to turn encoded images upright, as their EXIF orientation says.
    """
    found = find(path, format, Decoding(one_of("mode", mode, list(MODES)), bool(exif)))
    if raw or dtypes:
        raise UsageError(f"raw and dtypes apply to files of records, and {found[0].location} holds images.")
    if split is not None and not (isinstance(split, str) and split_named(split)):
        one_of("split", split, SPLITS)
    return open_split(found, split_named(split) if split else None)


def splits_of(found: list[Collection]) -> list[str]:
    return [split for split in SPLITS if any(split in collection.splits for collection in found)]


def open_split(found: list[Collection], split: str | None) -> Dataset:
    available = splits_of(found)
    split = split or available[0]
    if split not in available and len(found) == 1 and split_named(os.path.basename(found[0].location)) == split:
        split = available[0]  # the folder is that split
    if split not in available:
        raise UsageError(
            f"{found[0].location} has no {split} split, only {' and '.join(available)}. "
            "Open one of those; to hold some of it out, call split(fraction)."
        )
    parts = {n: collection.splits[split]() for n, collection in enumerate(found) if split in collection.splits}
    labelled = {"label" in part.columns: found[n].location for n, part in parts.items()}
    if len(labelled) > 1:
        raise DataError(
            f"{labelled[True]} has labels and {labelled[False]} has none, so they cannot be joined. "
            'Leave one out, or use format="images" for no labels.'
        )
    datasets = []
    for n, collection in enumerate(found):
        if n in parts:
            datasets.append(Dataset(Recipe(parts[n])))
        elif True in labelled:  # its classes still count, so that all splits share their labels
            datasets.append(Dataset(Recipe(next(iter(collection.splits.values()))())).take(0))
    return datasets[0] if len(datasets) == 1 else concat(datasets)


def find(path: Location | Iterable[Location], format: str | None, decoding: Decoding) -> list[Collection]:
    """The data sets at these locations. Loose image files among them count as one."""
    if format is not None:
        one_of("format", format, list(_FORMATS))
    locations = list(path) if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise UsageError(f"stoker.open takes a path or a list of paths, not {path!r:.100}. See stoker.source.")
    found: list[Collection] = []
    images: list[Path] = []
    for location in map(os.fsdecode, locations):
        name = location.lower().replace("_", "-").replace("cifar-", "cifar")
        if name in named.NAMES and not os.path.exists(location):
            found.append(named.find(name))
            continue
        paths, by_pattern = _expand(location)
        before = len(found) + len(images)
        for each in paths:
            if format in (None, "images", "folder") and is_image(each.name) and not each.is_dir():
                images.append(each)
            elif collection := _recognise(each, format, decoding):
                found.append(collection)
            elif not by_pattern or each.is_dir():  # a pattern may well match a README or a file of labels
                raise DataError(_why_not(each, format))
        if len(found) + len(images) == before:
            raise DataError(_why_not(paths[0], format))
    return [*found, folders.from_files(images, decoding, labelled=format != "images")] if images else found


def _expand(location: str) -> tuple[list[Path], bool]:
    """Absolute paths, so that changing directory later does no harm, and whether a pattern gave them."""
    if re.match(r"[a-z0-9]{2,}://", location):
        raise UsageError(f"{location} is a URL, and only local files are read. Copy or mount the data first.")
    path = os.path.expanduser(location)
    if os.path.exists(path):
        return [Path(os.path.abspath(path))], False
    if glob.escape(path) != path:
        if matches := sorted(glob.glob(path, recursive=True)):
            return [Path(os.path.abspath(match)) for match in matches], True
        raise MissingError(f"Nothing matches the pattern {printable(location)}. Check it, and the current folder.")
    raise MissingError(f"{printable(location) or 'An empty path'} does not exist. {_suggestion(path)}")


def _suggestion(missing: str) -> str:
    parent, name = os.path.split(missing.rstrip(os.sep))
    known = [] if parent else named.NAMES
    with contextlib.suppress(OSError):
        known = [*known, *os.listdir(parent or ".")]
    if close := difflib.get_close_matches(name, known, 1, 0.75):
        return f"Did you mean {printable(os.path.join(parent, close[0]))}?"
    return "Check the path." if parent else f"Check the path, or use one of the names {', '.join(named.NAMES)}."


def _recognise(path: Path, format: str | None, decoding: Decoding) -> Collection | None:
    if not (path.is_dir() or path.is_file()):
        return None
    if format != "images":
        path = _inside_wrappers(path)
    finders = [_FORMATS[format]] if format else _FORMATS.values()
    return next(filter(None, (finder(path, decoding) for finder in finders)), None)


def _inside_wrappers(path: Path) -> Path:
    """Step into a folder's only subfolder, as unpacking leaves it, unless that is a class or a split."""
    for _ in range(_MOST_WRAPPERS):
        below, files = entries(path) if path.is_dir() else ([], [])
        if len(below) != 1 or split_named(below[0]) or any(map(_may_be_data, files)):
            break
        inner_folders, inner_files = entries(path / below[0])
        if any(map(is_image, inner_files)) and len(inner_folders) < 2:
            break
        path = path / below[0]
    return path


def _may_be_data(name: str) -> bool:
    return is_image(name) or bool(re.search(r"\.npz$|\.bin$|ubyte|_batch|^param\.json$", name.lower()))


def _why_not(path: Path, format: str | None) -> str:
    expected = "class folders of images, a folder of images, CIFAR batches, IDX files or an .npz"
    if format:
        return f"{printable(path)} does not hold data in the format {format!r}. Check the path, or leave format out."
    if not path.is_dir():
        archive = path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz"))
        remedy = "Unpack it and open the folder." if archive else f"Stoker reads {expected}."
        return f"{printable(path)} is not a kind of data that Stoker recognises. {remedy}"
    below, files = entries(path)
    if not below and not files:
        return f"The folder {printable(path)} is empty. Put images in it, in one subfolder for each class."
    sample = ", ".join(map(printable, [*below, *files][:3]))
    return (
        f"No data found in {printable(path)}, which holds {sample}{', ...' * (len(below + files) > 3)}. Stoker "
        f"reads {expected}; to join several data sets, use a pattern such as {printable(path / '*')}."
    )
