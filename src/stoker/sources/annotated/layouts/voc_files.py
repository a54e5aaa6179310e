"""Find Pascal VOC's files: in the official layout, and as labelme, LabelImg, CVAT and Roboflow export them."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from stoker.conventions import MASK
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, UsageError
from stoker.formats.images.masks import VOC_COLOURS, Legend
from stoker.sources.annotated.annotations import INSTANCES, NO_IMAGE, SEGMENTATION, Annotations, Problem
from stoker.sources.annotated.layouts import voc
from stoker.sources.annotated.layouts.legends import legend_near, list_among, names_in
from stoker.sources.annotated.layouts.places import files_in, folders_in
from stoker.sources.annotated.layouts.reading import Reader, head_of, lines_of
from stoker.sources.annotated.layouts.sides import (
    Pair,
    Sides,
    faults_of,
    hold_classes,
    mostly_paired,
    paired,
    sidecars,
    splits_in,
    stem_of,
    usage_of,
    without_targets,
)
from stoker.sources.annotated.mask_files import MaskFiles
from stoker.sources.annotated.reporting import report
from stoker.sources.annotated.samples import AnnotatedSamples, of_annotations
from stoker.sources.collection import Collection, Usage, name_splits
from stoker.sources.image_files import file_list
from stoker.sources.layout import holds_images, is_container
from stoker.sources.options import Options
from stoker.storage.files import printable, version_of

_XML = sidecars("XML files", ".xml", lambda file: bool(re.search(r"<(\w+:)?annotation[\s>/]", head_of(file), re.I)))
_MASK_FOLDERS = {SEGMENTATION: "segmentationclass", INSTANCES: "segmentationobject"}
_Chosen = tuple[list[Pair], list[Problem]]


def find(path: Path, options: Options, is_asked_for: bool) -> Collection | None:
    """Return the dataset of a folder with VOC's XML files or masks, or of the VOCdevkit that holds one."""
    if not path.is_dir():
        return None
    if "vocdevkit" in (folders := _by_name(path)):
        folders = _by_name(path := folders["vocdevkit"])
    years = [each for name, each in folders.items() if name.startswith("voc") and "jpegimages" in _by_name(each)]
    if len(years) > 1:
        raise UsageError(
            f"{printable(path)} has the datasets {[each.name for each in years]}. Open one, or a list of those to join."
        )
    root = years[0] if years and "jpegimages" not in folders else path
    folders, masks = _by_name(root), _mask_folders(root)
    xml = splits_in(root, _XML, is_asked_for)
    if not (xml or masks or ("annotations" in folders and "imagesets" in folders)):
        return None
    images = options.root or folders.get("jpegimages") or next((folders[n] for n in folders if is_container(n)), None)
    if (options.root or not xml) and "annotations" in folders and _XML.fill(folders["annotations"]):
        xml = {"train": Sides(images or root, folders["annotations"])}
    if not (xml or masks) or (not is_asked_for and hold_classes(root, xml or {"train": Sides(images or root, None)})):
        return None
    task = options.task or (None if xml else SEGMENTATION if SEGMENTATION in masks else INSTANCES)
    if task in masks and images is None:
        raise DataError(f"{printable(root)} has masks and no JPEGImages. Say where the images are with root=.")
    if not (xml or task in masks):
        raise UsageError(f"{printable(root)} has no XML files, which task={task!r} needs. Its tasks are {list(masks)}.")
    sides = {"train": Sides(images, masks[task])} if images and task and task in masks else xml
    dataset = _Dataset(root, sides, xml, masks, replace(options, task=task))
    is_usual = "jpegimages" in folders or "imagesets" in folders
    if not (is_asked_for or is_usual or mostly_paired(next(iter(dataset.pairings.values()))[0])):
        return None
    return dataset.collection()


def _by_name(folder: Path) -> dict[str, Path]:
    return {name.lower(): folder / name for name in folders_in(folder)}


def _mask_folders(root: Path) -> dict[str, Path]:
    """Return the folder of masks for each task that has one. Older versions of labelme end its name in PNG."""
    folders = _by_name(root)
    named = ((task, folders.get(name + ending)) for task, name in _MASK_FOLDERS.items() for ending in ("png", ""))
    return {task: folder for task, folder in named if folder and holds_images(folder)}


