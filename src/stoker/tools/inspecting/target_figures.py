"""What `stoker inspect` counts of boxes, masks and keypoints, and the problems of their annotations."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.conventions import LABELS, MASK, USUAL_KINDS, object_count
from stoker.data.dataset import Dataset
from stoker.formats.images.masks import IGNORED
from stoker.sources.annotated.samples import AnnotatedSamples


class TargetFacts(NamedTuple):
    """What is kept of one sample's targets."""

    objects: int | None
    labels: list[int]  # of its objects, or else the values of its mask
    pixels: list[int]  # of each of those values


def facts_of_targets(fields: Mapping[str, Any]) -> TargetFacts | None:
    """Return the facts of a sample's objects or else its mask, or None if it has neither."""
    if (count := object_count(fields, USUAL_KINDS)) is not None:
        labels = np.asarray(fields.get(LABELS, ()))
        return TargetFacts(count, labels.tolist() if labels.shape == (count,) and labels.dtype.kind in "iu" else [], [])
    mask = fields.get(MASK)
    if not (isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype.kind in "iu"):
        return None
    if mask.dtype not in (np.uint8, np.uint16):
        return TargetFacts(None, *(each.tolist() for each in np.unique(mask, return_counts=True)))
    counts = np.bincount(mask.reshape(-1))
    return TargetFacts(None, np.flatnonzero(counts).tolist(), counts[counts > 0].tolist())


class TargetFigures:
    """The totals of one split's targets."""

    def __init__(self, data: Dataset) -> None:
        self._classes = data.classes or []
        self._sources = [source for source, _ in data._recipe.paths() if isinstance(source, AnnotatedSamples)]
        self._objects, self._labels, self._pixels = Counter[int](), Counter[int](), Counter[int]()

    def add(self, facts: TargetFacts) -> None:
        """Count one sample."""
        self._objects.update([] if facts.objects is None else [facts.objects])
        self._labels.update(facts.labels)
        self._pixels.update(dict(zip(facts.labels, facts.pixels, strict=False)))

    def _named(self, counts: Mapping[int, int]) -> dict[str, int]:
        named = Counter[str]()
        for label in sorted(counts):
            named[self._classes[label] if 0 <= label < len(self._classes) else str(label)] += counts[label]
        return dict(named)

    def summary(self) -> dict[str, Any]:
        """Return what a split's summary gains, which is nothing if it has no targets."""
        if not (self._sources or self._objects or self._pixels):
            return {}
        problems = [
            {
                "kind": each.kind,
                "sample": source.name(each.image) if each.image >= 0 else None,
                "detail": each.detail,
                "is_fault": each.is_fault,
                "outcome": each.outcome,
            }
            for source in self._sources
            for each in source.problems
        ]
        targets = {
            "objects": sum(count * images for count, images in self._objects.items()) if self._objects else None,
            "without_objects": self._objects[0],
            "most_objects": max(self._objects, default=0),
            "pixels": self._named(self._pixels),
            "problems": problems,
        }
        counts = dict.fromkeys(range(len(self._classes)), 0) | self._labels
        if self._pixels and 0 < len(self._classes) <= IGNORED:
            counts.pop(IGNORED, None)
        return {"targets": targets} | ({"class_counts": self._named(counts)} if self._labels else {})
