"""The `Dataset` methods that need labels or a fixed order: `sample`, `split` and `concat`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.data.plan.order import Order, length_of
from stoker.data.source import Classes, Source
from stoker.data.spec.index_steps import Repeat, Select, Shuffle, Take, Weighted
from stoker.data.spec.orders import is_endless, unshuffled
from stoker.data.spec.recipe import Batch, Cache, Joined, Map, Mixed, Packed, Recipe, Relabel, is_users, parses
from stoker.data.spec.steps import ENDLESS, IndexStep, Step
from stoker.errors import UsageError
from stoker.kernels.array_types import Indices
from stoker.kernels.keys import derive_key
from stoker.kernels.randomness import derive_each


def weighted(recipe: Recipe, weights: Any) -> Recipe:
    """Return the recipe with `sample(weights)` in place of its shuffles."""
    if recipe.is_stream or recipe.has(Batch | Weighted) or recipe.follows(Take, Shuffle) or _endless(recipe):
        raise UsageError(
            "sample needs one weight for each of a fixed list of samples. Call it once, before filter, "
            "batch, repeat() or a take of shuffled data, and not on an iterable."
        )
    require_steady([recipe], "sample")
    recipe = unshuffled(recipe)
    if isinstance(weights, str):
        if weights != "balanced":
            raise UsageError(f'sample takes a weight for each sample, or "balanced", not {weights!r}.')
        labels = labels_of(recipe)
        if labels is None:
            raise UsageError(
                'sample("balanced") needs labels that are known without reading the samples, and this '
                "data has none. Pass weights instead, such as 1 / np.bincount(labels)[labels]."
            )
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        weights = 1 / counts[classes]
    weights, length = np.array(weights, np.float64), length_of(recipe)
    if weights.shape != (length,):
        raise UsageError(f"sample needs {length} weights, one for each sample, but got shape {weights.shape}.")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise UsageError("The weights of sample must be finite and not negative, and one must be above 0.")
    return recipe.then(Weighted(weights))


def split(recipe: Recipe, fraction: float, seed: int) -> tuple[Recipe, Recipe]:
    """Divide the samples beneath the steps, then give each side the same steps."""
    # Steps up to the last that narrows the data decide which samples there are to divide.
    narrowing = max((n + 1 for n, step in enumerate(recipe.steps) if isinstance(step, Take | Select)), default=0)
    base, later = Recipe(recipe.source, recipe.steps[:narrowing]), recipe.steps[narrowing:]
    unsteady_part = any(part.follows(Take, Shuffle) for part in recipe.parts)
    if base.is_stream or base.has(Repeat | Weighted | Batch) or unsteady_part or recipe.follows(Weighted, Repeat):
        raise UsageError(
            "split needs a fixed list of distinct samples, or one could land on both sides. "
            "Call it before repeat, sample, filter, batch or take, and not on an iterable."
        )
    for step in (step for _, steps in recipe.paths() for step in steps if isinstance(step, Map)):
        if getattr(step.function, "_reads_other_samples", False):
            raise UsageError(f"{step.function!r} would bring held-out samples into training. Call split before it.")
    source = unshuffled(Recipe(recipe.source)).source
    order = Order(length_of(Recipe(source)), base.steps, salt=0)
    keys = np.full(order.length, derive_key(seed, -5), np.uint64)
    indices, _ = order.trace(np.arange(order.length), keys)
    labels = labels_of(Recipe(source))
    strata = np.zeros(len(indices), np.int64) if labels is None else labels[indices]
    held = _stratified(strata, derive_each(keys, indices), fraction)
    shuffles = [step for _, steps in base.paths() for step in steps if isinstance(step, Shuffle)]
    steps = [*(step for step in base.steps if not isinstance(step, IndexStep)), *shuffles[:1], *later]

    def side(chosen: Any) -> Recipe:
        own = (Weighted(step.weights[chosen]) if isinstance(step, Weighted) else step for step in steps)
        return Recipe(source, (Select(indices[chosen]), *own))

    return side(~held), side(held)


def _stratified(strata: Indices, draws: Any, fraction: float) -> Any:
    """Return a mask of round(fraction * n) samples, in which each stratum is within one of its exact share."""
    _, groups, counts = np.unique(strata, return_inverse=True, return_counts=True)
    order, starts = np.lexsort((draws, groups)), np.cumsum(counts) - counts
    quotas = np.floor(counts * fraction).astype(np.int64)
    by_remainder = np.lexsort((draws[order[starts]], quotas - counts * fraction))
    quotas[by_remainder[: round(len(strata) * fraction) - quotas.sum()]] += 1
    held = np.empty(len(strata), bool)
    held[order] = np.arange(len(strata)) - np.repeat(starts, counts) < np.repeat(quotas, counts)
    return held


def joined(parts: Sequence[Recipe]) -> Recipe:
    """Return the recipe of `concat(parts)`, with each part's labels changed to those of the merged classes."""
    if not parts:
        raise UsageError("concat needs at least one dataset.")
    if any(part.has(Batch) or _endless(part) for part in parts):
        raise UsageError("concat joins samples, one dataset after another. Call batch and repeat() after it.")
    return Recipe(merged(parts, "concat"))