@dataclass
class _Dataset:
    root: Path
    sides: dict[str, Sides]  # of the files that decide which images there are: the task's masks, or else XML files
    xml: dict[str, Sides]
    masks: dict[str, Path]
    options: Options

    @property
    def _has_masks(self) -> bool:
        return self.options.task in self.masks

    @property
    def _word(self) -> str:
        return "mask" if self._has_masks else "annotation file"

    @cached_property
    def pairings(self) -> dict[str, _Chosen]:
        suffix = None if self._has_masks else ".xml"
        return {split: paired(own, suffix, self._word) for split, own in self.sides.items()}

    @cached_property
    def _lists(self) -> tuple[dict[str, Path], bool]:
        """The list of each split, and whether they are this task's own, whose images must all have their file."""
        if len(self.sides) > 1 or (top := _by_name(self.root).get("imagesets")) is None:
            return {}, False
        sets = _by_name(top)
        wanted, other = ("segmentation", "main") if self._has_masks else ("main", "segmentation")
        for folder in filter(None, (sets.get(wanted), top, sets.get(other))):
            stems = {name[: -len(".txt")]: folder / name for name in files_in(folder, ".txt")}
            # Beside train.txt, dog_train.txt says which of its images have a dog.
            own = [stem for stem in stems if not any(stem.endswith(f"_{each}") for each in stems)]
            lists = {split: stems[stem] for stem, split in name_splits(own).items() if version_of(stems[stem])[0]}
            for whole in ("trainval", "default"):
                if whole in lists and "train" not in lists:
                    lists["train"] = lists[whole] if whole == "trainval" else lists.pop(whole)
            if lists:
                return lists, folder == sets.get(wanted)
        return {}, False

    @cached_property
    def usage(self) -> list[Usage]:
        lists = self._lists[0]
        usage = usage_of(self.sides, f"{self._word}s")
        if lists:
            usage = [each._replace(why=each.why.replace("train split's ", "")) for each in usage]
        usage += [Usage(printable(file), True, f"the list of the {split} split") for split, file in lists.items()]
        others = {task: folder for task, folder in self.masks.items() if task != self.options.task}
        return usage + [Usage(printable(folder), False, f"for the task {task}") for task, folder in others.items()]

    def collection(self) -> Collection:
        loaders = {split: partial(self._load, split) for split in self._lists[0] or self.sides}
        joined = frozenset({"trainval"} & loaders.keys())
        return Collection(printable(self.root), dict(loaders), layout="voc", usage=self.usage, only_by_name=joined)

    @cached_property
    def _chosen(self) -> dict[str, _Chosen]:
        """The images of each split, and what was left out."""
        lists, are_own = self._lists
        if not lists:
            return {split: self._with_files(*pairing) for split, pairing in self.pairings.items()}
        [(pairs, left)] = self.pairings.values()
        by_name, chosen = {each.name: each for each in pairs}, {}
        for split, file in lists.items():
            lines = dict.fromkeys(line for line in lines_of(file, self.options) if line and not line.startswith("#"))
            own = list(dict.fromkeys(self._named(line, file, by_name, are_own) for line in lines))
            problems = left if split == ("train" if "train" in lists else next(iter(lists))) else []
            chosen[split] = (own, problems) if are_own else self._with_files(own, problems)
        return chosen

    def _named(self, line: str, file: Path, by_name: dict[str, Pair], needs_file: bool) -> Pair:
        """Return the image that a line of a list names, with or without its folders and its extension."""
        name = stem_of(line.strip('"').replace("\\", "/"))
        spellings = name, name.rpartition("/")[2], stem_of(line.split()[0]).rpartition("/")[2]
        if (pair := next(filter(None, map(by_name.get, spellings)), None)) is None:
            found = f"{printable(file)} lists {line!r:.100}, and there is no such image"
            fault = Problem("listed image that is not there", NO_IMAGE, found, "Restore it, or remove the line.", True)
            return Pair(name, os.path.join(str(self.sides["train"].images), f"{name}.jpg".replace("\0", "")), "", fault)
        if pair.file or not needs_file:
            return pair
        found = f"{printable(file)} lists {name}, which has no {self._word}"
        if not self._has_masks and "labelmap.txt" in files_in(self.root, ".txt"):  # CVAT's
            return pair._replace(fault=Problem(f"image without an {self._word}", 0, found, "taken to have no objects"))
        fault = Problem(f"listed image without its {self._word}", NO_IMAGE, found, "Add it, or remove the line.", True)
        return pair._replace(fault=fault)

    def _with_files(self, pairs: list[Pair], problems: list[Problem]) -> _Chosen:
        """Leave out the images that have no file, unless none has. They may not have been annotated yet."""
        if not any(each.file for each in pairs):
            return pairs, problems
        kind, bare = f"image without its {self._word}", (each for each in pairs if not (each.file or each.fault))
        left = [Problem(kind, NO_IMAGE, f"{printable(each.image)} has no {self._word}", "left out") for each in bare]
        return [each for each in pairs if each.file or each.fault], [*problems, *left]

    def _load(self, split: str) -> Columns:
        (pairs, left), where = self._chosen[split], f"the {split} split of {printable(self.root)}"
        images = [each.image for each in pairs]
        if not any(each.file for each in pairs):
            if split == "train" or not pairs or not any(each.file for own, _ in self._chosen.values() for each in own):
                found = "".join(f": {each.detail}" for each in [*faults_of(pairs), *left][:1])
                raise DataError(
                    f"No image of {where} has its {self._word}{found}. Give them like names, or say where the images "
                    "are with root=."
                )
            return without_targets(images, where[0].upper() + where[1:], split, "voc", self.options)
        if self._has_masks and self.options.task == SEGMENTATION:
            report(problems := [*faults_of(pairs), *left], where)
            column = MaskFiles(file_list(each.file for each in pairs), self.options, self._legend)
            classes = self._legend and self._legend.classes
            return AnnotatedSamples(file_list(images), {MASK: column}, self.options, classes, problems=problems)
        place = {image: n for n, image in enumerate(self._items)}
        annotations = self._annotations.of_these(np.array([place[image] for image in images]))
        annotations = replace(annotations, problems=[*faults_of(pairs), *annotations.problems, *left])
        return of_annotations(annotations, file_list(images), self.options, where, self.masks)

    def _files_by_image(self, sides: list[Sides], suffix: str | None) -> dict[str, str]:
        return {each.image: each.file for own in sides for each in paired(own, suffix, "file")[0]}

    @cached_property
    def _items(self) -> dict[str, voc.Files]:
        """The files of the images of all splits, which are parsed together, and so agree in classes and corners."""
        pairs = [each for own, _ in self._chosen.values() if any(each.file for each in own) for each in own]
        if not self._has_masks:
            return {each.image: voc.Files(each.image, each.file) for each in pairs}
        xml, images = self._files_by_image(list(self.xml.values()), ".xml"), self.sides["train"].images
        classes = self._files_by_image([Sides(images, self.masks.get(SEGMENTATION))], None)
        return {
            image: voc.Files(image, xml.get(image, ""), file, classes.get(image, "")) for _, image, file, _ in pairs
        }

    @cached_property
    def _annotations(self) -> Annotations:
        items, reader = list(self._items.values()), Reader(self.options)
        first = next(iter(self.xml.values())).targets if self.xml else None
        file, legend = list_among(self.root, first), self._legend if self._has_masks else None
        listed = names_in(file, self.options) if file else legend and list(legend.classes)
        identity, paths = ("voc", self._has_masks, listed, legend), (path for item in items for path in item)
        annotations = reader.cached(self.root, identity, paths, lambda: voc.parse(items, listed, legend, reader))
        self.usage.extend(Usage(printable(first or self.root), True, note) for note in annotations.notes)
        self.usage.extend([Usage(printable(file), True, "the classes")] if file else [])
        return annotations

    @cached_property
    def _legend(self) -> Legend | None:
        """The classes of the masks: as a file gives them, or else VOC's own if the first XML file is of those."""
        if legend := legend_near(self.root, self.root, self.options):
            self.usage.append(Usage(legend.file, True, "the masks' classes"))
            return legend
        folder = next((each.targets for each in self.xml.values()), None)
        for name in files_in(folder, ".xml")[:1] if folder else ():
            with contextlib.suppress(DataError):
                if folder and voc.document_of(Reader(self.options).text(str(folder / name))).is_official:
                    return Legend("Pascal VOC", ("background", *voc.CLASSES), VOC_COLOURS[: len(voc.CLASSES) + 1], True)
        return None
