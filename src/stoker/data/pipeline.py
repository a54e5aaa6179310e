"""Find what worker processes need a copy of, for a `Loader`'s plan."""

import gc
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from stoker.data.exec.processes.worker import Pipeline
from stoker.data.run.program import Program
from stoker.data.source import Source
from stoker.data.spec.recipe import Batch, Filter, Map, Packed, Recipe
from stoker.data.spec.sources import Columns, Indexed, Reiterable


def pipeline_of(plan: object, recipe: Recipe) -> Pipeline:
    """Return the objects that the plan's tasks refer to, and the user's code and data among them."""
    return Pipeline(_parts_of(plan), _roots_of(recipe))


def _parts_of(plan: object) -> list[Any]:
    """Return the plan and those of our objects within it that a task may refer to."""
    parts: dict[int, Any] = {}
    waiting = [plan]
    while waiting:
        value = waiting.pop()
        if type(value) in (tuple, list, dict, partial, MethodType):
            waiting += gc.get_referents(value)
        elif str(type(value).__module__).startswith("stoker.") and id(value) not in parts:
            parts[id(value)] = value
            if not isinstance(value, Source | Reiterable | Program | Batch | Packed):
                waiting += getattr(value, "__dict__", {}).values()
    return list(parts.values())


def _roots_of(recipe: Recipe) -> dict[str, Any]:
    """Return the user's code and data by name, but no iterable, since the training process runs that."""
    found: dict[int, tuple[str, Any]] = {}
    for source, steps in recipe.paths():
        held: list[tuple[str, Any]] = [("source", source._items)] if isinstance(source, Indexed) else []
        for field, column in source.columns.items() if isinstance(source, Columns) else ():
            values = column if isinstance(column, np.ndarray) else getattr(column, "values", None)
            held += [(f"source[{field!r}]", values)] if isinstance(values, np.ndarray | list) else []
        for step in steps:
            code = step.function if isinstance(step, Map | Filter) else getattr(step, "collate", None)
            held += [] if code is None else [(getattr(code, "__name__", type(code).__name__), code)]
        found |= {id(value): (name, value) for name, value in held}
    roots: dict[str, Any] = {}
    for name, value in found.values():
        roots[f"{name} #{len(roots) + 1}" if name in roots else name] = value
    return roots
