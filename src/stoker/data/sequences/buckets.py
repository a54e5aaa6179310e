"""Load the samples of a bucket. Their own steps run as ever, and are followed by a check of what was planned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.data.chunk import Chunk
from stoker.data.output.memory import BatchMemory
from stoker.data.run.program import Program
from stoker.data.sequences.fields import fields_of, numbers_in, size_of, value_in
from stoker.data.sequences.rows import changed_size
from stoker.data.source import Source
from stoker.data.spec.packing import IDS, LABELS, MASK, Packing
from stoker.kernels.array_types import Indices


def pads_of(packing: Packing, field: Any) -> dict[Any, float]:
    """Return what each field of a bucket is filled up with. `collate` says what the keys are."""
    pad = packing.pad
    if field == IDS:
        pads = {None: 0, "": packing.pad_for(IDS), IDS: packing.pad_for(IDS), LABELS: packing.pad_for(LABELS)}
    else:
        pads = dict.fromkeys((None, field), 0 if isinstance(pad, Mapping) else pad)
    return {**pads, **pad} if isinstance(pad, Mapping) else pads


def stretch_of(sample: Any, field: Any, start: int, count: int) -> Any:
    """Return the sample with only this stretch of the field, and of the others that are as long."""
    fields = fields_of(sample)
    if (length := len(fields[field])) == count:
        return sample
    cut = {
        name: value[start : start + count] if (a := numbers_in(value)) is not None and len(a) == length else value
        for name, value in fields.items()
    }
    if isinstance(sample, Mapping):
        return cut
    return cut[IDS] if field == IDS else tuple(cut.values())


def with_mask(sample: Any) -> Any:
    """Return a sample of tokens with an `attention_mask`, by which the padding is told from them."""
    if not isinstance(sample, Mapping) or MASK in sample:
        return sample
    return {**sample, MASK: np.ones(len(sample[IDS]), np.int64)}


@dataclass
class Bucketed:
    """Stands in for a program. `planned` has, by a sample's key, its length and breadth, and the stretch to keep."""

    program: Program
    field: Any
    planned: dict[int, list[int]]

    def chunk_size(self, source: Source, count: int, parts: int) -> int:
        return self.program.chunk_size(source, count, parts)

    def uncached(self, indices: Indices) -> Indices:
        return self.program.uncached(indices)

    def run(self, chunk: Chunk, batch: BatchMemory | None) -> Chunk:
        field, indices = self.field, dict(zip(chunk.slots.tolist(), chunk.indices.tolist(), strict=True))
        self.program.run(chunk, batch)
        sizes = chunk.each("bucket", lambda i: size_of(value_in(chunk, i, field), field))
        for slot in indices.keys() - {*chunk.slots.tolist(), *(failure.slot for failure in chunk.failures)}:
            raise changed_size(chunk.source.name(indices[slot]), "above 0", "none, since a filter drops it")
        for i, (size, key) in enumerate(zip(sizes, chunk.keys.tolist(), strict=True)):
            if size is not None and list(size) != (planned := self.planned[key][:2]):
                raise changed_size(chunk.name(i), *(f"{n} x {m}".removesuffix(" x 1") for n, m in (planned, size)))
        chunk.sweep()
        stretches = [self.planned[key] for key in chunk.keys.tolist()]
        if any(count < length for length, _, _, count in stretches):
            pairs = zip(chunk.whole_samples(), stretches, strict=True)
            chunk.samples = [stretch_of(sample, field, *planned[2:]) for sample, planned in pairs]
        samples = chunk.samples or [{}] * len(chunk)
        if field == IDS and MASK not in chunk.table and all(isinstance(sample, Mapping) for sample in samples):
            pairs = zip(samples, stretches, strict=True)
            chunk.set_field(MASK, [sample.get(MASK, np.ones(planned[3], np.int64)) for sample, planned in pairs])
        return chunk
