"""What a `Dataset` starts from: samples that can be read by index, or an iterable that can be run again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.data.chunk import Chunk, Rows
from stoker.data.output.memory import BatchMemory, Pool
from stoker.data.output.tree import map_leaves
from stoker.data.source import Classes, Column, Source, value_at
from stoker.data.spec import tables
from stoker.errors import UsageError
from stoker.kernels.array_types import Bytes, Indices

_BUFFERS = Pool(idle_bytes=64 << 20)


def buffer_of(size: int) -> Bytes:
    """Return memory for the encoded samples of a chunk. It is used again once its last reference has gone."""
    return _BUFFERS.empty((size,), np.uint8)


class Records(Source):
    """A source of encoded samples, which are read many at a time."""

    stream: "RecordStream | None" = None  # the same samples, which a loader reads so if no step needs their indices

    @abstractmethod
    def load(self, chunk: Chunk) -> None:
        """Give the chunk its samples, or a column of them in `table[WHOLE]`."""

    def load_into(self, chunk: Chunk, batch: BatchMemory | None) -> bool:
        """Do as `load` does. No step follows if there is a `batch`, so arrays may be written straight there.

        Returns whether every field of every sample is now there.
        """
        self.load(chunk)
        return False

    def read(self, index: int) -> Any:
        raise TypeError("Records are read by `load`.")


class RecordStream(ABC):
    """Encoded samples that can only be read in order."""

    own_share = ""  # why each rank already has other data, if it has
    is_test_split = False

    @abstractmethod
    def records(self, key: int | None, check: Callable[[], None]) -> Iterator[tuple[Any, str]]:
        """Yield each record with its name. With a `key` they may be mixed. A long wait calls `check` now and then."""

    def lane(self, number: int, count: int) -> "RecordStream | None":
        """Return one of `count` streams that together have each record once, or None if it cannot be dealt out."""
        return None

    def describe(self) -> list[str]:
        """Return lines for `Loader.explain` on what has been fetched."""
        return []

    def __iter__(self) -> Iterator[Any]:
        return (record for record, _ in self.records(None, lambda: None))


class Columns(Source):
    """Dict samples stored field by field, so that built-in operators can take many at a time."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        classes: Sequence[str] | None = None,
        namer: Callable[[int], str] | None = None,
    ) -> None:
        self.columns = dict(columns)
        self.classes = None if classes is None else tuple(classes)
        self._namer, self.names_itself = namer, namer is not None
        lengths = {field: len(column) for field, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise UsageError(f"The fields must be equally long, but their lengths are {lengths}.")
        self._length = next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        return {field: value_at(column, index) for field, column in self.columns.items()}

    def load(self, chunk: Chunk) -> None:
        """Give the chunk its fields, which are read when they are needed."""
        chunk.table = {field: Rows(column, chunk.indices) for field, column in self.columns.items()}

    def name(self, index: int) -> str:
        return self._namer(index) if self._namer else super().name(index)

    def labels(self) -> Indices | None:
        column = self.columns.get("label")
        values = column.values if isinstance(column, _ListColumn) else column
        return _as_labels(values) if isinstance(values, np.ndarray | list) else None


class Indexed(Source):
    """A user's object with `__len__` and `__getitem__`."""

    def __init__(self, items: Any, threadsafe: bool) -> None:
        self._items, self._length = items, len(items)
        self._stored = type(items) in (list, tuple, range, np.ndarray, np.memmap)
        self.users_code = None if threadsafe or self._stored else items
        self.is_users = not self._stored
        self.classes = _classes_of(items)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> Any:
        # Steps often change a sample in place, and the next epoch must not see that.
        if isinstance(self._items, np.ndarray):
            return value_at(self._items, index)
        return copied(self._items[index]) if self._stored else _shallow_copy(self._items[index])

    def labels(self) -> Indices | None:
        items = self._items
        if isinstance(items, list | tuple):
            if all(isinstance(item, dict) and np.isscalar(item.get("label")) for item in items):
                return _as_labels([item["label"] for item in items])
        elif hasattr(items, "targets") and getattr(items, "target_transform", None) is None:  # torchvision
            return _as_labels(items.targets) if len(items.targets) == len(items) else None
        elif "label" in (getattr(items, "column_names", None) or ()):  # Hugging Face
            return _as_labels(list(items["label"]))
        return None


class Listed(Source):
    """Values that a stream has already produced, on their way through its remaining steps."""

    names_itself = True

    def __init__(self, values: Sequence[Any], names: Sequence[str], is_ours: bool = False) -> None:
        """`is_ours` says that nothing else holds the values' arrays, so that a step may change them in place."""
        self._values, self._names, self.is_ours = values, names, is_ours
        self.record_bytes = 1 + len(values[0]) if type(values[0]) is bytes else 0

    def __len__(self) -> int:
        return len(self._values)

    def read(self, index: int) -> Any:
        return _shallow_copy(self._values[index])

    def name(self, index: int) -> str:
        return self._names[index]


@dataclass(frozen=True)
class _ListColumn:
    """A user's list as a column."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Any:
        return copied(self.values[index])


@dataclass(frozen=True)
class Reiterable:
    """A user's iterable, or a `RecordStream`, that starts from its beginning in every epoch."""

    items: Iterable[Any]
    threadsafe: bool
    classes: Classes | None

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """Leave the iterable out of a worker's copy of the pipeline, since only the training process runs it."""
        return Reiterable, ((), True, self.classes)


def wrap(items: Any, threadsafe: bool) -> Source | Reiterable:
    """Return the source for what a user has passed to `stoker.source`."""
    kind = type(items).__name__
    if isinstance(items, str | bytes) or hasattr(items, "__fspath__"):
        raise UsageError(f"stoker.source takes samples, not a path. Use stoker.open({items!r}).")
    if type(items) is tuple and len({getattr(item, "shape", ())[:1] for item in items}) == 1 < len(items):
        kinds = {(tuple(item.shape), str(item.dtype)) for item in items if hasattr(item, "shape")}
        if len(kinds) > 1:
            raise UsageError('These arrays look like fields, not samples. Pass them as {"x": x, "y": y}.')
    if (fields := items if isinstance(items, Mapping) else tables.series_of(items)) is not None:
        return _columns_of(fields, kind)
    if tables.is_series(items):
        return Indexed(tables.values_of(items), threadsafe)
    if isinstance(items, set | frozenset):
        raise UsageError("A set has no reproducible order. Pass sorted(...) of it to stoker.source.")
    # An IterableDataset inherits a __getitem__ that only raises, and may well have a length.
    streams = any(base.__name__ == "IterableDataset" for base in type(items).__mro__)
    if hasattr(items, "__len__") and hasattr(items, "__getitem__") and not streams:
        return Indexed(items, threadsafe)
    if hasattr(items, "__iter__") and not _runs_once(items):
        return Reiterable(items, threadsafe, _classes_of(items))
    raise UsageError(
        f"stoker.source needs something that can be read again in every epoch, and a {kind} cannot. "
        "Pass a sequence, or an object whose __iter__ starts from the beginning."
    )


def _columns_of(fields: Mapping[Any, Any], kind: str) -> Columns:
    columns, classes = dict[str, Any](), None
    for field, column in fields.items():
        if tables.is_series(column):
            names = tables.categories_of(column) if field == "label" else None
            column = tables.values_of(column, lazy=field != "label")
            if names is not None:
                column, classes = tables.numbered(column, names), names
        elif hasattr(column, "detach"):
            column = column.detach().cpu().numpy()
        columns[field] = _ListColumn(column) if isinstance(column, list) else column
    if not columns or not all(
        isinstance(each, np.ndarray | _ListColumn | tables.ArrowColumn) for each in columns.values()
    ):
        raise UsageError(
            f"A {kind} given to stoker.source must map each field to an array or a list, but its keys "
            f"are {list(fields)[:5]}. If they are splits, pass one of them."
        )
    return Columns(columns, classes)


def _runs_once(items: Any) -> bool:
    # A user's class with __next__ may rewind itself in __iter__; generators and built-in iterators cannot.
    return hasattr(items, "__next__") and not hasattr(items.__iter__, "__code__")


def copied(sample: Any) -> Any:
    """Return a copy of the sample that shares no container, array or tensor with it."""
    return map_leaves(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if hasattr(leaf, "clone") else leaf,
        sample,
    )


def _shallow_copy(sample: Any) -> Any:
    return dict(sample) if type(sample) is dict else sample


def _as_labels(values: Any) -> Indices | None:
    if isinstance(values, list) and values and (values[0] is None or np.ndim(values[0]) != 0):
        return None
    labels = np.asarray(values)
    if labels.ndim != 1 or labels.dtype.kind not in "iubU":
        return None
    if labels.dtype.kind == "U":
        labels = np.unique(labels, return_inverse=True)[1]
    return labels.astype(np.int64, copy=False)


def _classes_of(items: Any) -> Classes | None:
    features = getattr(items, "features", None)
    names = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
    names = getattr(items, "classes", names)
    return tuple(map(str, names)) if isinstance(names, list | tuple) else None
