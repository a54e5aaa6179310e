"""Which sample stands at a position of an epoch. It is arithmetic, so nothing is stored and any seek is free."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.data.run.program import Program
from stoker.data.sequences.documents import Documents
from stoker.data.sequences.layout import Layout
from stoker.data.sequences.mixture import Schedule
from stoker.data.sequences.rows import Packer
from stoker.data.sequences.sizes import Leaf
from stoker.data.sequences.token_cache import reach_of
from stoker.data.source import Source
from stoker.data.spec.orders import unshuffled
from stoker.data.spec.packing import IDS
from stoker.data.spec.recipe import Filter, Mixed, Packed, Recipe, SampleStep
from stoker.data.spec.steps import ENDLESS, IndexStep, Step
from stoker.errors import UsageError
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.keys import derive_key
from stoker.kernels.randomness import derive_each

_PLAIN_KEY, _AT_ONCE = derive_key(0, 0), 1 << 16


def length_of(recipe: Recipe) -> int:
    """Return the number of positions in an epoch of an unbatched recipe, before any filter."""
    source = recipe.source
    if isinstance(source, Source):
        length = len(source)
    elif isinstance(source, Packed):
        length = layout_of(source).count(_PLAIN_KEY)
    elif isinstance(source, Mixed):
        lengths = list(map(length_of, source.parts))
        if empty := [number for number, each in enumerate(lengths) if source.weights[number] and not each]:
            raise UsageError(f"Part {empty[0]} of the mix has no samples. Leave it out, or give it the weight 0.")
        length = schedule_of(source).length(lengths, source.until)
    else:
        length = min(sum(map(length_of, recipe.parts)), ENDLESS)
    return Order(length, recipe.steps, salt=0).length


def layout_of(packed: Packed) -> Layout:
    """Return the layout of `pack` or `bucket`. The first call finds the lengths, which may take tokenising."""
    return packed.layout.get(lambda: Layout(packed, lambda recipe: Samples(recipe, (), fuse=True)))


def schedule_of(mixed: Mixed) -> Schedule:
    """Return the turns of a mix. Weights that count tokens are divided by each part's mean length."""

    def make() -> Schedule:
        pairs = zip(mixed.parts, mixed.weights, strict=True)
        return Schedule([w / _mean_length(part) if w and mixed.by == "tokens" else w for part, w in pairs])

    return mixed.schedule.get(make)


def _mean_length(recipe: Recipe) -> float:
    if recipe.has_packed:
        packs = [each.source for each in recipe.nested() if isinstance(each.source, Packed)]
        lengths = {each.packing.length for each in packs}
        if len(lengths) > 1 or sum(len(list(each.documents.paths())) for each in packs) < len(list(recipe.paths())):
            raise UsageError('A part of mix(by="tokens") has rows of several lengths. Make each a part of its own.')
        return lengths.pop()
    documents = Documents(Samples(unshuffled(recipe), (), fuse=True), IDS, for_rows=False)
    count, tokens, kept = min(documents.count, documents.source_size), 0, 0
    for start in range(0, count, _AT_ONCE):
        lengths_here = documents.at(np.arange(start, min(start + _AT_ONCE, count)), _PLAIN_KEY)
        tokens += int(lengths_here.sum())
        kept += int(np.count_nonzero(lengths_here)) if recipe.has(Filter) else len(lengths_here)
    if not tokens:
        raise UsageError('A part of mix(by="tokens") has no tokens. Leave it out, or give it the weight 0.')
    return tokens / kept


class Order:
    """The index steps of a recipe, followed backwards from a position to the index that it started as."""

    def __init__(self, length: int, steps: Sequence[Step], salt: int) -> None:
        self._steps: list[tuple[IndexStep, int, int]] = []
        for number, step in enumerate(step for step in steps if isinstance(step, IndexStep)):
            self._steps.insert(0, (step, length, derive_key(salt, number) >> 1))
            length = step.length_after(length)
        self.length = length

    def __bool__(self) -> bool:
        return bool(self._steps)

    def trace(self, positions: Indices, keys: Keys) -> tuple[Indices, Keys]:
        """Return the index at each position, and the key of its pass over the data, which differs for every repeat."""
        for step, length, salt in self._steps:
            positions, keys = step.trace(positions, keys, length, salt)
        return positions, keys


