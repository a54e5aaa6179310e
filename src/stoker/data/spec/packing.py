"""What `pack` and `bucket` were asked for, and the names of the fields that they know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

T = TypeVar("T")
IDS, LABELS, MASK, POSITIONS, SEGMENTS = "input_ids", "labels", "attention_mask", "position_ids", "segment_ids"
NO_LABEL = -100  # which PyTorch's losses ignore
Pad = float | Mapping[Any, float]


@dataclass(frozen=True, eq=False)
class Packing:
    """Documents are arranged in units of at most `length`: rows, or with the strategy "bucket" batches."""

    length: int
    strategy: str
    pad: Pad
    long: str | None  # what becomes of a longer document; None splits tokens with a warning, and refuses other data
    field: str | int | None  # whose length counts; None has it found
    shuffles: bool = False  # whether the units of each group come in a random order

    @property
    def is_bucket(self) -> bool:
        return self.strategy == "bucket"

    def pad_for(self, field: str) -> float:
        """Return what a per-token field is filled up with. One number stands for the token ids alone."""
        given = self.pad if isinstance(self.pad, Mapping) else {IDS: self.pad}
        return given.get(field, NO_LABEL if field == LABELS else 0)

    def order_text(self) -> str:
        """Return its part of a state's `order`."""
        return f"{self.strategy}({self.length}, {self.long or 'split'}{', shuffled' * self.shuffles})"


class Memo:
    """Keeps what has been worked out for a description. Copies, as for a worker, start empty."""

    __slots__ = ("_values",)

    def __init__(self) -> None:
        self._values: list[Any] = []

    def get(self, make: Callable[[], T]) -> T:
        """Return the value, which `make` gives the first time."""
        if not self._values:
            self._values.append(make())
        return cast(T, self._values[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()
