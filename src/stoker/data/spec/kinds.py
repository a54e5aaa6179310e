"""What a recipe's sources and steps say that the fields of its samples are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.conventions import IMAGE, OBJECT_KINDS, USUAL_KINDS, object_count
from stoker.data.output.objects import ObjectFields
from stoker.data.spec.recipe import Map, Operator, Recipe, is_users
from stoker.data.spec.sources import Columns, Indexed
from stoker.data.spec.steps import Step

_MOST_SEEN = 256


def kinds_after(recipe: Recipe) -> dict[str, str]:
    """Return the kind of each field that is a target, or is fixed, at the end of a recipe."""
    kinds = dict(USUAL_KINDS)
    for source, steps in recipe.paths():
        kinds |= getattr(source, "kinds", {})
        for operator in filter(None, map(_operator_of, steps)):
            kinds |= operator._kinds
    kinds.pop(IMAGE, None)
    return kinds


def object_fields(recipe: Recipe) -> ObjectFields:
    """Return what `batch` needs to know of the objects in a recipe's samples."""
    kinds = kinds_after(recipe)
    vary = any(_vary(source, steps, kinds) for source, steps in recipe.paths())
    return ObjectFields(kinds, vary, all(_are_dense(source, steps, kinds) for source, steps in recipe.paths()))


def parses_objects(recipe: Recipe) -> bool:
    """Whether records are known to hold objects, which padding with 0 would add to."""
    return any(getattr(_operator_of(step), "_gives_objects", False) for _, steps in recipe.paths() for step in steps)


def _are_dense(source: Any, steps: tuple[Step, ...], kinds: Mapping[str, str]) -> bool:
    """Whether the objects' fields are arrays of the whole dataset, which no user's function has had."""
    columns = [each for name, each in getattr(source, "columns", {}).items() if kinds.get(name) in OBJECT_KINDS]
    return bool(columns) and all(isinstance(each, np.ndarray) for each in columns) and not any(map(is_users, steps))


def _operator_of(step: Step) -> Operator | None:
    return step.function if isinstance(step, Map) and isinstance(step.function, Operator) else None


def _vary(source: Any, steps: tuple[Step, ...], kinds: Mapping[str, str]) -> bool:
    """Whether samples are known to hold any number of objects. A user's function may give them all the same."""
    if getattr(source, "kinds", None):
        return True
    for step in reversed(steps):
        if isinstance(step, Map) and is_users(step):
            return False
        if (operator := _operator_of(step)) and operator._moves_targets:
            return True
    if isinstance(source, Columns):
        lists = {name: getattr(column, "values", None) for name, column in source.columns.items() if name in kinds}
        lists = {name: values for name, values in lists.items() if isinstance(values, list)}
        spaced = range(0, len(source), len(source) // _MOST_SEEN + 1)
        samples = [{name: values[i] for name, values in lists.items()} for i in spaced] if lists else []  # type: ignore[index]
    elif isinstance(source, Indexed) and type(source._items) in (list, tuple):
        samples = source._items[:: len(source) // _MOST_SEEN + 1]
    else:
        return False
    return len({object_count(sample, kinds) for sample in samples if isinstance(sample, Mapping)}) > 1
