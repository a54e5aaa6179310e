"""`Mosaic`: four images in one, with the targets of all."""

from collections.abc import Mapping, Sequence
from itertools import chain as chained
from typing import Any, Self

import numpy as np

from stoker.conventions import BOXES, IMAGE, MASK
from stoker.data.chunk import Chunk, Stage
from stoker.data.output.memory import BatchMemory
from stoker.data.plan.order import Samples
from stoker.data.spec.recipe import Map, Operator, Recipe
from stoker.errors import DataError, UsageError
from stoker.kernels.image import window as w
from stoker.kernels.keys import derive_key
from stoker.kernels.randomness import derive_each
from stoker.vision import arguments
from stoker.vision.fields import Context, InContext
from stoker.vision.ops.base import ImageOperator
from stoker.vision.ops.detection.draws import uniforms
from stoker.vision.ops.detection.sizing import ScaleJitter
from stoker.vision.passes import ImageSpec, Size
from stoker.vision.render import Padding
from stoker.vision.targets.parts import keys_within, rebatched, run_on, unbatched
from stoker.vision.targets.rasters import Region
from stoker.vision.targets.sample import Targets, row_count
from stoker.vision.targets.stage import results_of
from stoker.vision.window import Chain

_TILES, _MOST_BAD_PARTNERS = 4, 100
_ANY_KEY = np.zeros(1, np.uint64)


class Mosaic(InContext, Operator):
    """Join the sample and three others, drawn at random, around a random point. Objects that are cut off are dropped.

    The others come from the whole dataset, through the steps so far. After `batch` they come from the batch instead,
    which also works for a stream. Fields that are no targets stay those of the sample itself.

    Args:
        size: `(height, width)` of the result, or one number for both.
        p: The probability of a mosaic. Otherwise the sample lies alone in the middle.
        scale_range: Each image is resized to fit `size`, times a factor from this range.
        fill: The value where no image lies: one number, or one for each channel.
        mask_fill: As for `RandomCrop`.
    """

    _is_random = _moves_targets = _reads_other_samples = True
    _context: Context
    _fit: Map  # the step that resizes one image
    _partners: Recipe | None  # None after `batch`

    def __init__(
        self,
        size: int | Sequence[int] = 640,
        p: float = 1.0,
        scale_range: Sequence[float] = (0.5, 1.0),
        fill: float | Sequence[float] = 114,
        *,
        mask_fill: float | None = None,
    ) -> None:
        self._size, self._fill = arguments.size_pair(size), arguments.fill_values(fill)
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)
        self._jitter, self._mask_fill = ScaleJitter(self._size[::-1], scale_range), arguments.mask_fill_value(mask_fill)

    def _after(self, recipe: Recipe) -> Self:
        placed = super()._after(recipe)
        is_batch = placed._context.stack_kind == "batch"
        if placed._context.views:
            raise UsageError("Mosaic takes one image from each sample. Put it before Views.")
        if min(self._size) < 2:
            raise UsageError(f"Mosaic needs a size of at least 2, not {self._size}.")
        if recipe.is_stream and not is_batch:
            raise UsageError(
                "Mosaic draws other samples by their index, and a filtered or iterable dataset has none. Put it before "
                "filter, or after batch(n)."
            )
        jitter = self._jitter._after(recipe)
        jitter._context = placed._context.within_batch() if is_batch else placed._context
        placed._fit = Map(jitter, False, recipe.next_salt())
        placed._partners = None if is_batch else recipe.then(placed._fit)
        return placed

    @staticmethod
    def _fuse(chain: Sequence[tuple["Mosaic", int]]) -> Stage:
        return _Mosaics([_Joining(*pair) for pair in chain])

    def __repr__(self) -> str:
        return f"Mosaic(size={self._size}, p={self._probability}, scale_range={self._jitter._range}, fill={self._fill})"


class _Mosaics:
    """The stage of neighbouring mosaics."""

    def __init__(self, steps: list["_Joining"]) -> None:
        self._steps = steps

    def chunk_size(self, columns: Mapping[str, Any]) -> None:
        return None

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        for step in self._steps:
            if len(chunk):
                step.run(chunk)
                chunk.sweep()


