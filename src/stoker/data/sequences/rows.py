"""Load packed rows. Planning has named their pieces, so a task reads nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.chunk import Chunk, Rows
from stoker.data.output.collate import require_fit
from stoker.data.output.memory import BatchMemory
from stoker.data.sequences.documents import Ordered
from stoker.data.sequences.fields import per_token
from stoker.data.sequences.groups import ranges
from stoker.data.sequences.layout import Layout
from stoker.data.sequences.token_cache import TokenCache
from stoker.data.spec.packing import IDS, LABELS, POSITIONS, SEGMENTS
from stoker.data.spec.sources import Records
from stoker.errors import DataError, StorageError, UsageError
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.randomness import derive_each
from stoker.kernels.rows import COLUMNS, COUNT, FILE, INDEX, LENGTH, OFFSET, SOURCE, START, TARGET, mark_rows

_USUAL_FIELDS = IDS, POSITIONS, SEGMENTS
_NO_FILE = -1  # of a piece that must be made by its document's steps


def changed_size(name: str, planned: Any, found: Any) -> UsageError:
    """Return the error for a sample that is not as it was measured."""
    return UsageError(
        f"{name} had a size of {planned} when the epoch was planned, and now has {found}. Steps before pack and bucket "
        "must give the same sizes each time, so move those that do not after them. Open changed data again."
    )


class Packer:
    """What the rows of one `pack` share. `documents` is the order of `layout.recipe`."""

    def __init__(self, layout: Layout, documents: Ordered) -> None:
        packing, sizes = layout.packing, layout.documents.sizes
        self.length, self.leaves = packing.length, [(leaf.program, leaf.source) for leaf in documents.leaves()]
        self.readers = [each.index and each.index.reader for each in sizes]
        self.has_caches = any(isinstance(each.holder, TokenCache) for each in sizes)
        self.fields = {name: kind for each in sizes for name, kind in each.per_token.items()}
        for name in self.fields.keys() - {LABELS}:
            if not all(name in each.per_token or not each.lengths.any() for each in sizes):
                raise UsageError(
                    f"Only some of these datasets have {name!r} for each token. Add it to all, or remove it."
                )
        named = packing.pad.keys() if isinstance(packing.pad, Mapping) and layout.documents.count else set()
        if unknown := named - {IDS, LABELS, *self.fields}:
            raise UsageError(f"pad names {sorted(unknown)}, but the per-token fields are {[IDS, *self.fields]}.")
        self._packing, self.pads = packing, {name: packing.pad_for(name) for name in (IDS, *self.fields)}
        for name, pad in self.pads.items():
            require_fit(pad, np.dtype(self.fields[name][0] if name in self.fields else np.int64))

    def add_labels_like(self, others: Sequence["Packer"]) -> None:
        """Give these rows labels, which are their tokens, if rows that they are mixed with have labels."""
        if LABELS not in self.fields and any(each.fields.get(LABELS) == ("int64", ()) for each in others):
            self.fields[LABELS], self.pads[LABELS] = ("int64", ()), self._packing.pad_for(LABELS)

    def arrays_in(self, batch: BatchMemory) -> dict[str, Any] | None:
        """Return the batch's array for each field of a row, or None if other samples have given one another shape."""
        if (usual := batch.claim_alike(_USUAL_FIELDS, (self.length,), np.int64)) is None:
            return None
        arrays = dict(zip(_USUAL_FIELDS, usual, strict=True))
        for name, (dtype, shape) in self.fields.items():
            arrays[name] = batch.claim(name, (self.length, *shape), dtype)
            if arrays[name] is None:
                return None
        return arrays

    def plan(self, layout: Layout, rows: Indices, keys: Keys) -> "PlannedRows":
        """Return these rows of the passes with these keys, as a source."""
        found, passes = layout.pieces(rows, keys)
        pieces = np.full((len(passes), COLUMNS), _NO_FILE, np.int64)
        pieces[:, START], pieces[:, COUNT] = found.starts, found.counts
        for number, indices, where in layout.documents.locate(found.documents, passes):
            sizes = layout.documents.sizes[number]
            pieces[where, SOURCE], pieces[where, INDEX], pieces[where, LENGTH] = number, indices, sizes.lengths[indices]
            if (index := sizes.index) is not None and self.readers[number] is not None:
                files, pieces[where, OFFSET] = index.place(indices, found.starts[where])
                pieces[where, FILE] = np.where(np.isin(indices, sizes.bad), _NO_FILE, files) if sizes.bad else files
        edges = found.owners.searchsorted(np.arange(len(rows) + 1))
        return PlannedRows(self, pieces, edges, derive_each(~passes, found.documents))


