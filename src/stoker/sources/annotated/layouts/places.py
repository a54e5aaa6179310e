"""Looking around a folder for annotations and their images, without listing more than is needed."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from stoker.errors import StokerError
from stoker.sources.layout import class_folders, is_container, is_target_folder, split_in, words_in
from stoker.sources.tables.lookup import evenly_spaced
from stoker.storage.file_list import FileList
from stoker.storage.files import entries, is_there

_PROBES = 5


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    with contextlib.suppress(StokerError):  # the other layouts say why
        return entries(folder)
    return [], []


def folders_in(folder: Path) -> list[str]:
    """Return the names of a folder's subfolders, or none if it cannot be listed."""
    return _entries(folder)[0]


def files_in(folder: Path, *suffixes: str) -> list[str]:
    """Return the names of a folder's files that end in one of these, in small letters or capitals."""
    endings = *suffixes, *map(str.upper, suffixes)
    return [name for name in _entries(folder)[1] if name.endswith(endings)]


def some_files(folder: Path, most: int) -> list[str]:
    """Return the names of a folder's first and last files, and of some between."""
    names = _entries(folder)[1]
    return [*names[:most], *names[most :: len(names) // most + 1], *names[-most:]]


def holds_targets(name: str) -> bool:
    """Whether a folder's name says that its files annotate images."""
    words = words_in(re.sub("(?i)annot$", " ann", name))  # as in CamVid's trainannot
    is_named = is_target_folder(" ".join(words)) or not {"xml", "xmls"}.isdisjoint(words)
    return is_named and {"depth", "depths"}.isdisjoint(words)


def are_classes(root: Path) -> bool:
    """Whether a folder, or one of its splits, has class folders. It is then read by those, unless a task is given."""
    for folder in (root, *(root / name for name in folders_in(root) if split_in(name))):
        names = class_folders(folder) if len(folders_in(folder)) > 1 else []
        if sum(not (split_in(name) or is_container(name) or holds_targets(name)) for name in names) > 1:
            return True
    return False


def files_beside(names: list[str], folders: Sequence[Path]) -> tuple[FileList, bool]:
    """Return these files in the first of the folders that has the most of a few of them, and whether it has any.

    Names that were written on another machine are also tried without their folders, if they then stay distinct.
    """
    probes = [names[n] for n in evenly_spaced(len(names), _PROBES)]
    there = [folder for folder in folders if folder.is_dir()] or folders[:1]
    ways: list[tuple[Path | None, bool]] = [(folder, False) for folder in there]
    if all(map(os.path.isabs, probes)):
        ways = [(None, False)]
    if any("/" in name for name in probes) and len({_bare(name) for name in names}) == len(set(names)):
        ways += [(folder, True) for folder in there]
    best, (folder, is_bare) = 0, ways[0]
    for top, bare in ways:
        paths = (Path(name) if top is None else top / (_bare(name) if bare else name) for name in probes)
        if (hits := sum(map(is_there, paths))) > best:
            best, folder, is_bare = hits, top, bare
        if best == len(probes):
            break
    prefix = "" if folder is None else os.path.join(str(folder), "")
    files = FileList(prefix)
    files.extend(prefix, map(_bare, names) if is_bare else names)
    return files, best > 0


def _bare(name: str) -> str:
    return name.rpartition("/")[2]
