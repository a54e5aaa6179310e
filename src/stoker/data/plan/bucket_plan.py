"""Plan the batches of `bucket`. A position is a whole batch, and each step deals one to every rank."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from stoker.data.plan.indexed_plan import IndexedPlan, sample_keys
from stoker.data.plan.order import Samples, layout_of
from stoker.data.plan.ranks import RankShare
from stoker.data.run.batching import Work
from stoker.data.run.program import Program
from stoker.data.sequences.buckets import Bucketed, pads_of
from stoker.data.spec.recipe import Packed, Recipe
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.randomness import derive_each


class BucketPlan(IndexedPlan):
    """One rank's buckets. The cursor counts those of all ranks, so their sequence is the same for any world size."""

    def __init__(self, recipe: Recipe, packed: Packed, shard: RankShare, fuse: bool) -> None:
        super().__init__(recipe, shard, fuse)
        assert self._batch is not None
        layout = layout_of(packed)
        self._packed, self._leaves = packed, [leaf[:2] for leaf in Samples(layout.recipe, (), fuse).leaves()]
        self._stride, self._has_one_source = shard.world_size, False
        self._batch = replace(self._batch, pad=pads_of(packed.packing, layout.documents.field))

    def _works(self, positions: Indices, order_keys: Keys, keys: Keys) -> list[Work]:
        layout = layout_of(self._packed)
        documents, (pieces, passes) = layout.documents, layout.pieces(positions, order_keys)
        keys, works = derive_each(sample_keys(passes, pieces.documents), pieces.starts), []
        for number, indices, where in documents.locate(pieces.documents, passes):
            sizes, (own, source), slots = documents.sizes[number], self._leaves[number], np.arange(len(keys))[where]
            breadths = np.ones_like(indices) if sizes.breadths is None else sizes.breadths[indices]
            planned = np.stack(
                [sizes.lengths[indices], breadths, pieces.starts[slots], pieces.counts[slots]], 1
            ).tolist()
            program = Bucketed(own, documents.field, dict(zip(keys[slots].tolist(), planned, strict=True)))
            works.append(Work(cast(Program, program), source, indices, keys[slots], slots))
        return works

    def _spares(self, key: int, last: int) -> Iterator[Work]:
        """Yield the samples of the next bucket. Those of several might not fit together."""
        positions, keys = np.array([(last + 1) % self._samples.length]), np.full(1, key, np.uint64)
        for work in self._works(positions, keys, keys):
            for i in range(len(work.slots)):
                yield work._replace(indices=work.indices[i : i + 1], keys=work.keys[i : i + 1])
