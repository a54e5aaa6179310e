"""Find YOLO's images and labels: by a `data.yaml` or an `obj.data`, or in folders named as they usually are."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from stoker.data.spec.sources import Columns
from stoker.errors import DataError, UsageError
from stoker.sources.annotated.annotations import Annotations, Problem
from stoker.sources.annotated.layouts import yolo
from stoker.sources.annotated.layouts.legends import list_among, names_in
from stoker.sources.annotated.layouts.places import are_classes, files_in, folders_in
from stoker.sources.annotated.layouts.reading import Reader, head_of, lines_of
from stoker.sources.annotated.layouts.sides import (
    Pair,
    Sidecars,
    Sides,
    faults_of,
    hold_classes,
    mostly_paired,
    paired,
    sidecars,
    splits_in,
    usage_of,
    without_targets,
)
from stoker.sources.annotated.layouts.yolo_settings import (
    SUFFIXES,
    Settings,
    joined,
    located,
    looks_like_settings,
    read_settings,
)
from stoker.sources.annotated.samples import of_annotations
from stoker.sources.collection import Collection, Usage
from stoker.sources.image_files import file_list
from stoker.sources.layout import is_container, split_in
from stoker.sources.options import Options
from stoker.storage.files import printable

_MOST_FILES, _DEEPEST = 32, 4
_WORD = "label file"
_LABELS = sidecars("labels", ".txt", lambda file: yolo.has_rows(head_of(file)))
_ANY_TEXT: Sidecars = sidecars("labels", ".txt", lambda file: True)
_Listing = Callable[[], tuple[list[Pair], list[Problem]]]


def find(path: Path, options: Options, is_asked_for: bool) -> Collection | None:
    """Return the dataset of a file of settings, or of a folder with such a file or with YOLO's labels."""
    if not path.is_dir():
        is_named = path.suffix.lower() in SUFFIXES
        if options.format == "yolo" or (is_named and (is_asked_for or looks_like_settings(path))):
            settings = read_settings(path, options)
            found = _by_settings(path, path, settings, options) if settings.splits else None
            if found := found or _by_folders(path.parent, path, options, is_asked_for=True):
                return found
            raise DataError(f"{printable(path)} does not say where the images are. Give it a train or a val.")
        return None
    files = [path / name for name in files_in(path, *SUFFIXES)]
    usual = [file for file in files if file.name.lower() == "data.yaml"]
    files = usual or list(filter(looks_like_settings, files[:_MOST_FILES]))
    if files and (is_asked_for or not are_classes(path) or splits_in(path, _LABELS, False)):
        if len(files) > 1:
            raise UsageError(f"{printable(path)} has {[file.name for file in files]}. Open the one that you want.")
        # The file may be another program's. If there are labels, it is read again below, and then raises.
        with contextlib.suppress(*[DataError] * (not (is_asked_for and looks_like_settings(files[0])))):
            settings = read_settings(files[0], options)
            if settings.splits and _leads_to_labels(settings, options, is_asked_for):
                return _by_settings(path, files[0], settings, options)
    if options.format is None and "imagesets" in map(str.lower, folders_in(path)):  # VOC, with labels made from it
        return None
    above = path.parent / "data.yaml"  # of the dataset whose split this is
    files = files or ([above] if split_in(path.name) and "data.yaml" in files_in(path.parent, ".yaml") else [])
    return _by_folders(path, files[0] if files else None, options, is_asked_for)


def _by_folders(path: Path, file: Path | None, options: Options, is_asked_for: bool) -> Collection | None:
    splits = splits_in(path, _LABELS, is_asked_for) or (splits_in(path, _ANY_TEXT, True) if options.format else {})
    if not splits:
        return None
    listings: dict[str, _Listing] = {split: cache(partial(paired, own, ".txt", _WORD)) for split, own in splits.items()}
    split, first = next((split, own) for split, own in splits.items() if own.targets)
    if not is_asked_for and (hold_classes(path, splits) or not mostly_paired(listings[split]()[0])):
        return None
    usage, settings = usage_of(splits, "labels"), Settings()
    if file is not None:
        settings = read_settings(file, options)
    elif file := list_among(path, first.targets, first.targets and first.targets.parent, first.images):
        settings = Settings(dict(enumerate(names_in(file, options))))
    usage += [Usage(printable(file), True, "the classes")] if file else []
    return _Dataset(path, settings, listings, options).collection(usage)


def _places(settings: Settings, split: str) -> list[Path | None]:
    return [located(each, settings.bases, inside_first=settings.is_roboflows) for each in settings.splits[split]]


def _leads_to_labels(settings: Settings, options: Options, is_asked_for: bool) -> bool:
    """Whether some split's images have labels. A `data.yaml` may also describe class folders."""
    for place in (place for split in settings.splits for place in _places(settings, split) if place):
        if place.is_dir() and not is_asked_for and are_classes(place):
            return False
        if not place.is_dir() or _sides_of(place).targets:
            return True
    return options.format is not None


