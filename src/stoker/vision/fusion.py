"""The stage that runs a chain's passes on a chunk, from wherever its images are to wherever they must go."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from stoker.data.chunk import Chunk, Rows
from stoker.data.output.memory import BatchMemory, Pool
from stoker.data.source import value_at
from stoker.errors import DataError, UsageError
from stoker.formats.images.encoded import EncodedImages
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.image import window as w
from stoker.kernels.randomness import derive_each
from stoker.ragged import RaggedColumn
from stoker.vision.fields import Context
from stoker.vision.files import FileImages
from stoker.vision.images import CachedImages, DecodedImages, LazyImages, files_at_once, single_part
from stoker.vision.inputs import MOST_CHANNELS
from stoker.vision.passes import ImageSpec, ImageStack, Pass
from stoker.vision.render import Render
from stoker.vision.sample_checks import GeometricStep, SampleChecks
from stoker.vision.window import Window

_HUGE_SIDE = 1 << 20  # no crop is too large for it
_CHUNK_PIXEL_BYTES = 4 << 20
_FILES_BETWEEN_PASSES = 32  # malloc maps fresh pages for the floats of many more


class FusedStage:
    """Neighbouring image operators as one stage, which works on the field that their context names.

    Arrays of images go through each pass in one call, and files are cropped before they are decoded.
    """

    def __init__(
        self, passes: list[Pass], name: str, context: Context, geometric: list[GeometricStep], is_random: bool
    ) -> None:
        self.passes, self.name, self.checks = passes, name, SampleChecks(passes, name, context, geometric)
        self.context, self._is_random = context, is_random
        self._field = self.replaces = context.image_field
        self._last_specs: list[ImageSpec] | None = None
        self._last_outcome: tuple[Any, list[ImageSpec], Render] | None = None
        self._for_any_size: dict[int, tuple[list[ImageSpec], Render] | None] = {}  # by the number of channels
        self._head, self._tail = _head_and_tail(passes)

    def chunk_size(self, columns: Mapping[str, Any]) -> int | None:
        images = columns.get(self._field)
        if isinstance(images, EncodedImages):
            most = files_at_once(images)
            return most if _all_in_place(self._tail) else most and min(most, _FILES_BETWEEN_PASSES)
        if not _is_stack(images):
            return None
        try:
            specs = _specs(self.passes, ImageSpec.of(images.shape, images.dtype))
        except (DataError, UsageError):
            return None
        return _CHUNK_PIXEL_BYTES // max(int(np.prod(spec.shape)) * spec.dtype.itemsize for spec in specs)

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        others = self.checks.other_fields(chunk)
        column, indices = rows = chunk.table.get(self._field) or self._rows_of_samples(chunk)
        if _is_stack(column):
            stack = ImageStack(column, indices)
            if others:
                self.checks.warn_of_misaligned(chunk, others, [stack.spec[:2]] * len(others))
            self._run_stack(chunk, stack, batch)
            return
        lazy = self.images_of(chunk, rows)
        if isinstance(lazy, CachedImages) and not others and self._run_alike(chunk, lazy, batch):
            return
        if isinstance(lazy, FileImages):
            if lazy.look_like_jpegs and not any(others) and self._run_files(chunk, lazy, batch):
                return
            lazy.measure()
        is_batch = self.context.stack_kind == "batch" and isinstance(lazy, DecodedImages) and lazy.has_frames
        self.checks.warn_of_misaligned(chunk, others, lazy.sizes, is_batch)
        self.run_lazy(chunk, lazy, batch)

    def _rows_of_samples(self, chunk: Chunk) -> Rows:
        return Rows([sample[self._field] for sample in chunk.samples or ()], np.arange(len(chunk)))

    def images_of(self, chunk: Chunk, rows: Rows | None = None) -> LazyImages:
        """Return the chunk's images. Those that are files have not been measured yet."""
        column, indices = rows or chunk.table.get(self._field) or self._rows_of_samples(chunk)
        if isinstance(column, RaggedColumn):
            return CachedImages(column, indices)
        if isinstance(column, EncodedImages) and not column.decoding.is_deep:
            return FileImages(chunk, column, indices.tolist())
        return DecodedImages(chunk.each(self.name, lambda i: self.checks.as_image(value_at(column, indices[i]))))

    def _run_stack(self, chunk: Chunk, images: ImageStack, batch: BatchMemory | None) -> None:
        """Run the passes on images that are rows of one array."""
        try:
            if (known := self._last_specs) is None or known[0] != images.spec:
                known = self._last_specs = _specs(self.passes, images.spec)
        except (DataError, UsageError) as error:
            for i in range(len(chunk)):
                chunk.fail(i, self.name, error)
            return
        out = self._destination(batch, known[-1], chunk.slots)
        _run(self.passes, known, images, chunk.keys, out)
        chunk.table[self._field] = Rows(*out)
        chunk.clock.lap(self.name, len(chunk))

    def _run_alike(self, chunk: Chunk, images: CachedImages, batch: BatchMemory | None) -> bool:
        """Run the passes on cached images, with no Python for each. Returns False unless all become alike, and can."""
        count, channels = len(images.channels), images.channels[0]
        windows = self._head.draw(chunk.keys, images.sizes)
        outcomes = windows[:, :, w.LENGTH :: w.REFUSED - w.LENGTH].tobytes()  # those two fields
        first = outcomes[: len(outcomes) // count]
        if outcomes != first * count or images.channels.count(channels) < count:
            return False
        if (known := self._last_outcome) is None or known[0] != (first, channels):
            try:
                spec = self._head.window_spec(ImageSpec(0, 0, channels, False), windows[0].tolist())
                known = (first, channels), _specs(self._tail, spec), self._head.renderer(channels, False)
            except (DataError, UsageError):
                return False
            self._last_outcome = known
        _, specs, render = known
        out = self._destination(batch, specs[-1], chunk.slots)
        rendered = out if not self._tail or _all_in_place(self._tail) else ImageStack.empty(specs[0], count)
        chunk.task.begin(chunk.name, 0)
        render(images.data, images.places, windows, rendered)
        if self._tail:
            _run(self._tail, specs, rendered, chunk.keys, out)
        chunk.table[self._field] = Rows(*out)
        chunk.clock.lap(self.name, count)
        return True

    def _plan_for_any_size(self, channels: int) -> tuple[list[ImageSpec], Render] | None:
        """Return the passes' specs and the first one's renderer, if they do not depend on an image's size."""
        if self._head.fixes_size:
            with contextlib.suppress(DataError, UsageError):  # `run_lazy` raises it, with a sample's name
                spec = self._head.result(ImageSpec(_HUGE_SIDE, _HUGE_SIDE, channels, False))
                return _specs(self._tail, spec), self._head.renderer(channels, False)
        return None

    def _run_files(self, chunk: Chunk, files: FileImages, batch: BatchMemory | None) -> bool:
        """Run the passes on files whose sizes are not known yet. Returns False unless the chain gives all one size."""
        head, channels = self._head, files.channels
        if channels not in self._for_any_size:
            self._for_any_size[channels] = self._plan_for_any_size(channels)
        if (known := self._for_any_size[channels]) is None:
            return False
        specs, render = known
        out = self._destination(batch, specs[-1], chunk.slots)
        first = out if not self._tail or _all_in_place(self._tail) else ImageStack.empty(specs[0], len(chunk))
        for i in files.render_jpegs(None, head, (specs[0].height, specs[0].width), render, first, self.name):
            if (pixels := files.whole(i)) is not None:
                image, place, _ = single_part(pixels, i)
                window = head.draw(chunk.keys[i : i + 1], np.array([pixels.shape[:2]]))
                try:
                    head.window_spec(specs[0], window[0].tolist())
                except DataError as error:
                    chunk.fail(i, self.name, error)
                    continue
                render(image, place, window, ImageStack(first.array, first.rows[i : i + 1]))
                chunk.clock.lap(self.name, 1)
        if self._tail:
            first.array[first.rows[list(chunk.leaving)]] = 0
            _run(self._tail, specs, first, chunk.keys, out)
            chunk.clock.lap(self.name, 0)
        chunk.table[self._field] = Rows(*out)
        return True

    def _run_frames(self, chunk: Chunk, i: int, array: Any, passes: list[Pass]) -> Any:
        """Run the passes on one clip, whose frames share their draws, or one batch, whose members do not."""
        leading, kind = array.shape[:-3], self.context.stack_kind
        if len(leading) == 1 and kind is None and self._is_random:
            self.context.notices.warn_once(
                "clip",
                f'The "image" has four dimensions before any batch(n), so {self.name} takes it for a video clip, and '
                'gives all its frames the same random draws. If it is one, put vision.Fields(image="clip") before '
                'this step. If it is a batch, put vision.Fields(image="batch") there, and each image gets its own.',
            )
        frames = array.reshape(-1, *array.shape[-3:])
        images, keys = ImageStack(frames, np.arange(len(frames))), np.full(len(frames), chunk.keys[i])
        if len(leading) == 2 or (leading and kind == "batch"):
            keys = derive_each(keys, images.rows // (len(frames) // leading[0]))
        specs = _specs(passes, images.spec)
        out = ImageStack.empty(specs[-1], len(frames))
        _run(passes, specs, images, keys, out)
        chunk.clock.lap(self.name, len(frames))
        return out.array.reshape(*leading, *specs[-1].shape)

    def run_lazy(
        self,
        chunk: Chunk,
        lazy: LazyImages,
        batch: BatchMemory | None,
        settled: Sequence[list[Pass]] | None = None,
        pool: Pool | None = None,
    ) -> None:
        """Run the passes on images of any sizes: draw their windows, then decode and render those that become alike.

        If the passes vary, `settled` has those of each sample. Results that the batch cannot take lie in the `pool`.
        """
        if isinstance(lazy, DecodedImages) and lazy.has_frames:
            own = settled or [self.passes] * len(chunk)
            chunk.set_field(self._field, chunk.each(self.name, lambda i: self._run_frames(chunk, i, lazy[i], own[i])))
            return
        groups: list[tuple[Window, list[Pass], list[int]]] = []
        if settled is None:
            windows = self._head.draw(chunk.keys, lazy.sizes)
            groups += ((self._head, self._tail, members) for members in _groups(chunk, lazy, windows).values())
        else:
            windows = np.zeros((len(chunk), 2, w.FIELDS), np.int64)
            groups += ((*_head_and_tail(own), [i]) for i, own in enumerate(settled) if i not in chunk.leaving)
            for head, _, [i] in groups:
                windows[i] = head.draw(chunk.keys[i : i + 1], lazy.sizes[i : i + 1])[0]
        results: list[Any] = [None] * len(chunk)
        in_batch = 0
        for head, tail, members in groups:
            channels, planar = lazy.kinds[members[0]]
            try:
                spec = head.window_spec(ImageSpec(0, 0, channels, planar), windows[members[0]].tolist())
                specs, render = _specs(tail, spec), head.renderer(channels, planar)
            except (DataError, UsageError) as error:
                for i in members:
                    chunk.fail(i, self.name, error)
                continue
            chosen = slice(None) if len(members) == len(chunk) else members
            out = self._destination(batch, specs[-1], chunk.slots[chosen], pool)
            first = out if _all_in_place(tail) else ImageStack.empty(spec, len(members))
            rows = np.empty(len(chunk), np.int64)
            rows[chosen] = first.rows
            left = members
            if isinstance(lazy, FileImages):
                left = lazy.render_jpegs(members, head, (spec.height, spec.width), render, first, self.name)
            for images, places, some in lazy.pixels(left):
                render(images, places, windows[some], ImageStack(first.array, rows[some]))
                chunk.clock.lap(self.name, len(places))
            if tail:
                first.array[rows[list(chunk.leaving.intersection(members))]] = 0
                _run(tail, specs, first, chunk.keys[chosen], out)
                chunk.clock.lap(self.name, 0)
            in_batch += len(members) if batch and out.array is batch.arrays.get(self._field) else 0
            if len(chunk) in (len(members), in_batch):
                chunk.table[self._field] = Rows(out.array, chunk.slots if in_batch else out.rows)
                return
            for i, row in zip(members, out.rows.tolist(), strict=True):
                results[i] = out.array[row]
        chunk.set_field(self._field, results)

    def _destination(
        self, batch: BatchMemory | None, spec: ImageSpec, slots: Indices, pool: Pool | None = None
    ) -> ImageStack:
        """Return these slots of the batch if it can take such images, or else new memory."""
        if batch and (array := batch.claim(self._field, spec.shape, spec.dtype)) is not None:
            return ImageStack(array, slots)
        return ImageStack((pool or np).empty((len(slots), *spec.shape), spec.dtype), np.arange(len(slots)))


def _head_and_tail(passes: list[Pass]) -> tuple[Window, list[Pass]]:
    """Images that come one by one are first brought together, by a window that does nothing if need be."""
    return (passes[0], passes[1:]) if isinstance(passes[0], Window) else (Window(), passes)


def _groups(chunk: Chunk, lazy: LazyImages, windows: Indices) -> dict[tuple[Any, ...], list[int]]:
    """Group the samples whose images become alike, by their channels, whether they are planar, and their windows."""
    outcomes = zip(lazy.kinds, windows[:, :, w.LENGTH].tolist(), windows[:, 0, w.REFUSED].tolist(), strict=True)
    groups: dict[tuple[Any, ...], list[int]] = {}
    for i, (kind, size, refused) in enumerate(outcomes):
        if i not in chunk.leaving:
            groups.setdefault((*kind, *size, refused), []).append(i)
    return groups


def _is_stack(column: Any) -> TypeGuard[NDArray[Any]]:
    """Whether kernels can take the column as it is. If not, `as_image` converts or refuses each image."""
    if not (isinstance(column, np.ndarray) and column.ndim == 4 and column.flags.c_contiguous and column.size):
        return False
    channels = column.shape[3 if column.dtype == np.uint8 else 1]
    return column.dtype in (np.uint8, np.float32) and channels <= MOST_CHANNELS


def _specs(passes: list[Pass], spec: ImageSpec) -> list[ImageSpec]:
    """Return `spec`, followed by what each pass makes of it."""
    specs = [spec]
    for step in passes:
        specs.append(step.result(specs[-1]))
    return specs


def _run(passes: list[Pass], specs: list[ImageSpec], images: ImageStack, keys: Keys, out: ImageStack) -> None:
    """Run the passes in turn, writing to `out` as early as the remaining ones can work in place."""
    for number, (step, spec) in enumerate(zip(passes, specs[1:], strict=True), 1):
        is_final = number == len(passes) or _all_in_place(passes[number:])
        result = out if is_final else ImageStack.empty(spec, len(keys))
        step.run(images, keys, result)
        images = result


def _all_in_place(passes: list[Pass]) -> bool:
    return all(step.works_in_place for step in passes)
