"""The immutable description behind a `Dataset`: a source and the steps that follow it."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeGuard, cast

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import Chunk, Stage
from stoker.data.output.objects import ObjectFields
from stoker.data.source import Classes, Source
from stoker.data.spec.packing import Memo, Packing, Pad
from stoker.data.spec.sources import Reiterable
from stoker.data.spec.steps import Step, StreamStep
from stoker.kernels.array_types import Indices


class Placed:
    """A built-in step that may adapt itself to the steps before it when it is added to a dataset."""

    def _after(self, recipe: Recipe) -> Self:
        """Return the step in the form in which it is to follow this recipe."""
        return self


class Operator(Placed, ABC):
    """A built-in step. It is data, so a run of operators can be planned as a whole."""

    _is_random = False
    _needs_batches = False
    _needs_indices = False  # it knows samples by their place, so a source that could be a stream is not made one
    _is_idle = False  # it only tells later steps something, and is never run
    _must_be_last = ""  # why no operator can follow it
    _kinds: Mapping[str, str] = {}  # what it says that fields are, as in `conventions`
    _moves_targets = False  # it moves or drops masks, boxes and keypoints
    _parses = False  # it makes the fields of samples, which may then vary in length

    @staticmethod
    @abstractmethod
    def _fuse(chain: Sequence[tuple[Any, int]]) -> Stage:
        """Return one stage for neighbouring (operator, salt) pairs that share this function."""

    def _check_ready(self) -> None:
        """Raise if the operator cannot be a step yet."""

    def _changes(self, name: Any) -> bool:
        """Whether it may make this field, or change its size."""
        return bool(name == IMAGE)


class Standalone(Operator):
    """An operator that is its own stage, and works sample by sample."""

    @staticmethod
    def _fuse(chain: Sequence[tuple[Any, int]]) -> Stage:
        [(stage, _)] = chain
        return cast(Stage, stage)

    def chunk_size(self, columns: Mapping[str, Any]) -> int | None:
        return None


def is_random(function: Callable[..., Any] | Operator) -> bool:
    """Whether it draws from the loader's randomness: a random operator, or a function that takes `rng`."""
    if isinstance(function, Operator):
        return function._is_random
    try:
        return "rng" in inspect.signature(function).parameters and "rng" not in getattr(function, "keywords", ())
    except (TypeError, ValueError):  # many built-in functions have no signature
        return False


@dataclass(frozen=True)
class Map(Step):
    """Applies a user's function or an operator to each sample."""

    function: Callable[..., Any] | Operator
    threadsafe: bool
    salt: int  # the number of random steps before it, which sets its draws apart from theirs
    place: int = 0  # the number of users' functions before it, which does that for global generators


@dataclass(frozen=True)
class Filter(Step):
    """Keeps the samples for which a user's function is true. `salt` and `place` are as in `Map`."""

    function: Callable[..., Any]
    threadsafe: bool
    salt: int
    place: int = 0

    def order_text(self, is_stream: bool) -> str:
        return "filter"


class SampleStore(Protocol):
    """Where a `Cache` step keeps the samples of one source. `cache.sample_cache` implements it."""

    def serves(self, source: Source | None, steps: Sequence[SampleStep]) -> bool: ...
    def renew(self) -> object: ...
    def lacking(self, indices: Indices) -> Indices: ...
    def fill(self, chunk: Chunk, make: Callable[[Chunk, None], Chunk], viewed: str | None) -> None: ...
    def describe(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Cache(Step):
    """Keeps what the steps before it made, with a store for each source that passes through it."""

    stores: tuple[SampleStore, ...]


@dataclass(frozen=True, eq=False)
class Relabel(Step):
    """Turns a part's labels into those of the dataset that it was joined into."""

    labels: Indices

    def merged(self, own: Any) -> Any:
        """Return the joined dataset's labels for these labels of the part."""
        return np.where(own < 0, own, self.labels[np.maximum(own, 0)])  # negative: unlabelled


@dataclass(frozen=True)
class Batch(Step):
    """Gathers `size` samples on each rank into a batch."""

    size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any] | None
    pad: Pad | None = None
    objects: ObjectFields = field(default_factory=ObjectFields, compare=False)

    def order_text(self, is_stream: bool) -> str:
        return "batch"


SampleStep = Map | Filter | Relabel | Cache  # they work on samples, and run in a `Program`


def parses(step: Step) -> bool:
    """Whether the step is an operator that parses records into fields."""
    return isinstance(step, Map) and isinstance(step.function, Operator) and step.function._parses


def is_idle(step: Step) -> bool:
    """Whether the step is an operator that only informs later steps, and never runs."""
    return isinstance(step, Map) and isinstance(step.function, Operator) and step.function._is_idle


def is_users(step: Step) -> TypeGuard[Map | Filter]:
    """Whether the step calls a user's function."""
    return isinstance(step, Map | Filter) and not isinstance(step.function, Operator)