def merged(parts: Sequence[Recipe], what: str) -> Joined:
    """Return the parts as one source, with their classes merged by name."""
    require_steady(parts, what)
    classes = merge_classes([part.source.classes for part in parts if part.source.classes is not None])
    return Joined(tuple(_relabelled(part, classes) for part in parts), classes)


def merge_classes(lists: Sequence[Classes]) -> Classes | None:
    """Return the union of these classes, sorted if every list is. Numbered classes keep their numbers."""
    union = tuple(dict.fromkeys(name for names in lists for name in names))
    numbered = union == tuple(map(str, range(len(union))))
    if not numbered and all(list(names) == sorted(names) for names in lists):
        return tuple(sorted(union))
    return union if lists else None


def _relabelled(part: Recipe, classes: Classes | None) -> Recipe:
    own = part.source.classes
    if own is None or classes is None or classes[: len(own)] == own:
        return part
    # The part's own functions were written for its own labels. Operators ignore labels and should stay
    # next to those that follow the concat, so that they fuse.
    at = max((n + 1 for n, step in enumerate(part.steps) if _may_read_labels(step)), default=0)
    label_of = {name: label for label, name in enumerate(classes)}
    relabel = Relabel(np.array([label_of[name] for name in own]))
    return Recipe(part.source, (*part.steps[:at], relabel, *part.steps[at:]))


def _may_read_labels(step: Step) -> bool:
    return isinstance(step, Relabel | Cache) or is_users(step) or parses(step)


def _endless(recipe: Recipe) -> bool:
    return is_endless(recipe) and not recipe.has_iterable and length_of(recipe) == ENDLESS


def require_steady(recipes: Sequence[Recipe], what: str) -> None:
    """Raise if one of these packs other documents in each epoch, and so has no fixed length."""
    if any(isinstance(recipe.source, Packed) and not recipe.source.is_steady for recipe in recipes):
        raise UsageError(
            f"{what} needs a fixed number of rows, and these are packed from other documents in each epoch, as after "
            "mix, sample or a take of shuffled data. Do it before pack, or call repeat() on the documents."
        )


def labels_of(recipe: Recipe) -> Indices | None:
    """Return the label at each position of a recipe without a random order, or None if they are not known."""
    if isinstance(recipe.source, Source):
        labels = recipe.source.labels()
    elif isinstance(recipe.source, Mixed | Packed):
        return None
    else:
        known = [labels for part in recipe.parts if (labels := labels_of(part)) is not None]
        labels = np.concatenate(known) if len(known) == len(recipe.parts) else None
    if labels is None:
        return None
    order = Order(len(labels), recipe.steps, salt=0)
    labels = labels[order.trace(np.arange(order.length), np.zeros(order.length, np.uint64))[0]]
    for step in recipe.steps:
        if isinstance(step, Relabel):
            labels = step.merged(labels)
    return labels
