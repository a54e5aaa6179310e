"""Annotated images as a source: the columns of each task, and the checks that an image fits what is said of it."""

import copy
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import BOXES, IMAGE, KEYPOINTS, LABELS, MASK, MASKS, USUAL_KINDS
from stoker.data.chunk import Chunk, Rows
from stoker.data.source import Column
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, UsageError, warn
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.encoded import CheckedImages, EncodedImages
from stoker.formats.images.masks import decode_mask, shown_size
from stoker.formats.outlines import OutlineColumn
from stoker.kernels.array_types import Indices
from stoker.kernels.targets.outlines import END_PART, FIRST_PART
from stoker.sources.annotated.annotations import (
    DETECTION,
    INSTANCES,
    NO_IMAGE,
    POSES,
    SEGMENTATION,
    TASKS,
    Annotations,
    Problem,
)
from stoker.sources.image_files import ImageFiles, samples_of
from stoker.sources.options import Options
from stoker.storage.file_list import FileList
from stoker.storage.files import reading

_IGNORED = 255
_FEWEST_JUDGED, _MOST_CLIPPED = 10, 0.4


@dataclass(frozen=True)
class _ObjectColumn:
    """A field with a row for each object."""

    rows: NDArray[Any]
    starts: Indices

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.rows[self.starts[index] : self.starts[index + 1]].copy()


@dataclass(frozen=True)
class _ClassMasks:
    """A column of masks with each object's label plus one, small objects over large ones, on a background of 0."""

    outlines: OutlineColumn
    labels: _ObjectColumn
    classes: int

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, index: int) -> NDArray[Any]:
        planes, labels = self.outlines[index], self.labels[index]
        mask = np.zeros(planes.shape[1:], np.min_scalar_type(self.classes))
        for n in sorted(range(len(planes)), key=lambda n: -np.count_nonzero(planes[n])):
            np.copyto(mask, int(labels[n]) + 1, where=planes[n].view(bool))
        return mask


class MaskFiles:
    """A column of masks that are files of their own. Each is decoded when it is asked for, with its values kept."""

    def __init__(self, files: FileList, options: Options) -> None:
        self._files = ImageFiles(files, options.decoding or Decoding(), options.remote if files.has_urls() else None)
        self._read: dict[int, bytes] | None = None

    def __len__(self) -> int:
        return len(self._files)

    def for_chunk(self) -> "MaskFiles":
        """Return the column for one chunk, which reads each file once, for both its size and its values."""
        column = copy.copy(self)
        column._read = {}
        return column

    def name(self, index: int) -> str:
        return f"its mask {self._files.files.name(index)}"

    def _encoded(self, index: int) -> bytes:
        if self._read is None:
            return self._files.encoded(index)
        return self._read.get(index) or self._read.setdefault(index, self._files.encoded(index))

    def size(self, index: int) -> tuple[int, int]:
        """Return a mask's height and width, without decoding it."""
        with reading(self.name(index)):
            return shown_size(self._encoded(index), self._files.decoding.exif)

    def __getitem__(self, index: int) -> NDArray[Any]:
        with reading(self.name(index)):
            return self.decoded(self._encoded(index))

    def decoded(self, data: bytes) -> NDArray[Any]:
        """Return the values of one file."""
        return decode_mask(data, self._files.decoding.exif)


class AnnotatedSamples(Columns):
    """Image files with targets. A sample is bad if it has a fault, or if its image is not of the size that they assume.

    `sizes` has the height and width that the annotations give each image, if they do. `problems` are those that bear
    on these targets.
    """

    def __init__(
        self,
        files: FileList,
        targets: Mapping[str, Column],
        options: Options,
        classes: Sequence[str] | None = None,
        sizes: Indices | None = None,
        problems: Sequence[Problem] = (),
    ) -> None:
        if options.decoding and options.decoding.draft:
            raise UsageError("draft= would shrink the images and not their targets. Leave it out.")
        self._images = samples_of(files, options)
        self.remote, self.sizes, self.problems = self._images.remote, sizes, list(problems)
        self._faults = {each.image: each for each in reversed(problems) if each.is_fault}
        images, masks = self._images.columns[IMAGE], targets.get(MASK)
        assert isinstance(images, EncodedImages)
        self._turns = images.decoding.exif
        check = _Check(self, None, masks if isinstance(masks, MaskFiles) else None)
        super().__init__({IMAGE: CheckedImages(images, check), **targets}, classes, files.name)
        own = {name: LABELS for name, column in targets.items() if isinstance(column, _ObjectColumn)}
        self.kinds = own | {name: kind for name, kind in USUAL_KINDS.items() if name in targets}

    def load(self, chunk: Chunk) -> None:
        self._images.load(chunk)
        images, rows = chunk.table[IMAGE]
        assert isinstance(images, EncodedImages)
        chunk.table = {name: Rows(column, chunk.indices) for name, column in self.columns.items()}
        masks = column.for_chunk() if isinstance(column := self.columns.get(MASK), MaskFiles) else None
        if masks is not None:
            chunk.table[MASK] = Rows(masks, chunk.indices)
        # Images that were fetched ahead are numbered by their place in the chunk.
        check = _Check(self, None if rows is chunk.indices else chunk.indices, masks)
        chunk.table[IMAGE] = Rows(CheckedImages(images, check), rows)

    def check(self, index: int, size: tuple[int, int], masks: MaskFiles | None) -> None:
        """Raise a DataError if the sample has a fault, or its annotations are for another size than its image has."""
        if (fault := self._faults.get(index)) is not None:
            raise DataError(f"{fault.detail}. {fault.outcome}")
        if self.sizes is not None:
            self._require_size(size, self.sizes[index].tolist(), "its annotations are for")
        if masks is not None:
            self._require_size(size, masks.size(index), f"{masks.name(index)} is")

    def _require_size(self, size: tuple[int, int], stated: Sequence[int], said: str) -> None:
        if size == tuple(stated):
            return
        remedy = "If the image was resized after it was annotated, resize the targets too."
        if size[::-1] == tuple(stated):
            argument, how = ("exif=False", "as it is stored") if self._turns else ("exif=True", "turned upright")
            remedy = f"If it has an EXIF rotation, and was annotated {how}, pass {argument} to stoker.open."
        raise DataError(f"the image is {size[0]} x {size[1]}, but {said} {stated[0]} x {stated[1]}. {remedy}")