def _by_settings(path: Path, file: Path, settings: Settings, options: Options) -> Collection:
    usage = [Usage(printable(file), True, "the splits and the classes")]
    listings, absent = dict[str, _Listing](), dict[str, Callable[[], Columns]]()
    for split, written in settings.splits.items():
        places = _places(settings, split)
        if None in places:
            lost = written[places.index(None)]
            usage.append(Usage(lost, False, f"the {split} split, which is not there"))
            absent[split] = partial(_refuse, file, split, lost)
            continue
        there = [place for place in places if place]
        listings[split] = cache(partial(_listing, there, settings, options))
        for place in there:
            listed = [Usage(printable(place), True, f"the list of the {split} split")]
            usage += usage_of({split: _sides_of(place)}, "labels") if place.is_dir() else listed
    if not listings:
        next(iter(absent.values()))()
    found = _Dataset(path, settings, listings, options).collection(usage)
    # Exports name a val and a test split whether or not there is one.
    return replace(found, splits=found.splits | absent, only_by_name=frozenset(absent.keys() - {"train"}))


def _refuse(file: Path, split: str, written: str) -> Columns:
    raise DataError(
        f"{printable(file)} has its {split} split at {written}, which is not there. Mend its path, or say where the "
        "paths start with root=."
    )


def _sides_of(images: Path) -> Sides:
    """Return a folder of images with that of its labels: `labels` in place of the last `images`, or else itself."""
    folder, below = images, list[str]()
    for _ in range(_DEEPEST):
        for name in folders_in(folder.parent) if is_container(folder.name) else ():
            if name.lower() == "labels" and (labels := joined(folder.parent, [name, *below])).is_dir():
                return Sides(images, labels)
        folder, below = folder.parent, [folder.name, *below]
    if {"images", "labels"} <= set(folders_in(images)):
        return Sides(images / "images", images / "labels")
    return Sides(images, images if _ANY_TEXT.fill(images) else None)


def _listing(places: list[Path], settings: Settings, options: Options) -> tuple[list[Pair], list[Problem]]:
    pairs, problems = list[Pair](), list[Problem]()
    for place in places:
        own, left = paired(_sides_of(place), ".txt", _WORD) if place.is_dir() else _listed(place, settings, options)
        pairs += own
        problems += left
    return list(dict.fromkeys(pairs)), problems


def _listed(file: Path, settings: Settings, options: Options) -> tuple[list[Pair], list[Problem]]:
    """Return the images that a text file lists, in its order."""
    lines = [line.replace("\\", "/") for line in lines_of(file, options) if line and not line.startswith("#")]
    bases, folders = [file.parent, *settings.bases], dict[str, Path | None]()
    known, pairs, problems = dict[str, Pair](), list[Pair](), list[Problem]()
    for line in lines:
        written, name = os.path.split(line)
        if written not in folders:
            image = located(line, bases)
            folder = image.parent if image else located(written, bases)
            if folder and folder.is_dir() and folder not in folders.values():
                own, left = paired(_sides_of(folder), ".txt", _WORD, is_deep=False)
                known |= {each.image: each for each in own}
                problems += left
            folders[written] = folder
        path = str(folder / name if (folder := folders[written]) else joined(file.parent, line.split("/")))
        pairs.append(known.get(path) or Pair(name, path, ""))
    if pairs and known.keys().isdisjoint(each.image for each in pairs):
        raise DataError(
            f"None of the images that {printable(file)} lists is there, such as {lines[0]:.200}. Export the dataset "
            "with its images, or say where the paths start with root=."
        )
    return pairs, list(dict.fromkeys(problems))


@dataclass(frozen=True)
class _Dataset:
    path: Path
    settings: Settings
    listings: dict[str, _Listing]
    options: Options

    def collection(self, usage: list[Usage]) -> Collection:
        loaders = {split: partial(self._load, split) for split in self.listings}
        return Collection(printable(self.path), dict(loaders), layout="yolo", usage=usage)

    def _read(self, split: str) -> Annotations:
        pairs, reader = self.listings[split]()[0], Reader(self.options)
        paths = (path for each in pairs for path in (each.image, each.file))
        identity = "yolo", split, self.settings.identity
        return reader.cached(self.path, identity, paths, lambda: yolo.parse(pairs, self.settings, reader))

    def _has_labels(self, split: str) -> bool:
        return any(each.file for each in self.listings[split]()[0])

    def _load(self, split: str) -> Columns:
        (pairs, left), where = self.listings[split](), f"the {split} split of {printable(self.path)}"
        images = [each.image for each in pairs]
        if not pairs:
            raise DataError(f"There is no image in {where}. Check its path.")
        if not self._has_labels(split):
            if left or not any(map(self._has_labels, self.listings)):
                raise DataError(
                    f"No image of {where} has a label file. That of images/a.jpg is labels/a.txt, or lies beside it."
                )
            return without_targets(images, where[0].upper() + where[1:], split, "yolo", self.options)
        annotations = self._read(split)
        if self.settings.classes is None:  # the splits share them
            lists = (self._read(other).classes for other in self.listings if self._has_labels(other))
            annotations = annotations.with_classes(max(lists, key=len))
        annotations = replace(annotations, problems=[*faults_of(pairs), *annotations.problems, *left])
        return of_annotations(annotations, file_list(images), self.options, where)
