"""What every layout gives: a data set's splits, each read only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from stoker.data.recipe import Recipe
from stoker.data.sources import Columns

SPLITS = "train", "val", "test"
_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


def split_named(word: str) -> str | None:
    return _SPELLINGS.get(word.lower())


@dataclass(frozen=True)
class Collection:
    """Data without splits has the one split "train"."""

    location: str
    splits: dict[str, Callable[[], Columns | Recipe]]
    is_records: bool = False
    layout: str = ""  # as `format` names it, for image data
