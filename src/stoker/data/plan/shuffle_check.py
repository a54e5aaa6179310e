"""Warns when a shuffle's buffer or blocks cannot mix what passes through it. It never changes the order."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from stoker.data.spec.index_steps import Repeat, Shuffle, Take
from stoker.data.spec.recipe import Batch, Mixed, Recipe
from stoker.data.spec.sources import Columns
from stoker.data.spec.steps import Pairs, Step, Stream, StreamPass, StreamStep, batched
from stoker.errors import warn

_MUCH_LONGER = 2  # in bufferfuls
_SHORTEST_RUN = 16  # two shorter runs in a row can be chance
_LABEL_FIELDS = "label", "labels", "target", "class", "cls", "y"
_PLACE_IN_FILE = re.compile(r"^(line \d+, )?\w+ [\d,]+ of |, at byte [\d,]+$")  # around the file in a record's name


def check_blocks(recipe: Recipe, block: int) -> None:
    """Warn if blocks of this size would keep classes together. Only labels that are in memory are looked at."""
    if block < _SHORTEST_RUN or not isinstance(recipe.source, Columns) or recipe.has(Shuffle | Batch):
        return
    if (labels := recipe.source.labels()) is None or len(labels) <= _MUCH_LONGER * block:
        return
    runs, classes = 1 + np.count_nonzero(np.diff(labels)), len(np.unique(labels))
    if 1 < runs == classes and len(labels) >= _SHORTEST_RUN * runs:
        warn(
            f"shuffle(block={block}) keeps neighbours together, and this data is sorted by class, so a batch will "
            "hold few classes. Leave out block=, or write the data in a random order with `stoker pack`."
        )


def with_shuffle_check(stream: Stream, recipe: Recipe, buffer: int, samples_each: int = 1) -> Stream:
    """Return the recipe's stream, watched on its way into a shuffle of `buffer` items of `samples_each` samples.

    It is not watched where the buffer is known to hold everything, or an earlier shuffle has a larger one.
    """
    size = buffer * samples_each
    for step in recipe.steps:
        if isinstance(step, Batch | StreamStep) or (isinstance(step, Take) and step.count <= size):
            return stream
        if isinstance(step, Shuffle) and step.buffer > size:
            return stream
    return stream.then(_ShuffleCheck(recipe, buffer, size)) if recipe.has_iterable else stream


class _ShuffleCheck(Step):
    """Passes a stream on unchanged, and warns once if a buffer of `items` (`buffer` samples) cannot mix it."""

    def __init__(self, recipe: Recipe, items: int, buffer: int) -> None:
        self._items, self._buffer = items, buffer
        self._wrappers = [step for step in reversed(recipe.steps) if isinstance(step, Take | Repeat | Shuffle)]
        self._is_concat = len(recipe.parts) > 1 and not isinstance(recipe.source, Mixed)
        self._is_shards = hasattr(getattr(recipe.source, "items", None), "shards")
        self._has_warned = False

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        runs, shards, seen = _Runs(self._buffer), Counter[str](), 0
        for pairs in batched(stream.read(key, cursor, run), self._items):
            items = [item for item, _ in pairs]
            if type(items[0]) is list:  # a shuffle of batches holds lists of items
                items = [item for group in items for item in group]
            seen += len(items)
            if not self._has_warned and (last := self._in_first_pass(pairs[-1][1])) is not None:
                self._look(items, last, seen, runs, shards)
            yield from pairs

    def _look(self, items: list[Any], last: Any, seen: int, runs: "_Runs", shards: Counter[str]) -> None:
        if self._is_concat:
            is_one_part = len(items) == self._buffer and last[0] == 0
            if is_one_part or seen > _MUCH_LONGER * self._buffer:
                self._warn(
                    "the parts of this concat: it has a stream among them, so they are read one after another",
                    "or give every part an index (a sequence, or uncompressed files)",
                )
        elif self._is_shards:
            shards.update(_PLACE_IN_FILE.sub("", item.name) for item in items)
            [(shard, count)] = shards.most_common(1)
            if count > _MUCH_LONGER * self._buffer:
                self._warn(
                    f"the records of {shard}: it can only be read in order, and has at least {count:,}",
                    "use shards that are smaller or uncompressed (`stoker pack` writes them), or open text with "
                    "indexed=True",
                )
        elif labels := runs.add([_label_of(item.value) for item in items]):
            self._warn(
                f"this stream: it is sorted, with long runs of the label {labels[0]!r} and of {labels[1]!r}",
                "shuffle the source itself, or give it __len__ and __getitem__",
            )

    def _in_first_pass(self, cursor: Any) -> Any:
        """Return the source's own cursor, or None once a `repeat` has begun the source again."""
        for step in self._wrappers:
            count, cursor, *_ = cursor
            if cursor is None or (count and isinstance(step, Repeat)):
                return None
        return cursor

    def _warn(self, what: str, remedy: str) -> None:
        self._has_warned = True
        warn(
            f"shuffle mixes only {self._buffer:,} neighbouring samples at a time here, so it cannot mix {what}. "
            f"Raise shuffle(buffer=...) to hold them all, {remedy}."
        )


class _Runs:
    """Finds two long runs of labels in a row. One alone is ordinary where a class is rare.

    Runs that are shorter than the buffer count once the stream is much longer than it, and no label has come back.
    """

    def __init__(self, buffer: int) -> None:
        self._buffer = buffer
        self._label: Any = None
        self._length = self._seen = 0
        self._before: tuple[Any, int] = None, 0  # the label and the length of the last finished run
        self._finished: set[Any] | None = set()  # None once the stream is known not to be sorted

    def add(self, labels: list[Any]) -> tuple[Any, Any] | None:
        """Take the next labels. Returns the labels of two long runs in a row, once there are such."""
        for label, run in groupby(labels):
            if label != self._label:
                self._before = self._label, self._length
                if self._finished is not None:
                    self._finished.add(self._label)
                    if label in self._finished or len(self._finished) > _MUCH_LONGER * self._buffer:
                        self._finished = None
                self._label, self._length = label, 0
            count = len(list(run))
            self._length, self._seen = self._length + count, self._seen + count
            is_sorted = self._finished is not None and self._seen > _MUCH_LONGER * self._buffer
            long = _SHORTEST_RUN if is_sorted else max(self._buffer, _SHORTEST_RUN)
            if min(self._length, self._before[1]) > long and None not in (label, self._before[0]):
                return self._before[0], label
        return None


def _label_of(sample: Any) -> Any:
    if isinstance(sample, dict):
        sample = next((sample[field] for field in _LABEL_FIELDS if field in sample), None)
    elif isinstance(sample, tuple | list) and len(sample) == 2:
        sample = sample[1]
    if isinstance(sample, np.generic) or (getattr(sample, "ndim", None) == 0 and hasattr(sample, "item")):
        sample = sample.item()
    return sample if isinstance(sample, int | str) else None
