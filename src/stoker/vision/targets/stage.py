"""The stage of a chain of image operators, which takes each sample's targets along.

Targets follow one operator after another, just as they would without fusion, which costs only arithmetic. That also
settles the passes that vary from image to image. The images then go through the fused passes.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.conventions import MASK
from stoker.data.chunk import Chunk, Rows
from stoker.data.output.memory import BatchMemory
from stoker.data.source import value_at
from stoker.formats.images.encoded import CheckedImages
from stoker.formats.outlines import OutlineColumn
from stoker.kernels.image import window as w
from stoker.kernels.image.pixels import CONSTANT
from stoker.vision.fields import Context
from stoker.vision.files import FileImages
from stoker.vision.fusion import FusedStage
from stoker.vision.passes import Pass, Size
from stoker.vision.targets.rasters import Masks, Picture
from stoker.vision.targets.sample import Targets, targets_among
from stoker.vision.window import Window, instruction


class TargetStep(NamedTuple):
    """What one operator does to targets."""

    name: str
    context: Context
    passes: list[Pass]  # that it would be by itself
    edit: Callable[[Targets], None]
    drops: bool
    is_float: bool  # earlier operators of its chain have made floats of the image


def field_names(chunk: Chunk) -> Collection[str]:
    """Return the fields that any of a chunk's samples has."""
    if chunk.samples is None:
        return chunk.table
    return {name: None for each in (*chunk.samples, chunk.table) if isinstance(each, Mapping) for name in each}


def fields_of(chunk: Chunk, i: int, names: Collection[str]) -> dict[str, Any]:
    """Return those of these fields that sample i has. Outlines stay undrawn."""
    sample = chunk.samples[i] if chunk.samples else {}
    fields = {name: sample[name] for name in names if name in sample}
    for name in (name for name in names if name in chunk.table):
        column, indices = chunk.table[name]
        index = int(indices[i])
        fields[name] = column.undrawn(index) if isinstance(column, OutlineColumn) else value_at(column, index)
    return fields


def set_fields(chunk: Chunk, changes: list[Mapping[str, Any] | None]) -> None:
    """Give each sample its new values. One that has failed has None."""
    for name in dict.fromkeys(name for each in changes if each for name in each):
        if name in chunk.table or chunk.samples is None:
            own = (
                each if each is None or name in each else fields_of(chunk, i, [name]) for i, each in enumerate(changes)
            )
            chunk.set_field(name, [each and each[name] for each in own])
        else:
            pairs = zip(chunk.samples, changes, strict=True)
            chunk.samples = [
                {**sample, name: each[name]} if each and name in each else sample for sample, each in pairs
            ]


def results_of(targets: Targets, names: Collection[str] | None = None) -> dict[str, Any]:
    """Return the value of each target, or of these."""
    values = targets.values if names is None else {name: targets.values[name] for name in names}
    return {name: each.result() if isinstance(each, Masks | Picture) else each for name, each in values.items()}


