"""Collate samples that hold objects, of which each image has a number of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from stoker.conventions import BOXES, IMAGE, KEYPOINTS, LABELS, MASKS, OBJECT_KINDS, USUAL_KINDS, object_count
from stoker.data.output.collate import collate
from stoker.data.output.memory import Pool


@dataclass(frozen=True)
class ObjectFields:
    """What a dataset's steps say of the fields that have a row for each object."""

    kinds: Mapping[str, str] = field(default_factory=lambda: USUAL_KINDS)
    vary: bool = False  # their number is known to vary, so a batch in which it does not must look like the others
    are_dense: bool = False  # they come from arrays with one number of objects for all samples

    def collate(self, samples: Sequence[Any], name: Callable[[int], str], pool: Pool, pad: Any) -> Any:
        """Do as `collate` does, but give lists for objects' fields, and for their images if those differ in size."""
        if not (names := self._names_in(samples)):
            return collate(samples, name, pool, pad)
        first = samples[0]
        arrays = {key: [self._as_array(key, sample[key]) for sample in samples] for key in names}
        if pad is not None:
            rest = [{**sample, **{key: arrays[key][i] for key in names}} for i, sample in enumerate(samples)]
            # An instance mask says only whether a pixel is the object's, so it has no use for a marker such as -1.
            masks = [key for key in names if self.kinds.get(key) == MASKS and isinstance(pad, Real)]
            masks = masks if self._are_objects(first, names) else []
            apart = {key: collate(arrays[key], name, pool, 0, f"[{key!r}]") for key in masks}
        else:
            sized = (key for key in first if key == IMAGE or key in self.kinds)
            apart = {key: values for key in sized if _differ(values := [sample[key] for sample in samples])}
            if not (self._are_objects(first, names) or apart or any(map(_differ, arrays.values()))):
                return collate(samples, name, pool, pad)
            rest, apart = list(samples), {key: _listed(values) for key, values in (apart | arrays).items()}
        batch = collate([{key: sample[key] for key in sample if key not in apart} for sample in rest], name, pool, pad)
        return {key: apart[key] if key in apart else batch[key] for key in first}

    def _are_objects(self, sample: Mapping[str, Any], names: list[str]) -> bool:
        """Whether these fields are surely an image's objects. Masks alone may as well be its channels or frames."""
        kinds = {self.kinds.get(name) for name in names}
        return self.vary or (
            IMAGE in sample and not self.are_dense and not kinds.isdisjoint((BOXES, KEYPOINTS, LABELS))
        )

    def _names_in(self, samples: Sequence[Any]) -> list[str]:
        """Return the fields that have a row for each object in every sample."""
        first = samples[0]
        if not isinstance(first, Mapping) or self.kinds.keys().isdisjoint(first):
            return []
        if object_count({key: _first_view(first.get(key)) for key in self.kinds}, self.kinds) is None:
            return []
        if not all(isinstance(sample, Mapping) and sample.keys() == first.keys() for sample in samples):
            return []
        has_views = isinstance(first.get(IMAGE), tuple) or any(type(first.get(key)) is tuple for key in self.kinds)
        shown = [{key: _first_view(each[key]) for key in each} for each in samples] if has_views else samples
        if None in (counts := [object_count(sample, self.kinds) for sample in shown]):
            return []
        names = []
        for key in first.keys() - {IMAGE}:
            lengths = [_length(sample[key]) for sample in shown]
            if self.kinds.get(key) in OBJECT_KINDS:
                names += [key] * (None not in lengths)
            elif lengths == counts and (key not in self.kinds or len(set(counts)) > 1):
                names.append(key)
        return names

    def _as_array(self, key: str, value: Any) -> Any:
        """Return a list of numbers as an array. An empty one says nothing of its shape, so that is supplied."""
        if isinstance(value, tuple):
            return tuple(self._as_array(key, each) for each in value)
        if not isinstance(value, list) or (value and key not in self.kinds and not isinstance(value[0], Real)):
            return value
        if not value:
            return np.empty((0, 4), np.float32) if self.kinds.get(key) == BOXES else np.empty(0, np.int64)
        return value if isinstance(value[0], str) else np.asarray(value)


def _first_view(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and value else value


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else None


def _differ(values: list[Any]) -> bool:
    """Whether the values, or any of their views, differ in shape."""
    if isinstance(values[0], tuple):
        return any(_differ(list(view)) for view in zip(*values, strict=False))
    return len({getattr(value, "shape", None) for value in values}) > 1


def _listed(values: list[Any]) -> Any:
    return tuple(map(list, zip(*values, strict=True))) if isinstance(values[0], tuple) else values
