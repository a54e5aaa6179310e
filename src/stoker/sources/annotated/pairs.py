"""Images with masks of the same names: in folders side by side, or in one folder with an ending such as `_mask`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from stoker.conventions import MASK
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, warn
from stoker.sources.annotated.annotations import NO_IMAGE, SEGMENTATION, Problem
from stoker.sources.annotated.places import are_classes, folders_in, holds_masks, some_files
from stoker.sources.annotated.samples import AnnotatedSamples, MaskFiles, report
from stoker.sources.collection import Collection, Usage, split_named
from stoker.sources.image_files import samples_of
from stoker.sources.layout import (
    IMAGE_SUFFIXES,
    holds_images,
    is_container,
    is_image,
    is_target_folder,
    split_in,
    words_in,
)
from stoker.sources.options import Options
from stoker.storage.file_list import FileList, images_under
from stoker.storage.files import printable

_LEAST_PAIRED, _SEEN_AT_FIRST = 0.5, 200
_ROLES = "mask|seg|segmentation|gt|label|annotation"
_MASK_ENDING = re.compile(rf"[-_. ]({_ROLES})s?$", re.IGNORECASE)
_AFFIXES = re.compile(rf"^({_ROLES}|image|img)s?[-_. ]|[-_. ]({_ROLES}|image|img|sat|L)s?$", re.IGNORECASE)
_FILLERS = {"dir", "folder", "ground"}


@dataclass
class _Split:
    """The folders of one split's images and masks, which may be the same. A test split may have no masks."""

    images: Path
    masks: Path | None

    @cached_property
    def pairing(self) -> tuple[FileList, FileList, list[Problem]]:
        """The images, the mask of each, and what did not pair."""
        assert self.masks is not None
        own = _paths_under(self.images)
        masks = own if self.masks == self.images else _paths_under(self.masks)
        if self.masks == self.images:
            masks = [name for name in own if _is_named_as_mask(name)]
            own = [name for name in own if not _is_named_as_mask(name)]
        by_stem, by_core = dict[str, list[str]](), dict[str, list[str]]()
        for name in masks:
            by_stem.setdefault(_stem(name), []).append(name)
            by_core.setdefault(_core(name), []).append(name)
        matches = [by_stem.get(_stem(name)) or by_core.get(_core(name), []) for name in own]
        where = printable(self.masks)
        problems = [
            Problem("image with several masks", n, f"{where} has the masks {found} for it", "Keep one.", True)
            if found
            else Problem("image without a mask", n, f"{where} has no mask for {own[n]}", "Add one, or remove it.", True)
            for n, found in enumerate(matches)
            if len(found) != 1
        ]
        used = {name for found in matches for name in found}
        problems += [
            Problem("mask without an image", NO_IMAGE, f"{where}/{name} has no image", "left out")
            for name in masks
            if name not in used
        ]
        return (
            _listed(self.images, own),
            _listed(self.masks, [found[0] if found else "" for found in matches]),
            problems,
        )

    @property
    def is_paired(self) -> bool:
        """Whether enough images have their mask for the folders to be meant as pairs."""
        images, _, problems = self.pairing
        return len(images) - sum(each.is_fault for each in problems) >= max(1, _LEAST_PAIRED * len(images))


def _paths_under(folder: Path) -> list[str]:
    files, skipped = images_under(folder, [""], IMAGE_SUFFIXES)[0], len(os.path.join(str(folder), ""))
    return [files.path(n)[skipped:] for n in range(len(files))]


def _listed(folder: Path, names: list[str]) -> FileList:
    files, prefix = FileList(str(folder)), os.path.join(str(folder), "")
    for name in names:
        files.append(prefix + name)
    return files


def _stem(name: str) -> str:
    """Return a path without its extensions, of which `a.jpg.png` has two."""
    while is_image(name):
        name = name.rpartition(".")[0]
    return name


def _core(name: str) -> str:
    """Return a path without its extensions, and without a word for its role at either end of its name."""
    folder, stem = os.path.split(_stem(name))
    return os.path.join(folder, _AFFIXES.sub("", stem))


def _is_named_as_mask(name: str) -> bool:
    return is_image(name) and bool(_MASK_ENDING.search(_stem(name)))


def _family(name: str) -> list[str]:
    """Return the words of a folder's name that do not say what its files are, as `train` in `train_masks`."""
    words = words_in(re.sub("(?i)annot$", "", name))
    kept = (word for word in words if not (is_container(word) or is_target_folder(word) or word in _FILLERS))
    return [split_named(word) or word for word in kept if word != "jpeg"]


