"""The samples that are to be packed or bucketed, with the size at each position of their order."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import Chunk
from stoker.data.exec.rng import GlobalRng
from stoker.data.exec.runtime import Runtime, TaskContext
from stoker.data.run.program import Program
from stoker.data.sequences.fields import field_to_bucket
from stoker.data.sequences.sizes import Leaf, sizes_of
from stoker.data.sequences.token_cache import caches_in
from stoker.data.source import Source
from stoker.data.spec.packing import IDS
from stoker.kernels.array_types import Indices, Keys

_LOOKED_AT = 32


class Ordered(Protocol):
    """Samples that can be found by position, as `plan.order.Samples` can."""

    length: int

    def leaves(self) -> list[Leaf]: ...
    def locate(
        self, positions: Indices, keys: Keys, slots: Indices
    ) -> Iterator[tuple[Program, Source, Indices, Indices]]: ...


class Documents:
    """Making it measures the samples, or tokenises them, unless the cache folder has their sizes."""

    def __init__(self, samples: Ordered, field: Any, for_rows: bool) -> None:
        self._samples, self.count, self.leaves = samples, samples.length, samples.leaves()
        self.field = _field_of(self.leaves) if field is None else field
        self.sizes = [sizes_of(leaf, self.field, for_rows) for leaf in self.leaves]
        self._numbers = {id(leaf.program): number for number, leaf in enumerate(self.leaves)}
        self.source_size = sum(leaf.reach for leaf in self.leaves)

    @cached_property
    def source_tokens(self) -> int:
        """The sum of the lengths of the samples that can come up."""
        pairs = zip(self.sizes, self.leaves, strict=True)
        return sum(int(sizes.lengths[: leaf.reach].sum(dtype=np.int64)) for sizes, leaf in pairs)

    def locate(self, positions: Indices, keys: Keys | int) -> Iterator[tuple[int, Indices, Indices | slice]]:
        """Yield each leaf's number, the indices in it, and where those stand among the positions."""
        keys = np.full(len(positions), keys, np.uint64) if isinstance(keys, int) else keys
        is_one = len(self.leaves) == 1
        slots = positions if is_one else np.arange(len(positions))
        for program, _, indices, own in self._samples.locate(positions, keys, slots):
            yield self._numbers[id(program)], indices, slice(None) if is_one else own

    def at(self, positions: Indices, key: int, column: str = "lengths") -> Indices:
        """Return one column of `Sizes` at these positions, with 0 where a leaf has no such column."""
        values = np.zeros(len(positions), np.int64)
        for number, indices, where in self.locate(positions, key):
            if (own := getattr(self.sizes[number], column)) is not None:
                values[where] = own.take(indices)
        return values

    def breadths(self, positions: Indices, key: int) -> Indices | None:
        """Return the breadths of images, or None for sequences."""
        return self.at(positions, key, "breadths") if self.field == IMAGE else None

    def name(self, position: int, key: int) -> str:
        """Return the name by which errors refer to the sample at a position."""
        [(number, [index], _)] = self.locate(np.array([position]), key)
        leaf = self.leaves[number]
        return leaf.source.name(int(index)) + ("" if leaf.source.names_itself else leaf.program.part)


def _field_of(leaves: list[Leaf]) -> Any:
    """Return the field to bucket by, from a look at a few samples."""
    leaf = max(leaves, key=lambda leaf: leaf.reach)
    if not leaf.reach or (not leaf.steps and leaf.source.token_index()) or any(_makes_ids(s) for s in leaf.steps[-1:]):
        return IDS
    indices = np.unique(np.linspace(0, leaf.reach - 1, _LOOKED_AT).astype(np.int64))
    task = TaskContext(Runtime(GlobalRng(True)))
    chunk = Chunk(leaf.source, indices, indices.astype(np.uint64), np.arange(len(indices)), task)
    return field_to_bucket(leaf.program.run(chunk, None).whole_samples())


def _makes_ids(step: Any) -> bool:
    return bool(caches_in(step)) and step.function._changes(IDS)