class _Joining:
    """The work of one `Mosaic`."""

    def __init__(self, mosaic: Mosaic, salt: int) -> None:
        self._mosaic, self._salt, self._context = mosaic, salt, mosaic._context
        assert isinstance(mosaic._fit.function, ImageOperator)
        self._fit = ImageOperator._fuse([(mosaic._fit.function, mosaic._fit.salt)])
        self._partners = None if mosaic._partners is None else Samples(mosaic._partners, (), fuse=True)

    def run(self, chunk: Chunk) -> None:
        """Replace each sample, or each sample of each batch, by its mosaic."""
        if self._partners is not None:
            self._fit(chunk, None)
            chunk.sweep()
        samples = chunk.whole_samples()
        join = self._from_batch if self._partners is None else self._from_dataset
        chunk.samples = chunk.each("Mosaic", lambda i: join(samples[i], chunk, i))
        chunk.clock.lap("Mosaic", len(chunk))

    def _plan(self, key: int) -> tuple[int, Any]:
        """Return the key of a sample's partners, and its draws. Those are empty if it gets no mosaic."""
        key = derive_key(key, self._salt, 1)  # its resize has the draw before
        draws = uniforms(key, 4)
        return derive_key(key, -2), draws[1:] if draws[0] < self._mosaic._probability else ()

    def _from_dataset(self, sample: Any, chunk: Chunk, i: int) -> dict[str, Any]:
        assert self._partners is not None
        (key, draws), tiles, slot = self._plan(int(chunk.keys[i])), [sample], np.zeros(1, np.int64)
        for attempt in range(_TILES + _MOST_BAD_PARTNERS):
            if len(tiles) == (_TILES if len(draws) else 1):
                return self._joined(tiles, draws)
            keys, position = np.array([derive_key(key, attempt)], np.uint64), derive_key(key, attempt, -2)
            [(program, source, indices, _)] = self._partners.locate(
                slot + position % self._partners.length, ~keys, slot
            )
            partner = program.run(Chunk(source, indices, keys, slot, chunk.task), None)
            if partner.failures and not chunk.task.runtime.skip:  # or else it is reported when its own turn comes
                [failure] = partner.failures
                raise DataError(f"Mosaic joins it with {failure.sample}: {failure.problem}") from failure.cause
            tiles += partner.whole_samples()
        raise DataError("Mosaic found no sound samples to join it with. Repair or remove the bad ones.")

    def _from_batch(self, batch: Any, chunk: Chunk, i: int) -> dict[str, Any]:
        samples = unbatched(batch, self._context)
        keys = keys_within(chunk, i, len(samples))
        fitted, results = run_on(self._fit, samples, keys, chunk), []
        for own, (key, draws) in zip(fitted, map(self._plan, keys.tolist()), strict=True):
            others = derive_each(np.full(_TILES - 1, key, np.uint64), np.arange(_TILES - 1)) % len(fitted)
            results.append(self._joined([own, *(fitted[n] for n in others.tolist() if len(draws))], draws))
        return rebatched(batch, results, self._context)

    def _joined(self, tiles: list[Any], draws: Any) -> dict[str, Any]:
        """Return the first sample with the pixels and the targets of all."""
        field, size = self._context.image_field, self._mosaic._size
        first = tiles[0][field]
        spec = ImageSpec.of(first.shape, first.dtype)._replace(height=size[0], width=size[1])
        if first.ndim != 3:
            raise UsageError("Mosaic takes one image from each sample, not a clip.")
        canvas = np.empty(spec.shape, spec.dtype)
        fill = arguments.fill_for(self._mosaic._fill, spec.channels, spec.planar)
        _rows_first(canvas)[...] = np.tile(fill, (size[1], 1))
        parts = []
        for number, tile in enumerate(tiles):
            pixels = _rows_first(tile[field])
            source, region = _placement(pixels.shape[:2], size, number, draws)
            _rows_first(canvas)[region] = pixels[source]
            targets = Targets({name: tile[name] for name in tile if name != field}, pixels.shape[:2], self._context)
            for step in self._passes(source, region):
                for move in step.moves(_ANY_KEY, targets.size):
                    targets.move(move, not spec.planar)
            parts.append((targets, region))
        return {**tiles[0], **_merged(parts), field: canvas}

    def _passes(self, source: Region, region: Region) -> list[Any]:
        """Return the crop to `source`, and the padding that puts it at `region`, for targets to follow."""
        crop, pad, (rows, columns), (height, width) = Chain(), Chain(), region, self._mosaic._size
        crop.select(
            w.CROP_AT, 0, source[0].start, source[1].start, rows.stop - rows.start, columns.stop - columns.start
        )
        margins = rows.start, columns.start, height - rows.stop, width - columns.stop
        pad.pad(Padding(fill=self._mosaic._fill), self._mosaic._mask_fill, w.PAD, *margins)
        return [*crop.passes, *pad.passes]


def _rows_first(image: Any) -> Any:
    return image if image.dtype == np.uint8 else np.moveaxis(image, 0, -1)


def _placement(own: Size, size: Size, number: int, draws: Any) -> tuple[Region, Region]:
    """Return the part of a tile that shows, and where. Each has a corner at a point in the canvas's middle half."""
    shown, places = [], []
    for axis, (length, side) in enumerate(zip(own, size, strict=True)):
        start = (side - length) // 2
        if len(draws):
            is_after = (number + int(draws[2] * _TILES)) % _TILES >> axis & 1
            centre = min(max(1, int(side * (0.25 + draws[axis] / 2))), side - 1)
            start = centre if is_after else centre - length
        places.append(slice(max(start, 0), min(start + length, side)))
        shown.append(slice(places[-1].start - start, places[-1].stop - start))
    return (shown[0], shown[1]), (places[0], places[1])


def _merged(parts: list[tuple[Targets, Region]]) -> dict[str, Any]:
    """Return the targets of tiles that have been moved to their regions, as those of one image."""
    tiles, first = [targets for targets, _ in parts], parts[0][0]
    if any(each.kinds != first.kinds for each in tiles):
        raise DataError(f"Mosaic joins samples with different targets: {[list(each.kinds) for each in tiles]}.")
    names, *_ = [each.object_fields("Mosaic") for each in tiles]
    if names:
        fitting = [each.undeclared(row_count(each.values[names[0]]) or 0) for each in tiles]
        for name in (name for name in fitting[0] if all(name in own for own in fitting)):
            names.append(name)
            for each in tiles:
                each.adopt(name, "Mosaic")
    for each in tiles if first.first(BOXES) else ():
        boxes = each.boxes("Mosaic")
        each.keep((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]), "Mosaic", may_guess=False)
    for name in (name for name, kind in first.kinds.items() if kind in (MASK, IMAGE)):
        for targets, region in parts[1:]:
            first.values[name].paste(targets.values[name], region)
    merged = results_of(first)
    others = [results_of(each, names) for each in tiles[1:]]
    for name in names:
        rows = [each[name] for each in (merged, *others) if len(each[name])] or [merged[name]]
        merged[name] = list(chained(*rows)) if isinstance(rows[0], list) else np.concatenate(rows)
    return merged
