"""The outlines of objects, as polygons or run lengths, which stay so until their masks are needed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.kernels.array_types import Bytes, Indices
from stoker.kernels.targets.outlines import draw_outlines

_MOST_DIGITS = 7  # of five bits each


@dataclass(frozen=True)
class Outlines:
    """The objects of one image, not yet drawn. The first three fields are as `draw_outlines` takes them."""

    numbers: NDArray[np.int32]
    edges: Indices
    objects: Indices
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.objects), *self.size

    def drawn(self, chosen: Indices, rows: Indices, columns: Indices) -> Bytes:
        """Return a mask for each chosen object, of the pixels that the lookups name. Padding is 0."""
        out = np.zeros((len(chosen), len(rows), len(columns)), np.uint8)
        if len(chosen):
            draw_outlines(self.numbers, self.edges, self.objects[chosen], self.size, rows, columns, out)
        return out


@dataclass(frozen=True)
class OutlineColumn:
    """A column of instance masks. Image i has the objects from `starts[i]` to `starts[i + 1]`."""

    numbers: NDArray[np.int32]
    edges: Indices
    objects: Indices
    starts: Indices
    sizes: Indices

    def __len__(self) -> int:
        return len(self.sizes)

    def undrawn(self, index: int) -> Outlines:
        """Return one image's outlines, for operators that draw them only where they end up."""
        height, width = self.sizes[index].tolist()
        objects = self.objects[self.starts[index] : self.starts[index + 1]]
        return Outlines(self.numbers, self.edges, objects, (height, width))

    def __getitem__(self, index: int) -> Bytes:
        outlines = self.undrawn(index)
        return outlines.drawn(*map(np.arange, outlines.shape))


def run_lengths(counts: Any) -> Indices:
    """Return the run lengths in COCO's `counts`: a list of them, or their compressed text."""
    if not isinstance(counts, str):
        runs = np.asarray(counts)
        if runs.ndim != 1 or runs.dtype.kind not in "iuf" or (runs % 1).any():
            raise DataError("its run lengths are no list of whole numbers")
        return runs.astype(np.int64)
    # Each character is 48 plus five bits of a number, lowest first, plus 32 if more follow. The last bit is its sign.
    digits = np.frombuffer(counts.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if not len(ends) or ends[-1] < len(digits) or (digits >> 6).any() or lengths.max() > _MOST_DIGITS:
        raise DataError("its compressed run lengths are damaged")
    starts = ends - lengths
    runs = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - np.repeat(starts, lengths)), starts)
    runs -= (digits[ends - 1] >> 4 & 1) << 5 * lengths
    # From the fourth on, a number is the difference from the one two before it.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return np.asarray(runs)


def runs_of(plane: NDArray[np.bool_]) -> Indices:
    """Return the run lengths of a mask, down its columns and beginning with the background."""
    changes = np.flatnonzero(np.diff(plane.T.reshape(-1), prepend=False))
    return np.diff(changes, prepend=0, append=plane.size)
