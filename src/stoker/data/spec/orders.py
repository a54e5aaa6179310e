"""What can be said of a recipe's order without knowing any length."""

from dataclasses import replace

from stoker.data.spec.index_steps import Repeat, Select, Shuffle, Take, Weighted
from stoker.data.spec.packing import Packing
from stoker.data.spec.recipe import Filter, Joined, Mixed, Packed, Recipe, is_random
from stoker.data.spec.steps import ENDLESS, IndexStep, StreamStep


def unshuffled(recipe: Recipe) -> Recipe:
    """Return the recipe without its shuffles, and those of its parts."""
    source = recipe.source
    if isinstance(source, Joined):
        source = replace(source, parts=tuple(map(unshuffled, source.parts)))
    return Recipe(source, tuple(step for step in recipe.steps if not isinstance(step, Shuffle)))


def is_endless(recipe: Recipe) -> bool:
    """Whether an epoch never ends, provided that there is any sample."""
    for step in reversed(recipe.steps):
        if isinstance(step, Take) or step in (Repeat(ENDLESS), Repeat(0)):
            return step == Repeat(ENDLESS)
    source = recipe.source
    if isinstance(source, Mixed):
        drawn = [is_endless(part) for part, weight in zip(source.parts, source.weights, strict=True) if weight]
        return any(drawn) if source.until == "all" else all(drawn)
    return any(map(is_endless, recipe.beneath))


def has_same_samples(recipe: Recipe) -> bool:
    """Whether every epoch is finite and has the same samples, in whatever order."""
    mixes = (each for each in recipe.nested() if isinstance(each.source, Mixed))
    return not (
        is_endless(recipe)
        or recipe.has(Weighted)
        or recipe.follows(Take | Select, Shuffle)
        or any(part.has(Shuffle) for each in mixes for part in each.parts)
    )


def without_passes(recipe: Recipe) -> tuple[Recipe, int]:
    """Return the recipe of one pass and the number of passes, if its order ends in a repeat of the same samples."""
    last = next((n for n in reversed(range(len(recipe.steps))) if isinstance(recipe.steps[n], IndexStep)), None)
    if last is not None and isinstance(step := recipe.steps[last], Repeat) and step.times != 1:
        once = Recipe(recipe.source, recipe.steps[:last] + recipe.steps[last + 1 :])
        if has_same_samples(once):
            return once, step.times
    return recipe, 1


def last_shuffle(recipe: Recipe) -> Shuffle | None:
    """Return the shuffle that has the last word on the order, if one has."""
    last = next((step for step in reversed(recipe.steps) if isinstance(step, IndexStep)), None)
    return last if isinstance(last, Shuffle) else None


def packs_alike(documents: Recipe, strategy: str) -> bool:
    """Whether packing these documents is sure to give the same number of units in every epoch."""
    once, _ = without_passes(documents)
    if is_endless(documents) or not once.has(Shuffle | Weighted):
        return True
    return has_same_samples(once) and (strategy == "concat" or last_shuffle(once) is not None)


def packed_source(documents: Recipe, packing: Packing) -> Packed:
    """Return the source that packs these documents."""
    return Packed(documents, packing, packs_alike(documents, packing.strategy))


def can_be_ordered(recipe: Recipe) -> bool:
    """Whether the sample at each position is known before any filter has run."""
    mixes = (each for each in recipe.nested() if isinstance(each.source, Mixed))
    return not (
        recipe.has_iterable
        or recipe.has(StreamStep)
        or (recipe.has(Filter) and recipe.follows(Take, Filter))
        or any(part.has(Filter) for each in mixes for part in each.parts)
    )


def can_be_planned(recipe: Recipe) -> bool:
    """Whether every position has a known size. A sample that a fixed filter drops counts as one without tokens."""
    filters = (step for _, steps in recipe.paths() for step in steps if isinstance(step, Filter))
    return can_be_ordered(recipe) and not any(is_random(step.function) for step in filters)