def _sides_in(folder: Path, is_asked_for: bool) -> Iterator[_Split]:
    """Yield the subfolders of images that have a subfolder of masks beside them."""
    names = folders_in(folder)
    masks = [name for name in names if holds_masks(name) and holds_images(folder / name)]
    others = [name for name in names if not is_target_folder(name) and not holds_masks(name)] if masks else []
    others = [name for name in others if holds_images(folder / name)]
    for name in others:
        own = [each for each in masks if _family(each) == _family(name)]
        own = own or (masks if is_asked_for and len(others) == 1 else [])
        if len(own) > 1 and is_asked_for:
            raise DataError(f"{printable(folder)} has several folders of masks for {name}: {own}. Keep one there.")
        if len(own) == 1 or (split_in(name) and not own):
            yield _Split(folder / name, folder / own[0] if own else None)


def _by_split(sides: list[_Split]) -> dict[str, _Split] | None:
    """Return each split of these pairs, which may be named after it or hold it. None if two claim the same."""
    found: list[tuple[str, _Split]] = []
    for each in sides:
        inner = (
            {} if split_in(each.images.name) else {n: split for n in folders_in(each.images) if (split := split_in(n))}
        )
        for name, split in inner.items():
            assert each.masks is not None
            theirs = [other for other in folders_in(each.masks) if split_in(other) == split]
            theirs = [name] if name in theirs else theirs
            is_flat = not any(map(split_in, folders_in(each.masks)))
            masks = each.masks / theirs[0] if len(theirs) == 1 else each.masks if is_flat and split != "test" else None
            found.append((split, _Split(each.images / name, masks)))
        found += [] if inner else [(split_in(each.images.name) or "train", each)]
    return dict(found) if len(dict(found)) == len(found) else None


def _within(folder: Path, is_asked_for: bool) -> _Split | None:
    """Return the pair of folders in one split's folder, or that folder itself if its masks lie among its images."""
    if len(sides := [each for each in _sides_in(folder, is_asked_for) if each.masks]) == 1:
        return sides[0]
    names = list(filter(is_image, some_files(folder, _SEEN_AT_FIRST)))
    return _Split(folder, folder) if any(map(_is_named_as_mask, names)) else None


def find(path: Path, options: Options, is_asked_for: bool) -> Collection | None:
    """Return the dataset of a folder whose images and masks pair by name."""
    if not path.is_dir() or options.task not in (None, SEGMENTATION):
        return None
    splits = _by_split(list(_sides_in(path, is_asked_for))) or {}
    if not any(each.masks for each in splits.values()):
        folders = {split: path / name for name in folders_in(path) if (split := split_in(name))} or {"train": path}
        splits = {split: _within(top, is_asked_for) or _Split(top, None) for split, top in folders.items()}
    first = next((each for each in (splits.get("train"), *splits.values()) if each and each.masks), None)
    if first is None or not (is_asked_for or (first.is_paired and not are_classes(path))):
        return None
    usage = [Usage(printable(each.images), True, f"the {split} split's images") for split, each in splits.items()]
    usage += [
        Usage(printable(each.masks), True, f"the {split} split's masks") for split, each in splits.items() if each.masks
    ]
    loaders = {split: partial(_load, each, split, options) for split, each in splits.items()}
    return Collection(printable(path), dict(loaders), layout="masks", usage=usage)


def _load(own: _Split, split: str, options: Options) -> Columns:
    if own.masks is None:
        if split != "test" and options.format is None:
            warn(
                f'{printable(own.images)} has no masks, though another split has. Pass format="masks" if that is meant.'
            )
        return samples_of(_listed(own.images, _paths_under(own.images)), options)
    images, masks, problems = own.pairing
    if len(images) == sum(each.is_fault for each in problems):
        found = f": {problems[0].detail}" if problems else ""
        raise DataError(f"No image of {printable(own.images)} has one mask of its name{found}. Give them like names.")
    if options.format is None and any(masks[n].lower().endswith((b".jpg", b".jpeg")) for n in (0, len(masks) - 1)):
        warn(
            f"The masks of {printable(own.masks)} are JPEGs, which blur their values, so each pixel is rounded to 0 or "
            '255. Save them as PNG, or pass format="masks" if that is meant.'
        )
    report(problems, printable(own.images))
    return AnnotatedSamples(images, {MASK: MaskFiles(masks, options)}, options, problems=problems)
