"""Which samples to train on and which to validate on. They are never the same."""

from dataclasses import dataclass

from stoker.data.dataset import Dataset, concat
from stoker.data.sources import Columns
from stoker.errors import DataError, UsageError
from stoker.formats.image import Decoding
from stoker.sources.opening import find, open_split, splits_of

_HELD_OUT = 0.1


@dataclass(frozen=True)
class Splits:
    train: Dataset
    val: Dataset
    classes: list[str]
    val_origin: str  # completes "N samples: ..."


def choose_splits(data: list[str], val: list[str], format: str | None, decoding: Decoding) -> Splits:
    found = find(data, format, decoding)
    available = splits_of(found)
    train = open_split(found, available[0])
    classes = _require_classes(train, found[0].location)
    if len(classes) < 2:
        raise DataError(f"{found[0].location} has only the class {classes[0]!r}. Training needs at least two.")
    if val:
        return Splits(train, _given_validation(val, format, decoding, train), classes, f"from {', '.join(val)}")
    for split in available[1:]:
        if (candidate := open_split(found, split)).classes is not None:
            origin = "the val split" if split == "val" else "the test split, as there is no val split"
            return Splits(train, candidate, classes, origin)
    if len(train) < 4:
        raise DataError(f"{found[0].location} has {len(train)} samples, too few to hold any out. Add more.")
    # The seed is fixed, so that runs with different seeds are measured on the same samples.
    train, held_out = train.split(max(_HELD_OUT, 1 / len(train)), seed=0)
    return Splits(train, held_out, classes, "held out of the training data, as there is no labelled val or test split")


def _sources(data: Dataset) -> list[Columns]:
    return [source for source, _ in data._recipe.paths() if isinstance(source, Columns)]


def _require_classes(data: Dataset, location: str) -> list[str]:
    if any("label" not in source.columns for source in _sources(data)):
        raise DataError(f"{location} has no labels. Put its images in one subfolder for each class.")
    for source in _sources(data):
        labels = source.labels()
        if labels is None or source.classes is None or labels.min() < 0:
            odd = 0 if labels is None else int(labels.argmin())
            raise DataError(
                f"{source.name(odd)} has the label {source.columns['label'][odd]}. "
                "Training needs one class number, from 0 up, for each image."
            )
    assert data.classes is not None
    return data.classes


def _given_validation(locations: list[str], format: str | None, decoding: Decoding, train: Dataset) -> Dataset:
    found = find(locations, format, decoding)
    val = open_split(found, next((split for split in splits_of(found) if split != "train"), "train"))
    if unknown := sorted(set(_require_classes(val, found[0].location)) - set(train.classes or ())):
        raise DataError(
            f"{found[0].location} has the class {unknown[0]!r}, which the training data lacks. "
            "Give both the same class names."
        )
    names = {source.name(index) for source in _sources(val) for index in range(len(source))}
    for source in _sources(train):
        if shared := next(filter(names.__contains__, map(source.name, range(len(source)))), None):
            raise UsageError(f"--val includes training data, such as {shared}. Give other data, or leave --val out.")
    return concat([train.take(0), val])  # for the training data's labels
