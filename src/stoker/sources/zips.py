"""Which zip files stand for folders of data."""

import logging
from pathlib import Path

from stoker.sources import npz
from stoker.sources.collection import split_named
from stoker.sources.folder_layout import IMAGE_SUFFIXES, is_image
from stoker.sources.records.finding import NAMED_AS_SHARD
from stoker.storage.files import entries, has_image, may_list, printable

_SUFFIX = ".zip"


def _is_zip(path: Path) -> bool:
    is_named = path.name.lower().endswith(_SUFFIX) and len(path.name) > len(_SUFFIX)
    return is_named and path.is_file() and not npz.is_archive_of_arrays(path)


def _is_other_data(path: Path) -> bool:
    return path.is_dir() or is_image(path.name) or path.suffix == ".npz" or bool(NAMED_AS_SHARD.search(path.name))


def _stem(path: Path) -> str:
    return path.name[: -len(_SUFFIX)]


def as_folders(paths: list[Path], by_pattern: bool) -> list[Path]:
    """With each zip file replaced by the folder that it is unpacked into."""
    if not by_pattern:
        return list(map(_as_folder, paths))
    if not (zips := list(filter(_is_zip, paths))):
        return paths
    if any(map(_is_other_data, paths)):  # often the very archive that those came from
        logging.getLogger("stoker").warning("%s is left out, since the pattern matches other data.", printable(zips[0]))
        return [path for path in paths if path not in zips]
    return list(map(_as_folder, zips))


def _splits_in(folder: Path) -> list[Path]:
    names = entries(folder)[1] if may_list(folder) else []
    return [folder / name for name in names if split_named(_stem(Path(name))) and _is_zip(folder / name)]


def _as_folder(path: Path) -> Path:
    """train.zip and val.zip are unpacked side by side, so that they share their labels."""
    if path.is_dir():
        if not may_list(path) or has_image(path, IMAGE_SUFFIXES):
            return path
        below, files = entries(path)
        zips = [] if below else [path / name for name in files if _is_zip(path / name)]
        if not zips or any(_is_other_data(path / name) for name in files):
            return path
        if splits := _splits_in(path):
            return _unpacked(splits)
        return _unpacked(zips) / _stem(zips[0]) if len(zips) == 1 else path
    if not _is_zip(path):
        return path
    together = _splits_in(path.parent) if split_named(_stem(path)) else []
    return _unpacked(together or [path]) / _stem(path)


def _unpacked(zips: list[Path]) -> Path:
    from stoker.storage.archive import unpacked

    return unpacked({_stem(each): each for each in zips})
