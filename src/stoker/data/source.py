"""The interface of everything whose samples can be read by index. The sources themselves are in `spec.sources`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from stoker.kernels.array_types import Indices

if TYPE_CHECKING:
    from stoker.storage.fetched.fetching import RemoteSamples
    from stoker.storage.tokens import TokenIndex

Classes = tuple[str, ...]


class Column(Protocol):
    """One field of every sample: an array, or something that reads a value when it is indexed."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def value_at(column: Column, index: int) -> Any:
    """Return a column's value as a copy that the caller may change. Whole numbers come as `int`."""
    value = column[index]
    if not isinstance(column, np.ndarray):
        return value
    if isinstance(value, np.ndarray):
        return np.array(value)
    return value.item() if column.dtype == np.int64 or column.dtype.kind == "U" else value


class Source(ABC):
    """Samples that can be read by index."""

    users_code: object | None = None  # what `read` calls, if that may not be called from two threads at once
    is_users = False  # whether `read` runs code of theirs
    record_bytes = 0  # the usual size of an encoded sample; 0 if its samples are not encoded
    names_itself = False  # or else `name` gives only an index
    classes: Classes | None = None
    is_test_split = False
    kinds: Mapping[str, str] = {}  # of its targets, as in `conventions`, if it knows them
    flip_order: tuple[int, ...] | None = None  # the keypoint that takes each one's place in a mirror image
    is_unbroken = False  # whether a sample is a whole file of tokens, with no mark of where documents end
    remote: "RemoteSamples | None" = None  # if the bytes of its samples must be fetched

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Any:
        """Return one sample, which a step may change in place."""

    def name(self, index: int) -> str:
        """Return the name by which errors refer to this sample."""
        return f"sample {index}"

    def labels(self) -> Indices | None:
        """Return every sample's label, or None if that would take reading the samples."""
        return None

    def token_index(self) -> "TokenIndex | None":
        """Return where the samples lie, if they are nothing but `input_ids` in files."""
        return None
