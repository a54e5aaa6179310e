"""Images that each have a file of targets: where the two lie, split by split, and which belongs to which."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stoker.data.spec.sources import Columns
from stoker.errors import DataError, warn
from stoker.sources.annotated.annotations import NO_IMAGE, Problem
from stoker.sources.annotated.layouts.places import are_classes, files_in, folders_in, holds_targets
from stoker.sources.collection import Usage, split_named
from stoker.sources.image_files import file_list, samples_of
from stoker.sources.layout import (
    IMAGE_SUFFIXES,
    holds_images,
    is_container,
    is_image,
    is_target_folder,
    split_in,
    where_images_branch,
    words_in,
)
from stoker.sources.options import Options
from stoker.sources.tables.lookup import evenly_spaced
from stoker.storage.file_list import FileList, images_under
from stoker.storage.files import entries, printable, walk

LEAST_PAIRED = 0.5  # the share of images that need their file, for folders to be taken as pairs unasked
_FILLERS = {"dir", "folder", "ground", "jpeg", "xml", "xmls"}
_PROBES, _DEEPEST = 16, 3
_NO_TARGETS = re.compile(r"(classes|class_names|labels|labelmap|train|valid|val|test)\.txt|readme.*", re.IGNORECASE)


class Sides(NamedTuple):
    """The folders of one split's images and targets, which may be the same. A test split may have no targets."""

    images: Path
    targets: Path | None
    is_shared: bool = False  # other splits have their targets there too


class Sidecars(NamedTuple):
    """A kind of file that each image has one of, and how to tell where they are."""

    word: str
    fill: Callable[[Path], bool]  # whether a folder holds them, at any depth
    lie_among_images: Callable[[Path], bool]


class Pair(NamedTuple):
    """An image and its file of targets, which is "" if it has none."""

    name: str  # its path within the folder, without the extension
    image: str
    file: str
    fault: Problem | None = None


def sidecars(word: str, suffix: str, is_one: Callable[[Path], bool]) -> Sidecars:
    """Return the kind of the files with this suffix, a few of which `is_one` is asked about."""

    def any_is_one(folder: Path, names: list[str]) -> bool:
        return any(is_one(folder / names[n]) for n in evenly_spaced(len(names), _PROBES))

    def fill(folder: Path, depth: int = 0) -> bool:
        below = folders_in(folder)[:_PROBES] if depth < _DEEPEST else []
        return any_is_one(folder, files_in(folder, suffix)) or any(fill(folder / name, depth + 1) for name in below)

    def lie_among_images(folder: Path) -> bool:
        names = files_in(folder, suffix)
        stems = set(map(stem_of, files_in(folder, *IMAGE_SUFFIXES))) if names else set()
        return any_is_one(folder, [name for name in names if stem_of(name[: -len(suffix)]) in stems])

    return Sidecars(word, fill, lie_among_images)


def splits_in(path: Path, kind: Sidecars, is_asked_for: bool) -> dict[str, Sides]:
    """Return the folders of each split, the training split first, or nothing if none has such files."""
    splits = _by_split(list(_sides_in(path, kind, is_asked_for))) or {}
    for top in (path, *(path / name for name in folders_in(path) if is_container(name))):
        if not any(each.targets for each in splits.values()):
            folders = {split: top / name for name in folders_in(top) if (split := split_in(name))} or {"train": top}
            splits = {split: _within(own, kind, is_asked_for) for split, own in folders.items()}
    if not any(each.targets for each in splits.values()):
        return {}
    return dict(sorted(splits.items(), key=lambda item: item[0] != "train"))


def _family(name: str) -> list[str]:
    """Return the words of a folder's name that do not say what its files are, as `train` in `train_masks`."""
    words = words_in(re.sub("(?i)annot$", "", name))
    kept = (word for word in words if not (is_container(word) or is_target_folder(word) or word in _FILLERS))
    return [split_named(word) or word for word in kept]


def _sides_in(folder: Path, kind: Sidecars, is_asked_for: bool) -> Iterator[Sides]:
    """Yield the subfolders of images that have a subfolder of targets beside them."""
    names = folders_in(folder)
    targets = [name for name in names if holds_targets(name) and kind.fill(folder / name)]
    others = [name for name in names if not is_target_folder(name) and not holds_targets(name)] if targets else []
    others = [name for name in others if holds_images(folder / name)]
    for name in others:
        own = [each for each in targets if _family(each) == _family(name)]
        own = own or (targets if is_asked_for and len(others) == 1 else [])
        if len(own) > 1 and is_asked_for:
            raise DataError(
                f"{printable(folder)} has several folders of {kind.word} for {name}: {own}. Keep one there."
            )
        if len(own) == 1 or (split_in(name) and not own):
            yield Sides(folder / name, folder / own[0] if own else None)


