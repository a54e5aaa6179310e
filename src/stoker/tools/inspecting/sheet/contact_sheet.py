"""Shows some of the training images with their targets, as they are and as a pipeline would augment them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.classifier.image_stats import default_preprocessing
from stoker.conventions import IMAGE, MASK, USUAL_KINDS, object_count
from stoker.data.dataset import Dataset, source
from stoker.data.loader import Loader, names_in_last_batch, without_limit_on_skipping
from stoker.data.spec.kinds import kinds_after
from stoker.errors import DataError, StokerError, UsageError
from stoker.formats.images.masks import IGNORED
from stoker.report.data.inspection import ContactSheet, Row
from stoker.sources.annotated.samples import AnnotatedSamples
from stoker.tools.inspecting.sheet.pictures import (
    class_name,
    colour_of,
    is_background,
    labels_of,
    picture_of,
    targets_of,
)
from stoker.tools.inspecting.sheet.pipeline import Pipeline
from stoker.vision import Fields
from stoker.vision.fields import Context
from stoker.vision.preprocessing import PHOTO_SIDE, SMALL_SIDE, describe, operators, usual_augmentation

_ROWS, _DRAWS, _MOST_MENDED, _MOST_IN_KEY = 12, 3, 4, 24
_LOOKED_AT = 200  # for one of each class


def contact_sheet(data: Dataset, images: dict[str, Any], pipeline: Pipeline | None = None) -> ContactSheet:
    """Return the contact sheet of a dataset. `images` is the inspection's summary of its images.

    Without a pipeline, images that have no targets are shown with the augmentation of `stoker train`.
    """
    size, classes = (images["height"]["median"], images["width"]["median"]), data.classes or []
    mended, notes = _mended(data)
    chosen = list((mended | dict(_some_of(data))).items())[:_ROWS]
    samples, kinds = [sample for _, sample in chosen], kinds_after(data._recipe)
    has_targets = any(targets_of(sample, kinds) for sample in samples)
    if pipeline is None and not has_targets:
        sizing = default_preprocessing(size if images["distinct_sizes"] == 1 else None, min(size), PHOTO_SIDE, [], [])
        augment = usual_augmentation(images["has_colour"], min(size))
        steps = sizing.steps(augment, fitted=sizing.resize is None)[:-1]
        said, own = f"{augment}: {describe(steps)}".removesuffix(": "), operators(steps)
        after = _drawn(source([{IMAGE: each[IMAGE]} for each in samples]), own, classes) if samples else []
    elif pipeline is None or not samples:
        said, after = "", [[] for _ in samples]
    else:
        # The samples have left their source, which said what their fields are.
        own_kinds: dict[str, Any] = {name: kind for name, kind in kinds.items() if name not in USUAL_KINDS}
        fields = Fields(flip_order=Context.after(data._recipe).flip_order, **own_kinds)
        said, after = pipeline.name, _drawn(source(samples).map(fields), pipeline.steps, classes)
    rows = []
    for (name, sample), pictures in zip(chosen, after, strict=True):
        title = notes.get(name) or ("" if sample.get("label") is None else class_name(sample["label"], classes))
        rows.append(Row(name, title, picture_of(sample, kinds, classes), pictures, _key(sample, kinds, classes)))
    return ContactSheet(said, max(size) <= SMALL_SIDE and not has_targets, rows, has_targets, pipeline is not None)


def _drawn(samples: Dataset, steps: Sequence[Any], classes: Sequence[str]) -> list[list[str]]:
    """Return the pictures of each sample after the steps."""
    data = samples.map(*steps) if steps else samples
    kinds, pictures = kinds_after(data._recipe), [list[str]() for _ in range(len(samples))]
    with Loader(data.repeat(_DRAWS), seed=0, workers=0, world_size=1) as loader:
        for number, sample in enumerate(loader):
            own = pictures[number % len(pictures)]
            own += [picture_of(view, kinds, classes) for view in _views_of(sample)][: _DRAWS - len(own)]
    return pictures


def _views_of(sample: Any) -> Iterator[Mapping[str, Any]]:
    views: Any = sample.get(IMAGE) if isinstance(sample, Mapping) else None
    if not all(np.ndim(each) in (2, 3) for each in (views if isinstance(views, tuple) else [views])):
        raise UsageError('The pipeline gives samples without one "image", which cannot be shown. Leave out that step.')
    if not isinstance(views, tuple):
        yield sample
    for n in range(len(views)) if isinstance(views, tuple) else ():
        yield {name: each[n] if isinstance(each, tuple) and len(each) > n else each for name, each in sample.items()}


def _key(sample: Mapping[str, Any], kinds: Mapping[str, str], classes: Sequence[str]) -> list[tuple[str, str]]:
    """Return the name and the colour of each class that is drawn on a sample."""
    labels = labels_of(sample, object_count(sample, kinds) or 0)
    for name in (name for name, kind in targets_of(sample, kinds).items() if kind == MASK):
        values = np.unique(sample[name]).tolist()
        labels += [n for n in values if isinstance(n, int) and not (n == IGNORED or is_background(n, classes))]
    shown = [label for label in dict.fromkeys(labels) if isinstance(label, int)][:_MOST_IN_KEY]
    return [(class_name(label, classes), "#{:02x}{:02x}{:02x}".format(*colour_of(label))) for label in shown]


def _mended(data: Dataset) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a sample with each kind of blemish, and what was done to it, both by its name."""
    annotated, samples, notes = data._recipe.source, dict[str, Any](), dict[str, str]()
    if isinstance(annotated, AnnotatedSamples):
        firsts = {each.kind: each for each in reversed(annotated.problems) if each.image >= 0 and not each.is_fault}
        for each in list(firsts.values())[:_MOST_MENDED]:
            with contextlib.suppress(StokerError):  # the inspection has reported it
                samples[name := annotated.name(each.image)] = data[each.image]
                notes[name] = f"{each.kind}, {each.outcome}"
    return samples, notes


def _some_of(data: Dataset) -> list[tuple[str, Any]]:
    """Return some samples with their names, from as many classes as there is room for."""
    firsts: dict[str, tuple[str, Any]] = {}
    others: list[tuple[str, Any]] = []
    loader = Loader(data.shuffle(buffer=_LOOKED_AT).take(_LOOKED_AT), world_size=1, pad=False, on_error="skip")
    without_limit_on_skipping(loader)
    with loader, contextlib.suppress(DataError):  # the inspection has reported it
        for sample in loader:
            if isinstance(sample.get(IMAGE), np.ndarray):
                entry = " ".join(names_in_last_batch(loader)()), sample
                if firsts.setdefault(str(sample.get("label")), entry) is not entry and len(others) < _ROWS:
                    others.append(entry)
            if len(firsts) >= min(_ROWS, len(data.classes or [0])) and len(firsts) + len(others) >= _ROWS:
                break
    return [*firsts.values(), *others][:_ROWS]