class TargetStage:
    """Neighbouring image operators. Chunks that need nothing for each sample go straight to the stage of `images`."""

    def __init__(self, images: FusedStage, steps: list[TargetStep]) -> None:
        self._images, self._steps, self.name = images, steps, images.name
        self.replaces, self.context = images.replaces, steps[0].context if steps else images.context
        self._varies, self.drops = any(each.varies for each in images.passes), any(step.drops for step in steps)

    def chunk_size(self, columns: Mapping[str, Any]) -> int | None:
        return None if self._varies or self._targets_among(columns) else self._images.chunk_size(columns)

    def _targets_among(self, names: Collection[str]) -> list[str]:
        return (
            targets_among(names, self.context)
            if self._steps and not self.context.targets.keys().isdisjoint(names)
            else []
        )

    def goes_by_sample(self, chunk: Chunk) -> bool:
        """Whether the samples have targets to move, or each needs passes of its own."""
        return self._varies or self.drops or bool(self._steps and self._targets_among(field_names(chunk)))

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        column, indices = chunk.table.get(self.replaces) or (None, chunk.indices)
        if not (isinstance(column, CheckedImages) or self.goes_by_sample(chunk)):
            self._images(chunk, batch)
            return
        moved = self._targets_among(field_names(chunk))
        others, lazy = self._images.checks.other_fields(chunk, moved), self._images.images_of(chunk)
        if isinstance(lazy, FileImages):
            lazy.measure()
        sizes = [(height, width) for height, width in lazy.sizes.tolist()]
        if isinstance(column, CheckedImages):
            chunk.each("reading", lambda i: column.check(int(indices[i]), sizes[i]))
        self._images.checks.warn_of_misaligned(chunk, others, sizes)
        # Fields of no known kind may turn out to belong to the objects.
        read = [name for name in field_names(chunk) if name not in (self.replaces, *self.context.fixed)]
        settled: list[list[Pass]] = [self._images.passes] * len(chunk)
        placed: dict[str, int] = {}

        def follow(i: int) -> dict[str, Any]:
            fields = fields_of(chunk, i, read if self.drops else moved)
            chunk.clock.lap("read targets", bool(moved))
            targets = Targets(fields, sizes[i], self.context)
            own = list(self._follow(targets, chunk.keys[i : i + 1], lazy.kinds[i][1]))
            if own:
                settled[i] = _without_waste(_filled(self._images.passes, iter(own)), chunk.keys[i : i + 1], sizes[i])
            sizes[i] = targets.size
            for name in (name for name, kind in targets.kinds.items() if kind == MASK and batch):
                targets.values[name] = targets.values[name].result(partial(place, name, i))
            results = results_of(targets)
            chunk.clock.lap("move targets", bool(moved))
            return results

        def place(name: str, i: int, shape: tuple[int, ...], dtype: Any) -> Any:
            if batch is None or (array := batch.claim(name, shape, dtype)) is None:
                return None
            placed[name] = placed.get(name, 0) + 1
            return array[chunk.slots[i]]

        if self._steps:
            set_fields(chunk, chunk.each(self.name, follow))
        for name in (name for name, count in placed.items() if count == len(chunk)):
            assert batch is not None
            chunk.table[name] = Rows(batch.arrays[name], chunk.slots)
        are_alike = len({size for i, size in enumerate(sizes) if i not in chunk.leaving}) == 1
        own_passes = settled if self._varies else None
        self._images.run_lazy(chunk, lazy, batch if are_alike else None, own_passes, chunk.task.runtime.pool)

    def _follow(self, targets: Targets, key: Any, is_float: bool) -> Iterator[Pass]:
        """Take the targets through the operators, and yield each pass that varies as it is for this sample."""
        for step in self._steps:
            for each in step.passes:
                if each.varies:
                    yield (each := each.settled(int(key[0]), targets.size, targets))
                for move in each.moves(key, targets.size):
                    targets.move(move, not (is_float or step.is_float))
            step.edit(targets)


def _filled(passes: list[Pass], settled: Iterator[Any]) -> list[Pass]:
    """Return the fused passes, with all that varies in them taken from the operators' own settled passes."""
    filled = []
    for each in passes:
        if each.varies and isinstance(each, Window):
            program = each.program.copy()
            for row in each.rules:
                [program[row]] = next(settled).program
            each = each.with_program(program)
        filled.append(next(settled) if each.varies else each)
    return filled


def _without_waste(passes: list[Pass], key: Any, size: Size) -> list[Pass]:
    """If the chain begins with a resize, and then pads and crops, have only the part resized that the crop shows."""
    first, second, *_ = [*passes, None]
    if not (isinstance(first, Window) and first.resizing and not first.casting and isinstance(second, Window)):
        return passes
    if not (second.padding and second.padding.border == CONSTANT and len(second.program) > 1):
        return passes
    [resized] = first.draw(key, np.array([size]))
    [padded] = second.draw(key, resized[None, :, w.LENGTH].copy())
    starts, lengths, before, after, flips = [], [], [], [], []
    for number, axis in enumerate(padded.tolist()):  # crops and flips before the padding have joined the resize
        start = axis[w.START] - axis[w.PAD_BEFORE] - (axis[w.LENGTH] - 1) * (axis[w.STEP] < 0)
        end = min(start + axis[w.LENGTH], axis[w.SOURCE_LENGTH])
        starts.append(max(start, 0))
        lengths.append(end - starts[-1])
        before.append(starts[-1] - start)
        after.append(start + axis[w.LENGTH] - end)
        flips += [instruction(w.FLIP, 0, number, 1)] * (axis[w.STEP] < 0)
    if min(lengths) < 1:
        return passes
    cropped = first.with_program(np.vstack([first.program, instruction(w.CROP_AT, 0, *starts, *lengths)]))
    program = np.array([instruction(w.PAD, 0, *before, *after), *flips], np.float64)
    return [cropped, second.with_program(program), *passes[2:]]