@dataclass(frozen=True)
class Joined:
    """The source of a concat: its parts, and their merged classes."""

    parts: tuple[Recipe, ...]
    classes: Classes | None


@dataclass(frozen=True)
class Mixed(Joined):
    """The source of a mix, with the arguments of `stoker.mix`."""

    weights: tuple[float, ...]
    by: str
    until: str
    schedule: Memo = field(default_factory=Memo, init=False, compare=False)


@dataclass(frozen=True, eq=False)
class Packed:
    """The source of `pack` and `bucket`: rows or batches, which are planned on the lengths of these documents."""

    documents: Recipe
    packing: Packing
    is_steady: bool  # whether every epoch has the same length
    layout: Memo = field(default_factory=Memo, init=False)

    @property
    def classes(self) -> Classes | None:
        return self.documents.source.classes if self.packing.is_bucket else None


@dataclass(frozen=True)
class Recipe:
    """A source and its steps. Its questions, such as `has`, look into the parts of a concat too."""

    source: Source | Reiterable | Joined | Packed
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> Recipe:
        """Return the recipe with these steps added."""
        return Recipe(self.source, (*self.steps, *steps))

    @property
    def parts(self) -> tuple[Recipe, ...]:
        return self.source.parts if isinstance(self.source, Joined) else ()

    @property
    def beneath(self) -> tuple[Recipe, ...]:
        """The recipes that its source is made of: parts, or the documents that are packed."""
        return (self.source.documents,) if isinstance(self.source, Packed) else self.parts

    def nested(self) -> Iterator[Recipe]:
        """Yield this recipe and all those beneath it."""
        yield self
        for each in self.beneath:
            yield from each.nested()

    @property
    def has_packed(self) -> bool:
        return any(isinstance(each.source, Packed) for each in self.nested())

    def has(self, kind: Any) -> bool:
        """Whether any step is an instance of `kind`, apart from those of packed documents."""
        return any(isinstance(step, kind) for step in self.steps) or any(p.has(kind) for p in self.parts)

    def paths(self) -> Iterator[tuple[Source | Reiterable, tuple[Step, ...]]]:
        """Yield each underlying source, with every step that its samples go through."""
        if not isinstance(self.source, Joined | Packed):
            yield self.source, self.steps
        for part in self.beneath:
            for source, steps in part.paths():
                yield source, (*steps, *self.steps)

    def follows(self, later: Any, earlier: Any) -> bool:
        """Whether some sample meets a step of the kind `later` after one of the kind `earlier`."""
        for _, steps in self.paths():
            first = next((i for i, step in enumerate(steps) if isinstance(step, earlier)), len(steps))
            if any(isinstance(step, later) for step in steps[first + 1 :]):
                return True
        return False

    @property
    def has_iterable(self) -> bool:
        return any(isinstance(source, Reiterable) for source, _ in self.paths())

    @property
    def is_stream(self) -> bool:
        """Whether the length is unknown until the data has been read."""
        return self.has_iterable or self.has(Filter | StreamStep) or self.follows(Batch, Batch)

    @property
    def source_size(self) -> int:
        """How many samples the sources hold, iterables aside."""
        return sum(len(source) for source, _ in self.paths() if isinstance(source, Source))

    def caches(self) -> list[SampleStore]:
        """Return the store of every cache step and source, each once."""
        steps = (step for _, steps in self.paths() for step in steps if isinstance(step, Cache))
        return list(dict.fromkeys(store for step in steps for store in step.stores))

    def renew_caches(self) -> list[object]:
        """Begin an epoch for the caches. The result differs from the last if one of them had to start afresh."""
        return [store.renew() for store in self.caches()]

    def next_salt(self) -> int:
        """Return the `salt` for a map or filter that is added now."""
        calls = ([step for step in steps if isinstance(step, Map | Filter)] for _, steps in self.paths())
        return max((steps[-1].salt + is_random(steps[-1].function) for steps in calls if steps), default=0)

    def next_place(self) -> int:
        """Return the `place` for a map or filter that is added now."""
        return max(sum(map(is_users, steps)) for _, steps in self.paths())

    @property
    def has_guarded_code(self) -> bool:
        """Whether any of the user's code runs one call at a time, or is cached: the code whose draws are watched."""
        return any(
            getattr(source, "users_code", None) is not None
            or any(isinstance(step, Batch) and step.collate for step in steps)
            or any(is_users(step) and (self.has(Cache) or not step.threadsafe) for step in steps)
            for source, steps in self.paths()
        )

    def around_batch(self) -> tuple[Recipe, Batch | None, tuple[Step, ...]]:
        """Return the recipe of the samples, the batch step that ranks share out, and the steps after it.

        Batches that go through a filter or a `StreamStep` are shared out whole, so they count as samples here.
        """
        for number in reversed(range(len(self.steps))):
            step = self.steps[number]
            if isinstance(step, Filter | StreamStep):
                break
            if isinstance(step, Batch):
                return Recipe(self.source, self.steps[:number]), step, self.steps[number + 1 :]
        return self, None, ()
