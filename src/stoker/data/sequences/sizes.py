"""The size of every sample of a source after its steps: from an index of tokens if there is one, or else measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import IMAGE
from stoker.data.run.program import Program
from stoker.data.sequences.fields import fields_of, per_token, size_of, value_of
from stoker.data.sequences.scan import Reading, Scan, steps_for
from stoker.data.sequences.shards import Shard, merged_fields
from stoker.data.sequences.token_cache import TokenCache, cache_at_end
from stoker.data.source import Source
from stoker.data.spec.packing import IDS, LABELS, NO_LABEL
from stoker.data.spec.recipe import SampleStep
from stoker.data.spec.sources import Columns, Indexed
from stoker.errors import DataError
from stoker.storage.tokens import TokenIndex

_MOST_UNKEPT = 4096  # so few are measured sooner than the steps are fingerprinted
_LONGEST = 2**31 - 1


class Leaf(NamedTuple):
    """One source of a recipe, all the steps that its samples go through, and how many of them can come up."""

    program: Program
    source: Source
    steps: Sequence[SampleStep]
    reach: int


@dataclass(eq=False)
class Sizes:
    """What planning knows of the samples of one leaf. One that a filter drops has no length."""

    lengths: NDArray[Any]
    breadths: NDArray[Any] | None = None  # of images
    unlabelled: NDArray[Any] | None = None  # how many tokens come before the first label
    per_token: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # other fields: type and shape
    others: list[str] = field(default_factory=list)
    bad: list[int] = field(default_factory=list)
    holder: TokenCache | Source | None = None  # of the tokens, if they can be read without running the steps

    @property
    def index(self) -> TokenIndex | None:
        if isinstance(self.holder, Source):
            return self.holder.token_index()
        return None if self.holder is None else self.holder.index


class _Measuring(Reading):
    """Takes one field's length and breadth, or for rows the number of tokens and of those before the first label."""

    title = "Measuring lengths"

    def __init__(self, field: Any, for_rows: bool) -> None:
        self.field, self.identity = None if for_rows else field, ("sizes", field, for_rows)

    def take(self, sample: Any) -> Any:
        if self.field is not None:
            return *size_of(value_of(sample, self.field), self.field), {}
        arrays = per_token(sample)
        account = {str(name): [0, "", []] for name in fields_of(sample)}
        if length := len(arrays[IDS]):
            account |= {str(name): [1, array.dtype.name, list(array.shape[1:])] for name, array in arrays.items()}
        labels = arrays.get(LABELS)
        return length, 0 if labels is None or labels.ndim > 1 or not length else (labels != NO_LABEL).argmax(), account

    def digest(self, taken: list[Any], bad: list[int]) -> Shard:
        sizes = np.array([each[:2] if each else (0, 0) for each in taken], np.int64).reshape(-1, 2).T
        if sizes.max(initial=0) > _LONGEST:
            raise DataError(f"A sample is longer than {_LONGEST:,}. Divide it, or put its steps after pack.")
        sizes[0, bad], sizes[1, bad] = 1, self.field is not None
        return Shard(sizes.astype(np.int32), fields=merged_fields([each[2] for each in taken if each]))


def sizes_of(leaf: Leaf, field: Any, for_rows: bool) -> Sizes:
    """Return the sizes of this field. `for_rows` also finds the other fields that have a value for each token."""
    source, steps = leaf.source, leaf.steps if for_rows else steps_for(field, leaf.steps)
    if field == IDS and not steps and (index := source.token_index()) is not None:
        return Sizes(index.lengths, holder=source)
    if (cache := cache_at_end(source, steps)) is not None and steps[-1].function._changes(field):  # type: ignore[union-attr]
        cache.fill(leaf.reach)
        if cache.index is not None and cache.notes is not None:
            others = [name for name in cache.notes.fields if name != field]
            return Sizes(cache.index.lengths, others=others, bad=cache.notes.bad, holder=cache)
    for number in range(1, len(steps) + 1):
        if (cache := cache_at_end(source, steps[:number])) is not None:
            cache.fill(leaf.reach)
    is_kept = leaf.reach > _MOST_UNKEPT and not _is_in_memory(source)
    whole = Scan(source, steps, _Measuring(field, for_rows), is_kept).run(leaf.reach)
    sizes = Sizes(whole.sizes[0], whole.sizes[1] if field == IMAGE else None, bad=whole.bad)
    documents = whole.fields.pop(IDS, [0])[0]
    for name, (count, dtype, shape) in whole.fields.items():
        if count and count == documents:
            sizes.per_token[name] = dtype, tuple(shape)
        elif count > documents / 2 or (count and name == LABELS):
            raise DataError(
                f"{name!r} has a value for each token in {count:,} of the {documents:,} documents that begin with "
                f"{source.name(0)}. Give it one in all of them, or remove it, in a map before pack."
            )
        else:
            sizes.others.append(name)
    sizes.unlabelled = whole.sizes[1] if LABELS in sizes.per_token else None
    return sizes


def _is_in_memory(source: Source) -> bool:
    """Whether its fingerprint would have to go through every value."""
    if isinstance(source, Columns):
        columns = source.columns.values()
        return any(isinstance(getattr(column, "values", None), list) for column in columns)
    return isinstance(source, Indexed) and not source.is_users
