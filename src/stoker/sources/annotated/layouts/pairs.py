"""Images with masks of the same names: in folders side by side, or in one folder with an ending such as `_mask`."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from stoker.conventions import MASK
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, warn
from stoker.sources.annotated.annotations import NO_IMAGE, SEGMENTATION, Problem
from stoker.sources.annotated.layouts.legends import legend_near
from stoker.sources.annotated.layouts.places import are_classes, some_files
from stoker.sources.annotated.layouts.sides import (
    LEAST_PAIRED,
    Sidecars,
    Sides,
    names_under,
    splits_in,
    stem_of,
    usage_of,
    without_targets,
)
from stoker.sources.annotated.mask_files import MaskFiles
from stoker.sources.annotated.reporting import report
from stoker.sources.annotated.samples import AnnotatedSamples
from stoker.sources.collection import Collection, Usage
from stoker.sources.layout import holds_images, is_image
from stoker.sources.options import Options
from stoker.storage.file_list import FileList
from stoker.storage.files import printable

_PROBES = 200
_ROLES = "mask|seg|segmentation|gt|label|annotation"
_MASK_ENDING = re.compile(rf"[-_. ]({_ROLES})s?$", re.IGNORECASE)
_AFFIXES = re.compile(rf"^({_ROLES}|image|img)s?[-_. ]|[-_. ]({_ROLES}|image|img|sat|L)s?$", re.IGNORECASE)
_Pairing = tuple[FileList, FileList, list[Problem]]


def _is_named_as_mask(name: str) -> bool:
    return is_image(name) and bool(_MASK_ENDING.search(stem_of(name)))


_MASKS = Sidecars("masks", holds_images, lambda folder: any(map(_is_named_as_mask, some_files(folder, _PROBES))))


def find(path: Path, options: Options, is_asked_for: bool) -> Collection | None:
    """Return the dataset of a folder whose images and masks pair by name."""
    if not path.is_dir() or options.task not in (None, SEGMENTATION):
        return None
    if not (splits := splits_in(path, _MASKS, is_asked_for)):
        return None
    pairing = cache(_pairing)
    if not is_asked_for:
        images, _, problems = pairing(next(each for each in splits.values() if each.targets))
        if len(images) - sum(each.is_fault for each in problems) < max(1, LEAST_PAIRED * len(images)):
            return None
        if are_classes(path):
            return None
    usage = usage_of(splits, "masks")
    loaders = {split: partial(_load, path, each, split, pairing, options, usage) for split, each in splits.items()}
    return Collection(printable(path), dict(loaders), layout="masks", usage=usage)


def _pairing(sides: Sides) -> _Pairing:
    """Return the images, the mask of each, and what did not pair."""
    assert sides.targets is not None
    own = names_under(sides.images)
    if sides.targets == sides.images:
        masks, own = list(filter(_is_named_as_mask, own)), [name for name in own if not _is_named_as_mask(name)]
    else:
        masks = names_under(sides.targets)
    by_stem, by_core = dict[str, list[str]](), dict[str, list[str]]()
    for name in masks:
        by_stem.setdefault(stem_of(name), []).append(name)
        by_core.setdefault(_core(name), []).append(name)
    matches = [by_stem.get(stem_of(name)) or by_core.get(_core(name), []) for name in own]
    where = printable(sides.targets)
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
        if name not in used and not sides.is_shared
    ]
    return _listed(sides.images, own), _listed(sides.targets, [each[0] if each else "" for each in matches]), problems


def _listed(folder: Path, names: list[str]) -> FileList:
    files, prefix = FileList(str(folder)), os.path.join(str(folder), "")
    for name in names:
        files.append(prefix + name)
    return files


def _core(name: str) -> str:
    """Return a path without its extensions, and without a word for its role at either end of its name."""
    folder, stem = os.path.split(stem_of(name))
    return os.path.join(folder, _AFFIXES.sub("", stem))


def _load(
    root: Path, own: Sides, split: str, pairing: Callable[[Sides], _Pairing], options: Options, usage: list[Usage]
) -> Columns:
    where = printable(own.images)
    if own.targets is None:
        paths = [os.path.join(str(own.images), name) for name in names_under(own.images)]
        return without_targets(paths, where, split, "masks", options)
    images, masks, problems = pairing(own)
    if len(images) == sum(each.is_fault for each in problems):
        found = f": {problems[0].detail}" if problems else ""
        raise DataError(f"No image of {where} has one mask of its name{found}. Give them like names.")
    if options.format is None and any(masks[n].lower().endswith((b".jpg", b".jpeg")) for n in (0, len(masks) - 1)):
        warn(
            f"The masks of {printable(own.targets)} are JPEGs, which blur their values, so each pixel is rounded to 0 "
            'or 255. Save them as PNG, or pass format="masks" if that is meant.'
        )
    if legend := legend_near(own.targets, root, options):
        usage.append(Usage(legend.file, True, "the masks' classes"))
    report(problems, where)
    column = MaskFiles(masks, options, legend)
    return AnnotatedSamples(images, {MASK: column}, options, legend and legend.classes, problems=problems)
