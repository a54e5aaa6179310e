"""The protocol that every step of a `Dataset` follows, and the streams that steps transform.

A stream is a sequence whose length is known only once it ends. Reading it gives pairs of an item and the cursor just
after that item. A cursor is made of whole numbers and lists, and is what `Loader.state_dict` stores. Neither streams
nor steps keep any state, so a stream resumes from any cursor that it gave; None is the start.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from stoker.data.chunk import Failure
from stoker.data.exec.dispatch import Dispatcher
from stoker.errors import UsageError
from stoker.kernels.array_types import Indices, Keys

T = TypeVar("T")
Pairs = Iterator[tuple[Any, Any]]  # each item, with the cursor after it
ENDLESS = 2**62  # the length of `repeat()`


@dataclass
class StreamPass:
    """One pass over a stream: where to submit work, and the bad samples skipped since the last batch."""

    dispatcher: Dispatcher
    failures: list[Failure] = field(default_factory=list)


class Stream(ABC):
    """A sequence that is read in order, from any cursor that it has given."""

    @abstractmethod
    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        """Yield the items that follow the cursor. All randomness is derived from `key`."""

    @abstractmethod
    def check_cursor(self, cursor: Any) -> None:
        """Raise CursorError if `read` cannot have given this cursor, as far as that is known without reading."""

    def lane(self, number: int, count: int) -> "Stream":
        """Return one of `count` streams that together have each item once. It is only ever read from its start."""
        raise UsageError(
            "share_shards deals out the samples of sources, not batches. Put filter before batch and call "
            "batch once, or leave share_shards out."
        )

    def then(self, step: "Step") -> "Stream":
        """Return the stream that the step makes of this one."""
        return Transformed(self, step)


class Step:
    """One step of a recipe. The defaults are for a step that leaves the order of samples, and the cursor, alone."""

    counts_items = False  # of the whole stream, so that it cannot run on a part

    def order_text(self, is_stream: bool) -> str:
        """Return the step's part of a state's `order`. It must include every argument that the cursor depends on."""
        return ""

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        """Yield this step's items after the cursor, made from those of `stream`."""
        return stream.read(key, cursor, run)

    def check_cursor(self, stream: Stream, cursor: Any) -> None:
        """Raise CursorError if `transform` cannot have given this cursor."""
        stream.check_cursor(cursor)


class StreamStep(Step):
    """A step that can only run on a stream, so that a dataset with one has no length and cannot be indexed.

    Add one to a dataset with `Dataset._then`. Its items are `plan.streams.Item`s, and every rank is given them all.
    They are not loaded yet, so that a rank loads only those that it delivers. A step that sets `needs_values` gets
    them loaded instead, and may read `item.value` and pass on `item._replace(value=...)`.
    """

    needs_values = False

    def order_text(self, is_stream: bool) -> str:
        return type(self).__name__.lower()


class IndexStep(Step):
    """A step that only chooses and arranges positions. Where the data has a length, it needs no stream."""

    def length_after(self, length: int) -> int:
        """Return the number of positions that it makes of `length` positions."""
        return length

    def trace(self, positions: Indices, keys: Keys, length: int, salt: int) -> tuple[Indices, Keys]:
        """Return where these positions stood among the `length` before this step, and the key of each one's pass."""
        return positions, keys


@dataclass(eq=False)
class Transformed(Stream):
    """A stream after one step."""

    stream: Stream
    step: Step

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        return self.step.transform(self.stream, key, cursor, run)

    def check_cursor(self, cursor: Any) -> None:
        self.step.check_cursor(self.stream, cursor)

    def lane(self, number: int, count: int) -> Stream:
        if self.step.counts_items:
            raise UsageError("With share_shards, no rank knows what the others took. Call take just before batch.")
        return self.stream.lane(number, count).then(self.step)


class CursorError(Exception):
    """One part of a loaded cursor is wrong. The message says how, and the loader adds the remedy."""


def cursor_list(value: Any, length: int) -> list[Any]:
    """Return this part of a cursor, or raise CursorError if it is not a list of this length."""
    if not isinstance(value, list | tuple) or len(value) != length:
        raise CursorError(f"{value!r:.100} stands where a list of {length} belongs")
    return list(value)


def cursor_number(value: Any, most: int = ENDLESS, least: int = 0) -> int:
    """Return this part of a cursor, or raise CursorError if it is not a whole number within these bounds."""
    if type(value) is not int or value < least:
        raise CursorError(f"{value!r:.100} stands where a whole number of at least {least} belongs")
    if value > most:
        raise CursorError(f"{value:,} is past the end, which is {most:,}")
    return value


def require_reached(cursor: int | None, length: int, what: str) -> None:
    """Raise if `what` has ended after `length` items, before the loaded cursor was reached."""
    if length < (cursor or 0):
        raise UsageError(
            f"The loaded state's cursor is past the end: it follows {cursor:,} samples of {what}, which ended after "
            f"{length:,}. The data has shrunk, or the state is from other data. Restore it, or start without the state."
        )


def batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` values. The last may be shorter."""
    iterator = iter(values)
    while chunk := list(islice(iterator, size)):
        yield chunk
