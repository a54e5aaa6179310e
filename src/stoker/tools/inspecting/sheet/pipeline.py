"""The steps that `stoker inspect --pipeline` names."""

import inspect
from typing import Any, NamedTuple

from stoker.data.dataset import Dataset, source
from stoker.data.loader import Loader
from stoker.data.spec.recipe import Batch, Map, Operator, parses
from stoker.errors import UsageError
from stoker.tools.named_objects import NAMED, names_in
from stoker.vision import Decode

_REMEDY = (
    "Name a list of steps, or a function that returns one or a Dataset, as in --pipeline train.py:steps. The function "
    "may take the dataset."
)


class Pipeline(NamedTuple):
    """The steps that work on single samples, and what to call them."""

    name: str
    steps: list[Any]


def pipeline_named(name: str) -> Pipeline:
    """Return the steps of a list, or of the list, `Dataset` or `Loader` that a function returns."""
    if (named := NAMED.fullmatch(name)) is None:
        raise UsageError(f"--pipeline takes MODULE:NAME, not {name!r}. {_REMEDY}")
    if (made := names_in(named[1], _REMEDY).get(named[2])) is None:
        raise UsageError(f"{named[1]} has no {named[2]}. {_REMEDY}")
    if inspect.isfunction(made):
        needed = [each for each in inspect.signature(made).parameters.values() if each.default is each.empty]
        try:  # only the steps that it adds are used, so any dataset will do
            made = made(source([{}] * 1000)) if needed else made()
        except TypeError as error:
            raise UsageError(f"Calling {name} failed: {error}. {_REMEDY}") from error
    if isinstance(made, Dataset | Loader):
        return _before_batch(name, made)
    steps = [made] if isinstance(made, Operator) else made
    if not (isinstance(steps, list | tuple) and all(callable(each) or isinstance(each, Operator) for each in steps)):
        raise UsageError(f"{name} gives a {type(made).__name__}, which is no list of steps. {_REMEDY}")
    return Pipeline(name, list(steps))


def _before_batch(name: str, data: Dataset | Loader) -> Pipeline:
    _, steps = next(iter(data._recipe.paths()))
    end = next((n for n, step in enumerate(steps) if isinstance(step, Batch)), len(steps))
    # The samples on the page have been parsed and decoded already.
    maps = [step.function for step in steps[:end] if isinstance(step, Map) and not parses(step)]
    has_later = any(isinstance(step, Map) for step in steps[end:])
    return Pipeline(name + ", up to batch" * has_later, [each for each in maps if not isinstance(each, Decode)])
