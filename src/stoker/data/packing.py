"""The recipes of `pack`, `bucket` and `mix`, and what shuffling, repeating and splitting mean after them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from stoker.data import subsets
from stoker.data.plan.order import length_of
from stoker.data.sequences.layout import SMALLEST_GROUP
from stoker.data.sequences.streams import PackStream, packed_as_stream
from stoker.data.spec import orders
from stoker.data.spec.arguments import one_of
from stoker.data.spec.index_steps import Repeat, Shuffle, Take
from stoker.data.spec.packing import Packing
from stoker.data.spec.recipe import Batch, Filter, Map, Mixed, Packed, Recipe, SampleStep
from stoker.data.spec.sources import wrap
from stoker.data.spec.steps import ENDLESS, IndexStep, StreamStep
from stoker.errors import UsageError

_MOST_FOR_ANY_ORDER = 4 * SMALLEST_GROUP  # documents; so few groups stay arranged, and rows can come from any
_MOST_PARTS = 4096


def checked_pad(pad: Any) -> Any:
    """Return `pad` if it is a number, or a copy if it is a dict of numbers. Raises UsageError otherwise."""
    values = list(pad.values()) if isinstance(pad, Mapping) else [pad]
    if any(isinstance(value, bool) or not isinstance(value, Real) for value in values):
        raise UsageError(
            f"pad takes the number to fill arrays up with, or a dict with one for each field, not {pad!r}."
        )
    return dict(pad) if isinstance(pad, Mapping) else pad


def packed(recipe: Recipe, packing: Packing) -> Recipe:
    """Return the recipe of `pack` or `bucket`."""
    name = "bucket" if packing.is_bucket else "pack"
    if recipe.has(Batch | PackStream) or recipe.has_packed:
        raise UsageError(f"{name} takes single documents. Call it once, before batch, and not after pack or bucket.")
    if (rows := _rows_of_each(recipe, packing)) is not None:
        return rows
    if not orders.can_be_planned(recipe):
        return packed_as_stream(recipe, packing)
    return Recipe(orders.packed_source(recipe, packing), (Batch(1, False, None),) * packing.is_bucket)


def _rows_of_each(recipe: Recipe, packing: Packing) -> Recipe | None:
    """Return a mix by tokens as a mix of its parts' rows, whose shares are exact and whose length is fixed."""
    mix = recipe.source
    if not isinstance(mix, Mixed) or mix.by != "tokens" or packing.is_bucket:
        return None
    maps = [step for step in recipe.steps if isinstance(step, Map | Filter)]
    repeats = [step for step in recipe.steps if isinstance(step, Repeat)]
    parts = [part.then(*maps) for part in mix.parts]
    if len(maps) + len(repeats) < len(recipe.steps) or not all(
        orders.can_be_planned(part) and orders.packs_alike(part, packing.strategy) for part in parts
    ):
        return None
    return Recipe(replace(mix, parts=tuple(packed(part, packing) for part in parts), classes=None), tuple(repeats))


def mixed(parts: Sequence[Recipe], weights: Any, by: str, until: str) -> Recipe:
    """Return the recipe of `mix`."""
    if not 0 < len(parts) <= _MOST_PARTS:
        raise UsageError(f"mix takes from 1 to {_MOST_PARTS:,} datasets, not {len(parts):,}. Join some with concat.")
    given = list(weights) if hasattr(weights, "__iter__") and not isinstance(weights, Mapping) else []
    if len(given) != len(parts) or not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in given):
        raise UsageError(f"mix needs {len(parts)} weights, none of them negative, not {weights!r:.200}.")
    if not any(given):
        raise UsageError("One of the weights of mix must be above 0.")
    if any(part.has(Batch) for part in parts):
        raise UsageError("mix draws single samples. Call batch or bucket after it.")
    joined = subsets.merged(parts, "mix")
    # A part that is never drawn gives only its classes. It is not tokenised, and does not make the mix a stream.
    drawn = tuple(part if weight else Recipe(wrap([], True)) for part, weight in zip(joined.parts, given, strict=True))
    by, until = one_of("by", by, ["samples", "tokens"]), one_of("until", until, ["all", "first"])
    if by == "tokens" and any(part.has_iterable or part.has(StreamStep) for part in drawn):
        raise UsageError(
            'mix(by="tokens") needs lengths, which a stream does not have. Pack each part, and mix the rows.'
        )
    return Recipe(Mixed(drawn, joined.classes, tuple(map(float, given)), by, until))


def shuffled_beneath(recipe: Recipe, shuffle: Callable[[Recipe], Recipe]) -> Recipe | None:
    """Return the recipe shuffled where its samples come from, if positions cannot be taken in any order.

    A row costs little only while its group is at hand, and an endless mix has no length to permute.
    """
    source, moves = recipe.source, [step for step in recipe.steps if isinstance(step, IndexStep)]
    if recipe.is_stream or not all(isinstance(step, Repeat | Shuffle) for step in moves):
        return None
    if isinstance(source, Mixed) and (orders.is_endless(Recipe(source)) or Recipe(source).has_packed):
        return Recipe(replace(source, parts=tuple(map(shuffle, source.parts))), recipe.steps)
    if not isinstance(source, Packed) or (recipe.has(Batch) and not source.packing.is_bucket and source.is_steady):
        return None
    if source.is_steady and not source.packing.is_bucket and length_of(source.documents) <= _MOST_FOR_ANY_ORDER:
        return None
    documents = source.documents if source.documents.has(Shuffle) else shuffle(source.documents)
    return Recipe(orders.packed_source(documents, replace(source.packing, shuffles=True)), recipe.steps)


def repeated(recipe: Recipe, step: Repeat) -> Recipe:
    """Return the recipe with a repeat. Where passes differ in length, or buckets are dealt out, documents repeat.

    An endless mix repeats its parts. If its turns began again, each pass could add a sample to the error of a share.
    """
    source = recipe.source
    if isinstance(source, Mixed) and step.times == ENDLESS and all(isinstance(s, SampleStep) for s in recipe.steps):
        parts = tuple(part if orders.is_endless(part) else repeated(part, step) for part in source.parts)
        return Recipe(replace(source, parts=parts), recipe.steps)
    if isinstance(source, Packed) and (source.packing.is_bucket or not source.is_steady):
        if not any(isinstance(each, Take | StreamStep) for each in recipe.steps):
            return Recipe(orders.packed_source(repeated(source.documents, step), source.packing), recipe.steps)
        subsets.require_steady([recipe], "repeat after take")
    return recipe.then(step)


def split(recipe: Recipe, fraction: float, seed: int) -> tuple[Recipe, Recipe]:
    """Divide the samples. Rows change from epoch to epoch, so it is their documents that are divided."""
    source = recipe.source
    if isinstance(source, Packed) and not any(isinstance(step, Take) for step in recipe.steps):
        rest, held_out = (
            orders.packed_source(side, source.packing) for side in split(source.documents, fraction, seed)
        )
        return Recipe(rest, recipe.steps), Recipe(held_out, recipe.steps)
    if any(isinstance(each.source, Mixed | Packed) for each in recipe.nested()):
        raise UsageError("A sample could land on both sides of this split. Split each dataset before mix or pack.")
    return subsets.split(recipe, fraction, seed)
