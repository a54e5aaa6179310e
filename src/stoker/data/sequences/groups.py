"""Arrange one group of documents in units: packed rows, or batches of like length. It needs only their sizes."""

from typing import NamedTuple

import numpy as np

from stoker.data.spec.packing import Packing
from stoker.kernels import packing as kernels
from stoker.kernels import randomness
from stoker.kernels.array_types import Indices


class Pieces(NamedTuple):
    """Stretches of documents: the owner of each, its document, its first token there, and its number of tokens."""

    owners: Indices
    documents: Indices
    starts: Indices
    counts: Indices

    def take(self, chosen: Indices) -> "Pieces":
        return Pieces(*(column[chosen] for column in self))


def ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return all the numbers of these ranges, one range after another, and the range that each belongs to."""
    counts = stops - starts
    owners = np.arange(len(counts)).repeat(counts)
    return np.arange(len(owners)) + (stops - counts.cumsum())[owners], owners


def permutation(positions: Indices, key: int, count: int, block: int = 1) -> Indices:
    """Return what a keyed permutation of range(count) has at these positions."""
    return randomness.shuffle(positions, np.full(len(positions), key, np.uint64), 0, count, block)


def kept_lengths(lengths: Indices, breadths: Indices | None, packing: Packing) -> Indices:
    """Return how much is kept of each document."""
    if packing.long == "drop":
        return np.where((lengths if breadths is None else lengths * breadths) > packing.length, 0, lengths)
    return np.minimum(lengths, packing.length) if packing.long == "cut" else lengths


def _split(lengths: Indices, length: int) -> Pieces:
    """Return the pieces of documents that are split every `length` tokens. They have no owners yet."""
    numbers, documents = ranges(np.zeros_like(lengths), -(-lengths // length))
    return Pieces(numbers, documents, numbers * length, np.minimum(lengths[documents] - numbers * length, length))


def count_units(lengths: Indices, breadths: Indices | None, packing: Packing) -> int:
    """Return how many units `arrange` makes of these documents, in any order. For "concat" it counts tokens."""
    if packing.strategy == "concat":
        return int(lengths.sum())
    if packing.strategy == "best_fit":
        return int(kernels.count_best_fit(kernels.count_pieces(lengths, packing.length)))
    if breadths is not None:
        return int(arrange(lengths, breadths, packing, None).owners.max(initial=-1)) + 1
    counts = kernels.count_pieces(lengths, min(packing.length, int(lengths.max(initial=1))))
    falling = np.flatnonzero(counts[1:] > 0)[::-1] + 1
    return len(kernels.bucket_starts(falling, np.ones_like(falling), counts[falling], packing.length))


def arrange(lengths: Indices, breadths: Indices | None, packing: Packing, key: int | None) -> Pieces:
    """Return the pieces in the order of their units, which own them. Without a key, units follow their first pieces."""
    pieces = _split(lengths, packing.length)
    if not len(pieces.counts):
        return pieces
    wide = np.ones_like(pieces.counts) if breadths is None else breadths[pieces.documents]
    falling = np.lexsort((-wide, -pieces.counts))
    sizes = pieces.counts[falling]
    if packing.is_bucket:
        starts = kernels.bucket_starts(sizes, wide[falling], np.ones_like(sizes), packing.length)
        units = np.arange(len(starts)).repeat(np.diff(starts, append=len(sizes)))
    else:
        units = kernels.best_fit(sizes, packing.length)
    count = int(units.max()) + 1
    if key is not None and not packing.is_bucket:
        kernels.exchange(sizes, units, count, packing.length, key >> 1)
    pieces.owners[falling] = units
    if key is None:
        places = np.unique(pieces.owners, return_index=True)[1].argsort().argsort()
    else:
        places = permutation(np.arange(count), key, count)
    pieces = pieces._replace(owners=places[pieces.owners])
    return pieces.take(np.argsort(pieces.owners, kind="stable"))
