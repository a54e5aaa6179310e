"""The objects of a set of images in flat arrays, whatever format they were read from, and what was wrong with them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import BOXES, KEYPOINTS, LABELS, MASKS
from stoker.kernels.array_types import Bytes, Floats, Indices

DETECTION, INSTANCES, POSES, SEGMENTATION = "detection", "instances", "keypoints", "segmentation"
TASKS = {DETECTION: BOXES, INSTANCES: MASKS, POSES: KEYPOINTS, SEGMENTATION: MASKS}  # and what each needs of objects
NO_IMAGE = -1


class Problem(NamedTuple):
    """One thing that is wrong. A blemish is mended and counted; a fault is ambiguous, and makes its sample bad."""

    kind: str  # the same for all that are counted together, such as "box over the image's edge"
    image: int  # its index, or NO_IMAGE
    detail: str  # names the file and the object, and says what was found
    outcome: str  # what was done to a blemish, such as "clipped"; the remedy for a fault
    is_fault: bool = False
    about: str = BOXES  # BOXES matters to every task, and MASKS or KEYPOINTS to those that need them


def joined_names(names: Iterable[str]) -> Bytes:
    """Return file names as `Annotations` holds them."""
    return np.frombuffer("\0".join(names).encode(errors="surrogatepass"), np.uint8)


@dataclass(frozen=True)
class Annotations:
    """Images and their objects. No array is written to, so workers share them, and they may lie in a mapped file.

    Image i has the objects from `starts[i]` to `starts[i + 1]`.
    """

    file_names: Bytes  # in UTF-8, joined by zero bytes
    sizes: Indices  # each image's height and width, for which its coordinates are meant
    starts: Indices
    of_images: dict[str, NDArray[Any]]  # further fields of samples, such as "image_id"
    of_objects: dict[str, NDArray[Any]]  # "boxes", "labels" and further fields, with a row for each object
    keypoints: Floats  # objects x K x 3; K is 0 if there are none
    outlines: Indices  # for each object, as `draw_outlines` takes them; like the next two
    edges: Indices
    numbers: NDArray[np.int32]
    classes: list[str]
    flip_order: list[int] | None
    problems: list[Problem]
    assumed_encoding: str | None = None  # of text that was not Unicode
    notes: list[str] = field(default_factory=list)  # how the files were read, where the format leaves a choice

    def names(self) -> list[str]:
        """Return each image's file name, as the annotations give it."""
        return self.file_names.tobytes().decode(errors="surrogatepass").split("\0") if len(self.sizes) else []

    def has(self, kind: str) -> bool:
        """Whether any object has a target of this kind. Without objects, as in a test split, all count."""
        present = {BOXES: True, MASKS: len(self.numbers) > 0, KEYPOINTS: self.keypoints.shape[1] > 0}
        return present[kind] or not len(self.outlines)

    def only(self, kept: NDArray[np.bool_]) -> "Annotations":
        """Return the annotations without the other objects."""
        if kept.all():
            return self
        return replace(
            self,
            starts=np.concatenate([[0], np.cumsum(kept)])[self.starts],
            of_objects={name: values[kept] for name, values in self.of_objects.items()},
            keypoints=self.keypoints[kept],
            outlines=self.outlines[kept],
        )

    def of_these(self, images: Indices) -> "Annotations":
        """Return the annotations of some of the images, in this order."""
        counts, names = np.diff(self.starts)[images], self.names()
        starts, place = np.concatenate([[0], np.cumsum(counts)]), {old: new for new, old in enumerate(images.tolist())}
        rows = np.repeat(self.starts[images] - starts[:-1], counts) + np.arange(starts[-1])
        return replace(
            self,
            file_names=joined_names(names[index] for index in images),
            sizes=self.sizes[images],
            starts=starts,
            of_images={name: values[images] for name, values in self.of_images.items()},
            of_objects={name: values[rows] for name, values in self.of_objects.items()},
            keypoints=self.keypoints[rows],
            outlines=self.outlines[rows],
            problems=[each._replace(image=place[each.image]) for each in self.problems if each.image in place],
        )

    def with_classes(self, classes: list[str]) -> "Annotations":
        """Return the annotations with their labels numbered by these classes, which include their own."""
        if classes[: len(self.classes)] == self.classes:
            return replace(self, classes=classes)
        label_of = {name: label for label, name in enumerate(classes)}
        labels = np.array([label_of[name] for name in self.classes], np.int64)[self.of_objects[LABELS]]
        return replace(self, classes=classes, of_objects=self.of_objects | {LABELS: labels})