class PlannedRows(Records):
    """Some rows: row r has the pieces from `edges[r]` on. The pieces of one document share their random key."""

    names_itself = True

    def __init__(self, packer: Packer, pieces: Indices, edges: Indices, keys: Keys) -> None:
        self._packer, self._pieces, self._edges, self._keys = packer, pieces, edges, keys
        self._are_in_files = bool(pieces[:, FILE].min() >= 0)
        self.record_bytes = packer.length * 8 * (3 + len(packer.fields))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def name(self, index: int) -> str:
        number, document = self._pieces[self._edges[index], [SOURCE, INDEX]].tolist()
        program, source = self._packer.leaves[number]
        return f"the row that begins with {source.name(document)}{'' if source.names_itself else program.part}"

    def load(self, chunk: Chunk) -> None:
        self.load_into(chunk, None)

    def load_into(self, chunk: Chunk, batch: BatchMemory | None) -> bool:
        packer, slots = self._packer, chunk.slots
        if batch is None or (out := packer.arrays_in(batch)) is None:
            out, slots = packer.arrays_in(BatchMemory(len(chunk), chunk.task.runtime.pool)), np.arange(len(chunk))
        assert out is not None
        try:
            self._fill(chunk, self._pieces, self._are_in_files, out, slots)
        except StorageError:
            if not packer.has_caches:
                raise
            pieces = self._pieces.copy()  # the cache was deleted, or is on another machine
            pieces[:, FILE] = _NO_FILE
            self._fill(chunk, pieces, False, out, slots)
        chunk.table = {name: Rows(array, slots) for name, array in out.items()}
        chunk.clock.lap("pack", len(slots))
        return batch is not None and slots is chunk.slots and not chunk.failures

    def _fill(self, chunk: Chunk, pieces: Indices, are_in_files: bool, out: dict[str, Any], slots: Indices) -> None:
        packer, made = self._packer, dict[int, Any]()
        if not are_in_files:
            chosen, rows = ranges(self._edges[chunk.indices], self._edges[chunk.indices + 1])
            made = self._documents(chunk, pieces[chosen], self._keys[chosen], rows)
            pieces = pieces.copy()
            pieces[chosen[[n for n, arrays in made.items() if arrays is None]], COUNT] = 0
        pad = int(packer.pads[IDS])
        placed = mark_rows(pieces, self._edges, chunk.indices, slots, pad, out[IDS], out[POSITIONS], out[SEGMENTS])
        if are_in_files and len(packer.leaves) == 1 and not packer.fields and (reader := packer.readers[0]):
            reader.read(placed, out[IDS].reshape(-1))
            return
        for name in packer.fields:
            out[name][slots] = packer.pads[name]
        flat = {name: out[name].reshape(-1, *out[name].shape[2:]) for name in packer.pads}
        in_files = placed[placed[:, FILE] >= 0]
        for number in set(in_files[:, SOURCE].tolist()):
            packer.readers[number].read(in_files[in_files[:, SOURCE] == number], flat[IDS])
        for n, (start, count, target) in enumerate(placed[:, [START, COUNT, TARGET]].tolist()):
            arrays = made.get(n) or {}
            for name, values in flat.items():
                if name in arrays:
                    values[target : target + count] = arrays[name][start : start + count]
                elif name == LABELS:  # a source without labels is learnt whole
                    values[target : target + count] = flat[IDS][target : target + count]

    def _documents(self, chunk: Chunk, pieces: Indices, keys: Keys, rows: Indices) -> dict[int, Any]:
        """Run the steps of the pieces that lie in no file, once for each document. A bad one gives None."""
        made: dict[int, Any] = {}
        for number in sorted(set(pieces[pieces[:, FILE] < 0, SOURCE].tolist())):
            wanted = np.flatnonzero((pieces[:, FILE] < 0) & (pieces[:, SOURCE] == number))
            _, firsts, same = np.unique(keys[wanted], return_index=True, return_inverse=True)
            own = wanted[firsts]
            documents = self._run(number, pieces[own], keys[own], rows[own], chunk)
            made |= dict(zip(wanted.tolist(), (documents[slot] for slot in same.tolist()), strict=True))
        return made

    def _run(self, number: int, pieces: Indices, keys: Keys, rows: Indices, chunk: Chunk) -> Sequence[Any]:
        program, source = self._packer.leaves[number]
        indices = pieces[:, INDEX].copy()
        inner = program.run(Chunk(source, indices, keys, np.arange(len(keys)), chunk.task), None)
        samples = inner.whole_samples()
        arrays = inner.each("pack", lambda i: self._checked(per_token(samples[i])))
        documents: list[Any] = [None] * len(keys)
        for slot, each in zip(inner.slots.tolist(), arrays, strict=True):
            documents[slot] = each
        failed = {failure.slot for failure in inner.failures}
        for slot, each in enumerate(documents):
            if slot not in failed and (found := len(each[IDS]) if each else 0) != pieces[slot, LENGTH]:
                raise changed_size(source.name(int(indices[slot])), pieces[slot, LENGTH], found)
        for failure in inner.failures:  # its row stays, with padding in its place
            failure.slot = int(chunk.slots[rows[failure.slot]])
        chunk.failures += inner.failures
        return documents

    def _checked(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        for name, (_, shape) in self._packer.fields.items():
            if arrays[name].shape[1:] != shape if name in arrays else name != LABELS:
                raise DataError(f"its {name!r} does not have a value of the shape {shape} for each token. Mend it.")
        return arrays
