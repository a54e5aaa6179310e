"""Chooses which images to train on and which to validate on. The two never overlap."""

import functools
import logging
import os
from dataclasses import dataclass, replace

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.dataset import Dataset, concat
from stoker.data.spec.sources import Columns
from stoker.data.subsets import labels_of
from stoker.errors import DataError, UsageError
from stoker.sources.annotated.finding import refuse_targets
from stoker.sources.collection import SPLITS, Collection, split_named
from stoker.sources.opening import find, open_split, splits_of
from stoker.sources.options import Options

HELD_OUT = 0.1


@dataclass(frozen=True)
class Splits:
    """The data of a run, and the names of its classes."""

    train: Dataset
    val: Dataset
    classes: list[str]
    val_origin: str  # completes "N samples: ..."
    preview: Dataset | None = None  # for records: some of the training samples, which can be indexed
    test: Dataset | None = None  # set aside for the end, since validation selects


def choose_splits(found: list[Collection], val: list[str], options: Options) -> Splits:
    """Validate on `val` if it is given, else on a labelled val or test split, else on held-out training data."""
    for collection in found if len(found) > 1 and not val else ():
        if split_named(os.path.basename(collection.location)) in ("val", "test"):
            raise UsageError(
                f"{collection.location} would be trained on. Give the folder above it as DATA, or give it as --val."
            )
    available = splits_of(found)
    if available[0] not in SPLITS and len(available) > 1:
        raise DataError(f"{found[0].location} has the splits {available}. Rename those to use train, val and test.")
    train = open_split(found, available[0])
    classes = _require_classes(train, found[0].location)
    if len(classes) < 2:
        raise DataError(f"{found[0].location} has only the class {classes[0]!r}. Training needs at least two.")
    if len(found) > 1 and (twice := _first_repeated(sources_of(train))):
        raise UsageError(f"DATA includes {twice} twice, so it could be trained and validated on. Give it once.")
    if val:
        return _checked(train, _given_validation(val, options, train), f"from {', '.join(val)}")
    for split in available[1:]:
        if (candidate := open_split(found, split)).classes is not None:
            origin = "the val split" if split == "val" else "the test split, as there is no val split"
            return _checked(train, candidate, origin)
    return hold_out(train, classes, found[0].location)


def hold_out(train: Dataset, classes: list[str], location: str) -> Splits:
    """Set a tenth of the training data aside for validation."""
    if len(train) < 4:
        raise DataError(f"{location} has {len(train)} samples, too few to hold any out. Add more.")
    # The seed is fixed, so that runs with different seeds are measured on the same samples.
    train, held_out = train.split(max(HELD_OUT, 1 / len(train)), seed=0)
    return Splits(train, held_out, classes, "held out of the training data, as there is no labelled val or test split")


def _checked(train: Dataset, val: Dataset, origin: str) -> Splits:
    """Return the splits, after checking that their classes overlap and that their pixels are of one scale."""
    classes = train.classes or []
    trained, validated = (set(np.asarray(labels_of(data._recipe)).tolist()) for data in (train, val))
    untrained = sorted(validated - trained)
    if len(untrained) == len(validated):
        raise DataError(
            f"No class of the validation data, such as {classes[untrained[0]]!r}, has a training image. "
            "Give both the same class names, or other data as --val."
        )
    if untrained:
        logging.getLogger("stoker").warning("The validation class %r has no training image.", classes[untrained[0]])
    arrays = [source.columns[IMAGE] for data in (train, val) for source in sources_of(data)]
    if len({getattr(images, "dtype", np.uint8) == np.uint8 for images in arrays}) > 1:
        raise DataError("Some of the images are grey levels and others floats of another scale. Save all alike.")
    return Splits(train, val, classes, origin)


def _first_repeated(sources: list[Columns]) -> str | None:
    """Return the name of a sample that two of the sources hold, under whatever path, or None."""
    resolve = functools.cache(os.path.realpath)
    seen: set[int] = set()
    for source in sources:
        own = set()
        for name in map(source.name, range(len(source))):
            before, slash, path = name.partition(os.sep)
            folder, file = os.path.split(slash + path)
            own.add(identity := hash((before, resolve(folder), file)))
            if identity in seen:
                return name
        seen |= own
    return None


def sources_of(data: Dataset) -> list[Columns]:
    """Return the dataset's sources that are made of columns."""
    return [source for source, _ in data._recipe.paths() if isinstance(source, Columns)]


def _require_classes(data: Dataset, location: str) -> list[str]:
    if any("label" not in source.columns for source in sources_of(data)):
        raise DataError(
            f"{location} has no labels. Give a folder that has one subfolder of images for each class, "
            "a table with --label, or a --label-pattern for the files' names."
        )
    for source in sources_of(data):
        labels = source.labels()
        if labels is None or source.classes is None or labels.min() < 0:
            odd = 0 if labels is None else int(labels.argmin())
            raise DataError(
                f"{source.name(odd)} has the label {source.columns['label'][odd]}. "
                "Training needs one class number, from 0 up, for each image."
            )
    assert data.classes is not None
    return data.classes


def _given_validation(locations: list[str], options: Options, train: Dataset) -> Dataset:
    found = find(locations, replace(options, format=options.format if options.format == "folder" else None))
    if any(collection.is_records for collection in found):
        raise UsageError("--val holds records, whose class numbers need not be those of DATA. Pack both in one go.")
    refuse_targets(found, "stoker train")
    val = open_split(found, next((split for split in splits_of(found) if split != "train"), "train"))
    if unknown := sorted(set(_require_classes(val, found[0].location)) - set(train.classes or ())):
        raise DataError(
            f"{found[0].location} has the class {unknown[0]!r}, which the training data lacks. "
            "Give both the same class names."
        )
    if shared := _first_repeated([*sources_of(val), *sources_of(train)]):
        raise UsageError(f"--val includes training data, such as {shared}. Give other data, or leave --val out.")
    return concat([train.take(0), val])  # for the training data's labels
