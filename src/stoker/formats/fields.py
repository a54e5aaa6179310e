"""The fields of many protobuf records as columns, in the types and shapes that the user has declared."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import DataError
from stoker.formats.framing import MAX_RECORD_BYTES
from stoker.kernels.array_types import Bytes, Indices
from stoker.kernels.records import protobuf

BYTES = np.dtype(object)
ABSENT = object()


@dataclass(frozen=True)
class Schema:
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # at most one -1 in each
    defaults: Mapping[str, Any] = field(default_factory=dict)
    max_bytes: int = MAX_RECORD_BYTES

    @property
    def names(self) -> set[str]:
        return {*self.dtypes, *self.shapes, *self.defaults}

    def shaped(self, name: str, values: Any) -> Any:
        """One record's values, which are an array or a list of bytes. A single one loses its axis, if undeclared."""
        shape, dtype = self.shapes.get(name), self.dtypes.get(name)
        if isinstance(values, list):
            values = [_text(name, each) for each in values] if dtype is not None and dtype.kind == "U" else values
            return values[0] if len(values) == 1 and not shape else values
        if dtype is not None and dtype != values.dtype:
            given, values = values, values.astype(dtype)
            if dtype.kind in "iu" and (given != values).any():
                raise DataError(f"{name!r} has the value {given[given != values][0]}, which {dtype} cannot hold.")
        try:
            values = values.reshape(
                () if shape is None and values.shape == (1,) else values.shape if shape is None else shape
            )
        except ValueError:
            raise DataError(f"{name!r} has {values.size:,} values, which do not fit the shape {shape}.") from None
        return values if values.ndim else values.item() if values.dtype == np.int64 else values[()]

    def converted(self, name: str, value: Any) -> Any:
        """Return one value of a field in the dtype and shape that are declared for it, if any are."""
        dtype = self.dtypes.get(name)
        if value is ABSENT or not (dtype is not None or name in self.shapes) or isinstance(value, str):
            return value
        try:
            if isinstance(value, bytes):
                value = [value] if dtype is None or dtype.kind == "U" else np.frombuffer(value, dtype).copy()
            are_bytes = isinstance(value, list) and bytes in map(type, value)
            return self.shaped(name, value if are_bytes else np.array(value, dtype))
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"{name!r} cannot be read as declared: {error}") from error

    def if_absent(self, name: str, dtype: np.dtype[Any] | None) -> Any:
        shape = self.shapes.get(name)
        if name in self.defaults:
            default = self.defaults[name]
            if isinstance(default, bytes | str):
                return default
            values = np.array(default, self.dtypes.get(name, None if dtype == BYTES else dtype))
            return self.shaped(
                name, np.full(shape, values) if shape and -1 not in shape and not values.ndim else values
            )
        if shape and -1 in shape:
            return (
                [] if dtype == BYTES and name not in self.dtypes else self.shaped(name, np.empty(0, dtype or np.int64))
            )
        if name in self.names:
            raise DataError(f"it has no field {name!r}. Check the name, or give it a default.")
        return ABSENT


def _text(name: str, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise DataError(f"{name!r} is not UTF-8 text. Leave it out of dtypes to get its bytes.") from None


class Repeated(NamedTuple):
    """A repeated field of each of these messages, and the type of its values."""

    data: Bytes
    starts: Indices
    ends: Indices
    number: int
    dtype: np.dtype[Any]
    packed: bool = False  # its bytes are the values, whatever their type

    @property
    def _kind(self) -> int:
        if self.dtype == BYTES:
            return protobuf.SPANS
        return self.dtype.itemsize if self.packed or self.dtype.kind == "f" else protobuf.VARINTS

    def counts(self, bad: Any) -> Indices:
        return protobuf.counts(*self[:4], self._kind, bad)

    def read_into(self, out: Any, places: Indices) -> None:
        """`out` is flat, and int64 for varints."""
        if self._kind > 0:
            protobuf.read_packed(*self[:4], out.view(np.uint8), places * self._kind)
        else:
            protobuf.read_integers(*self[:4], self._kind, out, places)

    def each(self, bad: Any) -> list[Any]:
        """The values of each message; None if its bytes are no whole number of them."""
        counts = self.counts(bad)
        sound = self._replace(starts=np.where(bad | (counts < 0), -1, self.starts))
        edges = np.concatenate([[0], np.cumsum(np.where(sound.starts < 0, 0, counts))])
        width = 2 if self.dtype == BYTES else 1
        flat: Any = np.empty(width * edges[-1], self.dtype if self._kind > 0 else np.int64)
        sound.read_into(flat, width * edges[:-1])
        if self.dtype == BYTES:
            flat = [self.data[start:end].tobytes() for start, end in flat.reshape(-1, 2).tolist()]
        else:
            flat = flat.astype(self.dtype, copy=False)
        spans = zip(counts.tolist(), edges.tolist(), edges[1:].tolist(), strict=False)
        return [None if count < 0 else flat[start:end] for count, start, end in spans]


# Gives an array for a field of this shape and type, and the row of it for each record.
Place = Callable[[str, tuple[int, ...], np.dtype[Any]], tuple[Any, Indices]]


class ParsedFields:
    """Each column is (array, rows), or a list in which a record's value may be ABSENT."""

    def __init__(self, count: int, schema: Schema, place: Place | None = None) -> None:
        self.count, self.schema = count, schema
        self.columns: dict[str, tuple[Any, Indices] | list[Any]] = {}
        self.malformed = np.zeros(count, bool)
        self.kinds: dict[str, int] = {}  # of the features that are alike in all Examples
        self.errors: dict[int, DataError] = {}
        self.place = place or (lambda _, shape, dtype: (np.empty((count, *shape), dtype), np.arange(count)))

    def add_alike(self, name: str, values: Repeated) -> bool:
        """Without Python for each record, if all have as many numbers."""
        if (
            values.dtype == BYTES
            or self.schema.dtypes.get(name, values.dtype) != values.dtype
            or values.dtype == np.int32
        ):
            return False
        counts = values.counts(self.malformed)
        size = int(counts[0])
        shape = self.schema.shapes.get(name, () if size == 1 else (size,))
        shape = tuple(size // max(1, -math.prod(shape)) if side == -1 else side for side in shape)
        if size < 1 or math.prod(shape) != size or (counts != size).any() or self.malformed.any():
            return False
        array, rows = self.columns[name] = self.place(name, shape, values.dtype)
        values.read_into(array.reshape(-1), rows * size)
        return True

    def add_each(self, name: str, value_of: Callable[[int], Any], dtype: np.dtype[Any] | None = None) -> None:
        column = self.columns[name] = [ABSENT] * self.count
        for i in np.flatnonzero(~self.malformed).tolist():
            try:
                value = value_of(i)
                column[i] = self.schema.if_absent(name, dtype) if value is ABSENT else value
            except DataError as error:
                self.errors.setdefault(i, error)

    def add_declared(self) -> None:
        for name in sorted(self.schema.names - self.columns.keys()):
            self.add_each(name, lambda _: ABSENT)


def keyed(data: Bytes, starts: Indices, ends: Indices, number: int, wrapped: bool, bad: Any) -> dict[str, Any]:
    """The starts and ends of the values of a map, by key, sorted."""
    keys, values = protobuf.entries(data, starts, ends, number, wrapped, bad)
    names = (data[start:end].tobytes().decode(errors="replace") for start, end in keys.tolist())
    return {name: values[number] for name, number in sorted((name, n) for n, name in enumerate(names))}
