"""Image files: in class folders, with or without split folders above them, or with no labels at all."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stoker.data.sources import Column, Columns
from stoker.errors import DataError
from stoker.formats.image import Decoding, EncodedImages
from stoker.sources.class_names import declared_class_count, label_map
from stoker.sources.collection import Collection, split_named
from stoker.storage.files import FileList, entries, printable, read_bytes, walk

_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif mpo png apng bmp dib gif tif tiff webp avif ppm pgm pbm pnm "  # noqa: SIM905
    "jp2 j2k jpx tga pcx qoi ico psd sgi dds heic heif".split()
)


class ImageFiles(EncodedImages):
    def __init__(self, files: FileList, decoding: Decoding) -> None:
        self.files, self.decoding = files, decoding

    def __len__(self) -> int:
        return len(self.files)

    def encoded(self, index: int) -> bytes:
        return read_bytes(self.files[index])


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def find_classes(path: Path, decoding: Decoding) -> Collection | None:
    """`class/image` or `split/class/image`."""
    if not path.is_dir():
        return None
    if splits := _split_folders(path):
        return _collection(path, splits, splits.values(), decoding)
    if not _class_folders(path):
        return None
    # One split, opened by itself, keeps the labels that it has beside the others.
    siblings = _split_folders(path.parent).values() if split_named(path.name) else []
    return _collection(path.parent if siblings else path, {"train": path}, [path, *siblings], decoding, path)


def find_unlabelled(path: Path, decoding: Decoding) -> Collection | None:
    """Every image under a folder, whatever the folders beneath it are called."""
    if not path.is_dir():
        return from_files([path], decoding) if is_image(path.name) else None
    if not _holds_images(path):
        return None
    return Collection(printable(path), {"train": partial(_unlabelled, path, decoding)})


def from_files(paths: Sequence[Path], decoding: Decoding, labelled: bool = True) -> Collection:
    """Named files. If they lie in several folders, those are their classes."""
    files = FileList()
    for path in paths:
        files.append(str(path))
    columns: dict[str, Column] = {"image": ImageFiles(files, decoding)}
    classes, parents = None, {path.parent.name for path in paths}
    if labelled and len(parents) > 1 and not all(map(split_named, parents)):
        classes, label_of = label_map(parents, None)
        columns["label"] = np.array([label_of[path.parent.name] for path in paths], np.int64)
    return Collection(printable(paths[0]), {"train": lambda: Columns(columns, classes, files.name)})


def _split_folders(root: Path) -> dict[str, Path]:
    if not os.access(root, os.R_OK):
        return {}
    names = entries(root)[0]
    splits: dict[str, Path] = {}
    for name in names:
        if (split := split_named(name)) and _holds_images(root / name):
            if split in splits:
                raise DataError(
                    f"{printable(root)} has both {splits[split].name} and {name} as its {split} split. "
                    "Rename one, or open the one that you want."
                )
            splits[split] = root / name
    # "train" is also a vehicle: among other folders of images, one such name makes no split.
    if len(splits) == 1 and not _class_folders(next(iter(splits.values()))):
        others = (root / name for name in names if not split_named(name))
        return {} if any(map(_holds_images, others)) else splits
    return splits


def _class_folders(folder: Path) -> list[str]:
    """Every subfolder, as in torchvision, provided that some image lies in one."""
    names = entries(folder)[0]
    return names if any(_holds_images(folder / name) for name in names) else []


def _holds_images(folder: Path, depth: int = 16) -> bool:
    folders, files = entries(folder)
    if any(map(is_image, files)):
        return True
    real = folder.resolve()
    below = (folder / name for name in folders if not real.is_relative_to((folder / name).resolve()))
    return depth > 0 and any(_holds_images(each, depth - 1) for each in below)


def _collection(
    root: Path,
    splits: dict[str, Path],
    labelling: Iterable[Path],
    decoding: Decoding,
    shown: Path | None = None,
) -> Collection:
    names = {name for folder in labelling for name in _class_folders(_unwrapped(folder))}
    declared = declared_class_count(root) or (declared_class_count(shown) if shown else None)
    classes, label_of = label_map(names, declared) if names else ((), {})
    loaders = {
        split: partial(_labelled, _unwrapped(folder), classes, label_of, decoding) for split, folder in splits.items()
    }
    return Collection(printable(shown or root), dict(loaders))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves `train/train/`."""
    folders, files = entries(folder)
    doubled = folders == [folder.name] and split_named(folder.name) and not any(map(is_image, files))
    return folder / folder.name if doubled else folder


def _append_images(files: FileList, top: str) -> None:
    for folder, names in walk(top):
        prefix = os.path.join(folder, "")
        for name in filter(is_image, names):
            files.append(prefix + name)


def _labelled(folder: Path, classes: Sequence[str], label_of: dict[str, int], decoding: Decoding) -> Columns:
    names = _class_folders(folder)
    if not names:
        return _unlabelled(folder, decoding)
    files, ends = FileList(str(folder)), []
    names = sorted(names, key=label_of.__getitem__)
    for name in names:
        _append_images(files, str(folder / name))
        ends.append(len(files))
    loose = [name for name in entries(folder)[1] if is_image(name)]
    if len(loose) >= len(files):
        raise DataError(
            f"{printable(folder)} has {len(loose):,} images of its own, such as {printable(loose[0])}, and "
            f'{len(files):,} in subfolders. Move each into its class folder, or use format="images" for no labels.'
        )
    if loose:
        logging.getLogger("stoker").warning(
            "%s: %d image(s) lie in no class folder and are left out, such as %s.",
            *(printable(folder), len(loose), printable(loose[0])),
        )
    labels = np.repeat(np.array([label_of[name] for name in names], np.int64), np.diff([0, *ends]))
    return Columns({"image": ImageFiles(files, decoding), "label": labels}, classes, files.name)


def _unlabelled(folder: Path, decoding: Decoding) -> Columns:
    files = FileList(str(folder))
    _append_images(files, str(folder))
    return Columns({"image": ImageFiles(files, decoding)}, None, files.name)
