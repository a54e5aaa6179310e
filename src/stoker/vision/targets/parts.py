"""Run a stage on the parts of a sample: on each image of a batch, or on each of an image's views."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.data.chunk import Chunk, Stage
from stoker.data.output.memory import BatchMemory
from stoker.data.spec.sources import Listed, copied
from stoker.errors import DataError
from stoker.kernels.array_types import Keys
from stoker.kernels.randomness import derive_each
from stoker.vision.fields import Context
from stoker.vision.inputs import as_image
from stoker.vision.targets.sample import row_count, targets_among
from stoker.vision.targets.stage import TargetStage, field_names, fields_of, set_fields

_LATER_VIEWS_SALT = -8


def unbatched(batch: Mapping[str, Any], context: Context) -> list[dict[str, Any]]:
    """Return the samples of a batch. Each has its own row of the fields that have one for every image."""
    count = len(batch[context.image_field])
    split = {name for name, value in batch.items() if name not in context.fixed and row_count(value) == count}
    return [{name: value[i] if name in split else value for name, value in batch.items()} for i in range(count)]


def rebatched(batch: Mapping[str, Any], samples: list[dict[str, Any]], context: Context) -> dict[str, Any]:
    """Return the batch with the images and targets of these samples. Arrays stay arrays while their rows are alike."""
    result, changed = dict(batch), {context.image_field, *targets_among(batch, context)}
    for name, old in batch.items():
        if name not in context.fixed and row_count(old) == len(samples) and (name in changed or isinstance(old, list)):
            values = [sample[name] for sample in samples]
            may_stack = name == context.image_field or not isinstance(old, list)
            result[name] = np.stack(values) if may_stack and len(set(map(np.shape, values))) == 1 else values
    return result


def run_on(stage: Stage, samples: list[Any], keys: Keys, chunk: Chunk) -> list[Any]:
    """Run a stage on the samples of a batch, and return them. One that fails is an error that gives its place."""
    rows = np.arange(len(samples))
    inner = Chunk(Listed(samples, [f"image {row}" for row in rows]), rows, keys, rows, chunk.task)
    inner.samples = samples
    stage(inner, None)
    for failure in inner.failures[:1]:
        raise DataError(f"{failure.sample}: {failure.problem}") from failure.cause
    return inner.whole_samples()


def keys_within(chunk: Chunk, i: int, count: int) -> Keys:
    """Return a key for each image of batch i."""
    return derive_each(np.full(count, chunk.keys[i]), np.arange(count))


class InBatches:
    """A stage that follows `batch`. Batches with targets, or with images of several sizes, go to `single` in parts."""

    def __init__(self, whole: TargetStage, single: TargetStage) -> None:
        self._whole, self._single, self._context = whole, single, whole.context

    def chunk_size(self, columns: Mapping[str, Any]) -> int | None:
        return self._whole.chunk_size(columns)

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        field = self._context.image_field
        held = (each.get(field) for each in chunk.samples or () if isinstance(each, Mapping))
        is_ragged = any(isinstance(each, list) and len({getattr(one, "shape", 0) for one in each}) > 1 for each in held)
        if not (is_ragged or (field in field_names(chunk) and self._whole.goes_by_sample(chunk))):
            self._whole(chunk, batch)
            return
        batches = chunk.whole_samples()

        def run(i: int) -> Any:
            if not (is_ragged or as_image(batches[i][field], self._context).ndim > 3):  # a function has kept one image
                return run_on(self._single, [batches[i]], chunk.keys[i : i + 1], chunk)[0]
            samples = unbatched(batches[i], self._context)
            results = run_on(self._single, samples, keys_within(chunk, i, len(samples)), chunk)
            return rebatched(batches[i], results, self._context)

        chunk.samples = chunk.each(self._single.name, run)


def run_views(
    chunk: Chunk,
    batch: BatchMemory | None,
    stages: Sequence[Stage | None],
    salt: int,
    context: Context,
    are_apart: bool,
) -> None:
    """Run a stage for each view, with draws of its own, and make a tuple of each field that has views.

    If they `are_apart`, those fields are tuples already. Otherwise all views begin from the same values.
    """
    names, count = list(field_names(chunk)), len(chunk)
    viewed = [context.image_field, *targets_among(names, context)]
    before: list[Any] = chunk.each("reading", lambda i: fields_of(chunk, i, names)) if are_apart else []
    if are_apart:
        first: dict[str, Any] = next(filter(None, before), {})
        viewed = [name for name, value in first.items() if type(value) is tuple and len(value) == len(stages)]
        viewed = [name for name in viewed if name not in context.fixed]
    keys, parts = derive_each(chunk.keys, np.full(count, salt)), list[Chunk]()
    for number, stage in enumerate(stages):
        parts.append(part := copy.copy(chunk))  # it shares the record of failures
        part.table, part.keys = dict(chunk.table), derive_each(keys, np.full(count, number))
        for name in viewed if are_apart else ():
            part.set_field(name, [each and each[name][number] for each in before])
        if stage is not None:
            stage(part, batch and batch.part(number))
    # A field of no known kind has views too, once one of them has dropped some of its rows.
    viewed += [name for name in names if name not in viewed and any(_is_changed(chunk, each, name) for each in parts)]

    def value_in(part: Chunk, i: int, name: str) -> Any:
        is_own = part.table.get(name) is not chunk.table.get(name)
        return _value(part, i, name) if is_own else copied(_value(part, i, name))

    def gather(i: int) -> dict[str, Any]:
        return {name: tuple(value_in(part, i, name) for part in parts) for name in viewed if _has(chunk, i, name)}

    set_fields(chunk, chunk.each("reading", gather))


def _has(chunk: Chunk, i: int, name: str) -> bool:
    return name in chunk.table or bool(chunk.samples and name in chunk.samples[i])


def _value(chunk: Chunk, i: int, name: str) -> Any:
    """Return a field's value without copying it."""
    rows = chunk.table.get(name)
    return (chunk.samples or [])[i][name] if rows is None else rows.column[int(rows.indices[i])]


def _is_changed(chunk: Chunk, part: Chunk, name: str) -> bool:
    if name in chunk.table and (part.table[name] is chunk.table[name]):
        return False
    kept = (i for i in range(len(chunk)) if i not in chunk.leaving and _has(chunk, i, name))
    return any(row_count(_value(chunk, i, name)) != row_count(_value(part, i, name)) for i in kept)


class InViews:
    """A stage that follows `Views`, and works on each view by itself."""

    def __init__(self, stage: Stage, context: Context) -> None:
        self._stage, self._context = stage, context

    def chunk_size(self, columns: Mapping[str, Any]) -> None:
        return None

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        field = self._context.image_field
        if isinstance(views := _value(chunk, 0, field) if _has(chunk, 0, field) else None, tuple):
            run_views(chunk, batch, [self._stage] * len(views), _LATER_VIEWS_SALT, self._context, are_apart=True)
        else:  # a function has joined them, or kept one
            self._stage(chunk, batch)