class Located(NamedTuple):
    """Some of the positions asked for, all of which lie in one source."""

    program: Program
    source: Source
    indices: Indices
    slots: Indices  # where they stood among the positions


class Samples:
    """An unbatched recipe that can be read at any position. `later` steps follow its own."""

    def __init__(self, recipe: Recipe, later: Sequence[SampleStep], fuse: bool, salt: int = 0, part: str = "") -> None:
        sample_steps = [*(step for step in recipe.steps if isinstance(step, SampleStep)), *later]
        self._parts = [
            Samples(each, sample_steps, fuse, derive_key(salt, -2 - number), f" of part {number}{part}")
            for number, each in enumerate(recipe.parts)
        ]
        source, self._salt = recipe.source, salt
        self._steps = [step for step in recipe.steps if isinstance(step, IndexStep)]
        self._schedule = schedule_of(source) if isinstance(source, Mixed) else None
        packers = [part._rows[1] for part in self._parts if part._packed is not None and self._schedule is not None]
        for packer in packers:
            packer.add_labels_like(packers)
        self._lengths = np.array([each.length for each in self._parts], np.int64)
        self._starts = np.cumsum([0, *self._lengths])
        self._leaf = (Program(sample_steps, fuse, part, source), source) if isinstance(source, Source) else None
        self._described = self._leaf and Leaf(*self._leaf, sample_steps, reach_of(self._leaf[1], recipe.steps))
        self._packed: Packed | None = source if isinstance(source, Packed) else None
        if self._packed is not None and not self._packed.packing.is_bucket:
            layout = layout_of(self._packed)
            documents = Samples(layout.recipe, (), fuse, part=part)
            self._rows: tuple[Program, Packer] = Program(sample_steps, fuse, part), Packer(layout, documents)
        is_steady = self._packed is None or self._packed.is_steady
        self._order = Order(length_of(Recipe(source)) if is_steady else ENDLESS, recipe.steps, salt)
        self.length: int = self._order.length  # only a bound, where it differs from epoch to epoch

    def of_epoch(self, key: int) -> "Samples":
        """Return the samples with the length that they have in the epoch with this key."""
        if self._packed is None or self._packed.is_steady:
            return self
        own = copy.copy(self)
        own._order = Order(layout_of(self._packed).count(key), self._steps, self._salt)
        own.length = own._order.length
        return own

    def leaves(self) -> list[Leaf]:
        """Return the sources, each with its program."""
        return [self._described] if self._described else [leaf for part in self._parts for leaf in part.leaves()]

    def locate(self, positions: Indices, keys: Keys, slots: Indices) -> Iterator[Located]:
        """Yield the source and the index of the sample at each position, grouped by source."""
        positions, keys = self._order.trace(positions, keys)
        if self._leaf is not None:
            yield Located(*self._leaf, positions, slots)
            return
        if self._packed is not None:
            program, packer = self._rows
            keys = derive_each(keys, np.full(len(keys), self._salt >> 1)) if self._salt else keys
            yield Located(program, packer.plan(layout_of(self._packed), positions, keys), np.arange(len(keys)), slots)
            return
        if self._schedule is not None:
            owners, turns = self._schedule.draws(positions)
            passes, positions = np.divmod(turns, self._lengths[owners])
            keys = derive_each(keys, passes)
        else:
            owners = np.searchsorted(self._starts, positions, side="right") - 1
            positions = positions - self._starts[owners]
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            own = owners == owner
            yield from self._parts[owner].locate(positions[own], keys[own], slots[own])
