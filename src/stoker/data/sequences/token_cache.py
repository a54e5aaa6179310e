"""The tokens of one source, made once and kept in the cache folder for as long as they are right."""

import contextlib
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.data.sequences.scan import DrawsError, Reading, Scan
from stoker.data.sequences.shards import Shard
from stoker.data.source import Source
from stoker.data.spec.index_steps import Take
from stoker.data.spec.recipe import Filter, Map, Recipe, SampleStep
from stoker.data.spec.steps import IndexStep, Step
from stoker.errors import StorageError, warn
from stoker.host.locks import fork_safe
from stoker.kernels.array_types import Indices
from stoker.storage.stamps import unchanged
from stoker.storage.tokens import TokenIndex, TokenReader


def reach_of(source: Source, steps: Sequence[Step]) -> int:
    """Return how many of the source's first samples an epoch can come to."""
    first = next((step for step in steps if isinstance(step, IndexStep)), None)
    return min(len(source), first.count) if isinstance(first, Take) else len(source)


class TokenCache:
    """What `reading` makes of a source after some steps. `index` is None until it is filled, and once it is stale."""

    def __init__(self, source: Source, steps: Sequence[SampleStep], reading: Reading) -> None:
        self.source, self.steps, self._reading = source, steps, reading
        self.index: TokenIndex | None = None
        self.notes: Shard | None = None
        self._scan: Scan | None = None
        self._unused_because, self._filling = "", fork_safe(threading.RLock())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_filling"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _filling=fork_safe(threading.RLock()))

    @property
    def follows_filter(self) -> bool:
        """Whether it serves only `pack` and `bucket`. Any other plan knows samples by their place until a filter."""
        return any(isinstance(step, Filter) for step in self.steps)

    def serves(self, source: Source, steps: Sequence[SampleStep]) -> bool:
        """Whether this is the cache of this very source after these very steps."""
        return source is self.source and len(steps) == len(self.steps) and all(map(operator.is_, steps, self.steps))

    def fill(self, reach: int) -> None:
        """Make sure that it has the first `reach` samples, unless the steps turn out to be random."""
        with self._filling:
            if self._unused_because or (self.index is not None and reach <= len(self.index.lengths)):
                return
            scan = self._scan = self._scan or Scan(self.source, self.steps, self._reading)
            try:
                self.notes = notes = scan.run(reach)
            except DrawsError:
                self.index, self._unused_because = None, "a step before it draws from a global generator"
                return
            shards = range(-(-reach // scan.shard_size))
            reader = TokenReader([scan.path(n) for n in shards], np.dtype(f"<u{self._reading.token_bytes}"))
            self.index = TokenIndex(reader, notes.sizes[0], [len(scan.span(n)) for n in shards])

    def renew(self, reach: int) -> object:
        """Begin an epoch: stop using tokens whose files or steps have changed, or else fill it if the disk allows.

        The result differs from the last if workers' copies of it are out of date.
        """
        with self._filling:
            if self.index is not None and (scan := self._scan) is not None and (notes := self.notes) is not None:
                has_changed = not notes.changes_itself and scan.code_has_changed()
                if has_changed or not unchanged(scan.stamps | notes.stamps):
                    self.index, self._unused_because = None, "its files or the steps before it have changed"
                    warn(f"Text is tokenised as it is read from now on: {self._unused_because}. Open the data again.")
            try:
                if reach:
                    self.fill(reach)
            except StorageError as error:
                self._unused_because = str(error).rstrip(".")
            return self.index and self.index.reader

    def documents(self, indices: Indices) -> list[Indices] | None:
        """Return the tokens of these samples, or None unless all are kept. On another machine the files are absent."""
        index, notes = self.index, self.notes
        if index is not None and notes is not None and indices.max() < len(index.lengths):
            with contextlib.suppress(StorageError):
                return None if notes.bad and np.isin(indices, notes.bad).any() else index.documents(indices)
        return None

    def describe(self) -> str:
        """Return a sentence on what is kept, and where."""
        if self.index is None or self._scan is None:
            return f"Text is tokenised as it is read{f': {self._unused_because}' * bool(self._unused_because)}."
        tokens, count = self.index.total - len(self.notes.bad if self.notes else ()), len(self.index.lengths)
        return f"The {tokens:,} tokens of {count:,} documents are kept in {self._scan.folder}."


def caches_in(step: Step) -> tuple[TokenCache, ...]:
    """Return the caches of a step that tokenises: one for each source that passes through it."""
    return getattr(step.function, "_token_caches", ()) if isinstance(step, Map) else ()


def cache_at_end(source: Source, steps: Sequence[SampleStep]) -> TokenCache | None:
    """Return the cache that holds the tokens which the last of these steps makes of this source, if there is one."""
    return next((each for each in caches_in(steps[-1]) if each.serves(source, steps[:-1])), None) if steps else None


def token_caches(recipe: Recipe) -> dict[TokenCache, int]:
    """Return the recipe's caches, each with how many samples are worth tokenising ahead. A `take` may leave few."""
    found: dict[TokenCache, int] = {}
    for source, steps in recipe.paths():
        for cache in (cache for step in steps for cache in caches_in(step) if cache.source is source):
            reach = reach_of(cache.source, steps)
            is_bounded = reach == len(cache.source) and any(isinstance(step, Take) for step in steps)
            found[cache] = max(found.get(cache, 0), 0 if is_bounded or cache.follows_filter else reach)
    return found