def _by_split(sides: list[Sides]) -> dict[str, Sides] | None:
    """Return each split of these pairs, which may be named after it or hold it. None if two claim the same."""
    found: list[tuple[str, Sides]] = []
    for each in sides:
        own = split_in(each.images.name)
        inner = {} if own else {name: split for name in folders_in(each.images) if (split := split_in(name))}
        for name, split in inner.items():
            assert each.targets is not None
            theirs = [other for other in folders_in(each.targets) if split_in(other) == split]
            theirs = [name] if name in theirs else theirs
            is_shared = split != "test" and not any(map(split_in, folders_in(each.targets)))
            targets = each.targets / theirs[0] if len(theirs) == 1 else each.targets if is_shared else None
            found.append((split, Sides(each.images / name, targets, is_shared)))
        found += [] if inner else [(own or "train", each)]
    return dict(found) if len(dict(found)) == len(found) else None


def _within(folder: Path, kind: Sidecars, is_asked_for: bool) -> Sides:
    """Return the pair of folders in one split's folder, or that folder itself if its targets lie among its images."""
    if len(sides := [each for each in _sides_in(folder, kind, is_asked_for) if each.targets]) == 1:
        return sides[0]
    # Unasked, subfolders that hold both are classes.
    below = [name for name in folders_in(folder)[:_PROBES] if is_asked_for or is_container(name)]
    is_among = any(map(kind.lie_among_images, (folder, *(folder / name for name in below))))
    return Sides(folder, folder if is_among else None)


def hold_classes(path: Path, splits: dict[str, Sides]) -> bool:
    """Whether the images lie in class folders. They are then read by those, unless a task is given."""
    return are_classes(path) or any(are_classes(where_images_branch(each.images)) for each in splits.values())


def usage_of(splits: dict[str, Sides], word: str) -> list[Usage]:
    """Return a line for each of these folders."""
    return [
        Usage(printable(folder), True, f"the {split} split's {held}")
        for split, each in splits.items()
        for folder, held in ((each.images, "images"), (each.targets, word))
        if folder is not None
    ]


def stem_of(name: str) -> str:
    """Return a path without its images' extensions, of which `a.jpg.png` has two."""
    while is_image(name):
        name = name.rpartition(".")[0]
    return name


def names_under(folder: Path, suffix: str | None = None, is_deep: bool = True) -> list[str]:
    """Return the paths, from a folder on, of the files beneath it that have this suffix, or else are images."""
    if suffix is None and is_deep:
        files = images_under(folder, [""], IMAGE_SUFFIXES)[0]
    else:
        files, endings = FileList(str(folder)), suffix or IMAGE_SUFFIXES
        for inner, names in walk(folder) if is_deep else [(str(folder), entries(folder)[1])]:
            files.extend(os.path.join(inner, ""), (name for name in names if name.lower().endswith(endings)))
    skipped = len(os.path.join(str(folder), ""))
    return [files.path(n)[skipped:] for n in range(len(files))]


def paired(sides: Sides, suffix: str | None, word: str, is_deep: bool = True) -> tuple[list[Pair], list[Problem]]:
    """Return each image with the file of its name, and a problem for each file that is left. `word` names one."""
    images, by_stem = names_under(sides.images, None, is_deep), dict[str, list[str]]()
    prefix, theirs = (os.path.join(str(each), "") for each in (sides.images, sides.targets))
    for name in names_under(sides.targets, suffix, is_deep) if sides.targets else ():
        by_stem.setdefault(stem_of(name[: -len(suffix)] if suffix else name), []).append(theirs + name)
    stems = list(map(stem_of, images))
    counts, pairs = Counter(stems), []
    for stem, name in zip(stems, images, strict=True):
        files, fault = by_stem.get(stem, []), None
        if len(files) > 1:
            found = f"it has several {word}s: {', '.join(map(printable, files))}"
            fault = Problem(f"image with several {word}s", NO_IMAGE, found, "Keep one.", True)
        elif files and counts[stem] > 1:
            found = f"{printable(files[0])} has the name of {counts[stem]} images"
            fault = Problem(f"{word} for several images", NO_IMAGE, found, "Rename all but one of them.", True)
        pairs.append(Pair(stem, prefix + name, files[0] if files else "", fault))
    left = (file for stem, files in by_stem.items() if stem not in counts and not sides.is_shared for file in files)
    return pairs, [
        Problem(f"{word} without an image", NO_IMAGE, f"{printable(file)} has no image", "left out")
        for file in left
        if not _NO_TARGETS.fullmatch(os.path.basename(file))
    ]


def mostly_paired(pairs: list[Pair]) -> bool:
    """Whether enough images have their file for the folders to be meant as pairs."""
    return sum(bool(each.file) for each in pairs) >= max(1, LEAST_PAIRED * len(pairs))


def faults_of(pairs: list[Pair]) -> list[Problem]:
    """Return the faults of these pairs, numbered by their places."""
    return [each.fault._replace(image=n) for n, each in enumerate(pairs) if each.fault]


def without_targets(images: list[str], where: str, split: str, format: str, options: Options) -> Columns:
    """Return the source of a split that has only images, as a test split often has."""
    if split != "test" and options.format is None:
        warn(f'{where} has no targets, though another split has. Pass format="{format}" if that is meant.')
    return samples_of(file_list(images), options)
