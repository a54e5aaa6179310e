"""Annotated images as a source: the columns of each task, and the checks that an image fits what is said of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import BOXES, IMAGE, KEYPOINTS, LABELS, MASK, MASKS, USUAL_KINDS
from stoker.data.chunk import Chunk, Rows
from stoker.data.source import Column
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, UsageError, warn
from stoker.formats.images.encoded import CheckedImages, EncodedImages
from stoker.formats.images.masks import IGNORED, shown_size
from stoker.formats.outlines import OutlineColumn
from stoker.kernels.array_types import Indices
from stoker.kernels.targets.outlines import END_PART, FIRST_PART
from stoker.sources.annotated.annotations import (
    DETECTION,
    INSTANCES,
    POSES,
    SEGMENTATION,
    TASKS,
    Annotations,
    Problem,
)
from stoker.sources.annotated.mask_files import MaskFiles
from stoker.sources.annotated.reporting import report, warn_of_other_units
from stoker.sources.image_files import samples_of
from stoker.sources.options import Options
from stoker.storage.file_list import FileList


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
        self._encoded = images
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
            self._require_size(index, size, self.sizes[index].tolist(), "its annotations are for")
        if masks is not None:
            self._require_size(index, size, masks.size(index), f"{masks.name(index)} is")

    def _require_size(self, index: int, size: tuple[int, int], stated: Sequence[int], said: str) -> None:
        if size == tuple(stated):
            return
        found = f"the image is {size[0]} x {size[1]}, but {said} {stated[0]} x {stated[1]}"
        turns = self._encoded.decoding.exif
        if shown_size(self._encoded.encoded(index), not turns) == tuple(stated):
            argument, how = ("exif=False", "as it is stored") if turns else ("exif=True", "turned upright")
            raise DataError(
                f"{found}, which contradicts its EXIF rotation. If it was annotated {how}, pass {argument} to "
                "stoker.open."
            )
        raise DataError(
            f"{found}. If the image was resized or turned after it was annotated, do so to its targets too."
        )


@dataclass(frozen=True)
class _Check:
    """The check of a column of images. `indices` has the sample of each of its rows, if those differ."""

    source: AnnotatedSamples
    indices: Indices | None
    masks: MaskFiles | None

    def __call__(self, row: int, size: tuple[int, int]) -> None:
        self.source.check(row if self.indices is None else int(self.indices[row]), size, self.masks)


def of_annotations(
    annotations: Annotations, files: FileList, options: Options, where: str, more_tasks: Collection[str] = ()
) -> AnnotatedSamples:
    """Return the source of these images with the targets of the user's task. `where` names the annotations.

    `more_tasks` are those that other files of the dataset serve.
    """
    task = options.task or DETECTION
    if not annotations.has(needed := TASKS[task]):
        offered = [name for name, kind in TASKS.items() if annotations.has(kind) or name in more_tasks]
        raise UsageError(f"task={task!r} needs {needed}, and {where} has no {needed}. Its tasks are {offered}.")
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
        if len(classes) > IGNORED:
            warn(f"{where} has a class {IGNORED}, which masks are padded with. Choose a mask_fill in vision.Fields.")
    problems = [each for each in annotations.problems if each.about in (BOXES, needed)]
    source = AnnotatedSamples(files, targets | annotations.of_images, options, classes, annotations.sizes, problems)
    source.flip_order = None if annotations.flip_order is None else tuple(annotations.flip_order)
    report(problems, where)
    if options.format is None:
        warn_of_other_units(annotations, where)
    return source