@dataclass(frozen=True)
class _Check:
    """The check of a column of images. `indices` has the sample of each of its rows, if those differ."""

    source: AnnotatedSamples
    indices: Indices | None
    masks: MaskFiles | None

    def __call__(self, row: int, size: tuple[int, int]) -> None:
        self.source.check(row if self.indices is None else int(self.indices[row]), size, self.masks)


def of_annotations(annotations: Annotations, files: FileList, options: Options, where: str) -> AnnotatedSamples:
    """Return the source of these images with the targets of the user's task. `where` names the annotations."""
    task = options.task or DETECTION
    if not annotations.has(needed := TASKS[task]):
        offered = [name for name, kind in TASKS.items() if annotations.has(kind)]
        raise UsageError(f"{where} has no {needed}, which task={task!r} needs. Its tasks are {offered}.")
    if needed == MASKS:  # an object that has lost its whole outline to a blemish
        annotations = annotations.only(annotations.outlines[:, FIRST_PART] < annotations.outlines[:, END_PART])
    starts, classes = annotations.starts, annotations.classes
    objects = {name: _ObjectColumn(rows, starts) for name, rows in annotations.of_objects.items()}
    outlines = OutlineColumn(annotations.numbers, annotations.edges, annotations.outlines, starts, annotations.sizes)
    targets: dict[str, Column] = {**objects}
    if task == INSTANCES:
        targets[MASKS] = outlines
    elif task == POSES:
        targets[KEYPOINTS] = _ObjectColumn(annotations.keypoints, starts)
    elif task == SEGMENTATION:
        targets, classes = {MASK: _ClassMasks(outlines, objects[LABELS], len(classes))}, ["background", *classes]
        if len(classes) > _IGNORED:
            warn(f"{where} has a class {_IGNORED}, which masks are padded with. Choose a mask_fill in vision.Fields.")
    problems = [each for each in annotations.problems if each.about in (BOXES, needed)]
    source = AnnotatedSamples(files, targets | annotations.of_images, options, classes, annotations.sizes, problems)
    source.flip_order = None if annotations.flip_order is None else tuple(annotations.flip_order)
    report(problems, where)
    if options.format is None:
        _warn_of_other_units(annotations, where)
    return source


def report(problems: Sequence[Problem], where: str) -> None:
    """Log how many blemishes of each kind were mended, and how many samples have faults."""
    logger = logging.getLogger("stoker")
    counts = Counter((each.kind, each.outcome) for each in problems if not each.is_fault)
    if counts:
        said = "; ".join(f"{count:,} x {kind}, {outcome}" for (kind, outcome), count in counts.items())
        logger.warning(
            "Mended in %s: %s. For one, %s.", where, said, next(p.detail for p in problems if not p.is_fault)
        )
    if faults := [each for each in problems if each.is_fault and each.image != NO_IMAGE]:
        message = '%d sample(s) of %s will be errors, or skipped under on_error="skip". For one, %s.'
        logger.warning(message, len({each.image for each in faults}), where, faults[0].detail)


def _warn_of_other_units(annotations: Annotations, where: str) -> None:
    """Warn if the boxes as a whole look as if they were written by another convention than the format's."""
    boxes = annotations.of_objects[BOXES]
    clipped = sum(each.outcome == "clipped" for each in annotations.problems)
    remedy = "Correct the file, or name its format= if it is right."
    if len(boxes) and boxes[:, 2:].max() <= 2 < annotations.sizes.min():
        warn(f"Every box of {where} lies within two pixels of the corner, so they may be shares of the sides. {remedy}")
    elif len(boxes) >= _FEWEST_JUDGED and clipped > _MOST_CLIPPED * len(boxes):
        warn(
            f"{clipped:,} of the {len(boxes):,} boxes of {where} reach over their image's edge, so they may give far "
            f"corners for sides, or be for images of another size. {remedy}"
        )
