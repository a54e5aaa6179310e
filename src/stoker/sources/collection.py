"""What every layout gives: a dataset's splits, each read only when it is asked for; and the names of splits."""

import bisect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.data.spec.recipe import Recipe
from stoker.data.spec.sources import Columns
from stoker.errors import warn

SPLITS = "train", "val", "test"
_SPELLINGS = {"train": "train training", "val": "val valid validation", "test": "test testing t10k"}
_SPLIT_OF_WORD = {word: split for split, words in _SPELLINGS.items() for word in words.split()}
# Hugging Face's `datasets` reads these so. They are also ordinary words, and so count only beside a training split.
SYNONYMS = {"dev": "val", "eval": "test", "evaluation": "test"}
_NAMES_SPLITS = re.compile(r"(.*[-_ .])?(splits?|set|subset|partition|usage|phase)", re.IGNORECASE)
_FLAGS_A_SPLIT = re.compile(r"(.*\.)?i[sn][-_ ]?(train(ing)?|val(id(ation)?)?|test)", re.IGNORECASE)


def split_named(word: str) -> str | None:
    """Return the one of `SPLITS` that the word spells, if any."""
    return _SPLIT_OF_WORD.get(word.lower())


def name_splits(words: Iterable[str]) -> dict[str, str]:
    """Return the split that each word stands for, given that all of them name splits of one dataset.

    `dev` is the val split and `eval` the test split, unless another word is. Any other word is a split of its own.
    """
    names = {word: split_named(word) or word.lower() for word in words}
    for synonym, split in SYNONYMS.items():
        if split not in names.values():
            names = {word: split if name == synonym else name for word, name in names.items()}
    return names


def split_order(split: str) -> int:
    """Return the key that sorts train, val and test in that order, before any other split."""
    return (*SPLITS, split).index(split)


def warn_of_split_field(where: str, unused: Iterable[str], values_of: Callable[[str], Iterable[Any]]) -> None:
    """Warn if one of the `unused` fields says that the samples which are opened together are of several splits."""
    for name in unused:
        if (is_flag := _FLAGS_A_SPLIT.fullmatch(name)) or _NAMES_SPLITS.fullmatch(name):
            values = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in values_of(name))
            found = sorted({str(each) for each in values if each is not None})
            splits = {split_named(each) or each for each in found}
            if len(found) == 2 if is_flag else len(splits) > 1 and any(map(split_named, found)):
                warn(
                    f"{where} has the values {found[:5]} in {name!r}, but its samples are all opened as one split. "
                    f"Keep that field with columns=[{name!r}], and filter by it."
                )


def row_name(word: str, files: Sequence[str], starts: Sequence[int], index: int) -> str:
    """Name a sample for a message, as in "row 3 of a.parquet". `starts` has the index of each file's first sample."""
    file = bisect.bisect_right(starts, index) - 1
    return f"{word} {index - starts[file]} of {files[file]}"


class Usage(NamedTuple):
    """Whether a file, folder or column is used, and why. `stoker inspect` prints one line for each."""

    what: str
    used: bool
    why: str


@dataclass(frozen=True)
class Collection:
    """A dataset as it was found: a function for each split that makes its source.

    Data without splits has the one split "train". Splits other than those in `SPLITS` open only by name.
    """

    location: str
    splits: dict[str, Callable[[], Columns | Recipe]]
    is_records: bool = False
    layout: str = ""  # as `format` names it, for image data
    usage: list[Usage] = field(default_factory=list)  # loading a split may add to it
    only_by_name: frozenset[str] = frozenset()  # splits that commands pass over, such as one that joins two others
