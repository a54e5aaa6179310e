"""Pack and bucket data whose length is unknown. Nothing is planned ahead, so resuming reads the stream again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import Failure
from stoker.data.output.collate import collate
from stoker.data.sequences.buckets import pads_of, stretch_of, with_mask
from stoker.data.sequences.fields import field_to_bucket, per_token, size_of, value_of
from stoker.data.sequences.groups import arrange, kept_lengths
from stoker.data.spec.packing import IDS, POSITIONS, SEGMENTS, Memo, Packing
from stoker.data.spec.recipe import Batch, Recipe
from stoker.data.spec.steps import (
    Pairs,
    Stream,
    StreamPass,
    StreamStep,
    batched,
    cursor_list,
    cursor_number,
    require_reached,
)
from stoker.errors import DataError, UsageError, warn
from stoker.kernels.keys import derive_key

_WINDOW = 4096


@dataclass(frozen=True, eq=False)
class PackStream(StreamStep):
    """Makes rows or buckets of a stream's documents.

    The cursor is [the cursor before a document, how many of its tokens have been given] for "concat", and otherwise
    [the cursor before a window of documents, how many of its units have been given].
    """

    packing: Packing
    long_ones: Memo = field(default_factory=Memo)  # a set of the names of the documents that were too long
    needs_values = True

    def order_text(self, is_stream: bool) -> str:
        return self.packing.order_text()

    def check_cursor(self, stream: Stream, cursor: Any) -> None:
        start, done = cursor_list(cursor, 2)
        cursor_number(done)
        if start is not None:
            stream.check_cursor(start)

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        start, done = cursor or (None, 0)
        documents = self._checked(stream.read(key, start, run), run)
        if self.packing.strategy == "concat":
            return self._concatenated(documents, start, done)
        return self._arranged(documents, start, done, run)

    def _checked(self, pairs: Pairs, run: StreamPass) -> Pairs:
        """Leave out the bad documents. Those for rows become their per-token fields."""
        for item, after in pairs:
            try:
                if self.packing.is_bucket and self.packing.field is not None:
                    size_of(value_of(item.value, self.packing.field), self.packing.field)
                checked = item if self.packing.is_bucket else item._replace(value=per_token(item.value))
            except DataError as error:
                failure = Failure(0, item.name, str(error), error)
                if not run.dispatcher.runtime.skip:
                    raise failure.error() from error
                run.failures.append(failure)
            else:
                yield checked, after

    def _kept(self, items: Sequence[Any], field: Any) -> tuple[Any, Any]:
        """Return the kept lengths and the breadths of these documents, and note those that are too long."""
        lengths, wide = np.array([size_of(value_of(item.value, field), field) for item in items], np.int64).T.copy()
        packing, breadths = self.packing, wide if field == IMAGE else None
        long = [items[i].name for i in np.flatnonzero(lengths * wide > packing.length).tolist()]
        if long and (packing.long is None or (breadths is not None and packing.long != "drop")):
            problem = f"{long[0]} is larger than the {packing.length:,} of a whole bucket"
            if field != IDS:
                raise UsageError(f'{problem}. Raise max_tokens, or pass long="drop".')
            if not self.long_ones.get(set):
                warn(f'{problem}, so it is split, as are any like it. Pass long="split", "cut" or "drop".')
        self.long_ones.get(set[int]).update(map(hash, long))
        return kept_lengths(lengths, breadths, packing), breadths

    def _concatenated(self, documents: Pairs, before: Any, done: int) -> Pairs:
        pieces, room = list[tuple[Any, int, int]](), self.packing.length
        for item, after in documents:
            length = int(self._kept([item], IDS)[0][0])
            require_reached(done, length, item.name)
            while done < length:
                pieces.append((item, done, taken := min(room, length - done)))
                done, room = done + taken, room - taken
                if not room:
                    yield self._row(pieces), [before, done]
                    pieces, room = [], self.packing.length
            before, done = after, 0
        if pieces:
            yield self._row(pieces), [before, 0]

    def _arranged(self, documents: Pairs, start: Any, done: int, run: StreamPass) -> Pairs:
        packing = self.packing
        for window in batched(documents, _WINDOW):
            items = [item for item, _ in window]
            field = field_to_bucket([item.value for item in items[:32]]) if packing.field is None else packing.field
            found = arrange(*self._kept(items, field), packing, None)
            pieces = [(items[n], first, taken) for _, n, first, taken in np.array(found).T.tolist()]
            edges = np.flatnonzero(np.diff(found.owners, prepend=-1, append=-1)).tolist()
            require_reached(done, max(0, len(edges) - 1), "a window of documents")
            for number, (first, stop) in enumerate(pairwise(edges[done:]), done + 1):
                own = pieces[first:stop]
                yield self._bucket(own, field, run) if packing.is_bucket else self._row(own), [start, number]
            start, done = window[-1][1], 0

    def _row(self, pieces: Sequence[tuple[Any, int, int]]) -> Any:
        length, (first, offset, _) = self.packing.length, pieces[0]
        row: dict[str, Any] = {
            IDS: None,
            POSITIONS: np.zeros(length, np.int64),
            SEGMENTS: np.zeros(length, np.int64),
        } | {
            name: np.full((length, *values.shape[1:]), self.packing.pad_for(name), values.dtype)
            for name, values in first.value.items()
        }
        at = 0
        for segment, (item, start, taken) in enumerate(pieces, 1):
            if item.value.keys() != first.value.keys():
                raise DataError(
                    f"The per-token fields of {item.name} are {list(item.value)}, and those of {first.name} are "
                    f"{list(first.value)}. Make them alike in a map before pack."
                )
            stretches = {name: values[start : start + taken] for name, values in item.value.items()}
            stretches |= {POSITIONS: np.arange(taken), SEGMENTS: segment}
            for name, values in stretches.items():
                row[name][at : at + taken] = values
            at += taken
        return first._replace(
            value=row, key=derive_key(first.key, -8, offset), name=f"the row that begins with {first.name}"
        )

    def _bucket(self, pieces: Sequence[tuple[Any, int, int]], field: Any, run: StreamPass) -> Any:
        samples = [stretch_of(item.value, field, start, taken) for item, start, taken in pieces]
        samples = list(map(with_mask, samples)) if field == IDS else samples
        pad = pads_of(self.packing, field)
        first, offset, _ = pieces[0]
        value = collate(samples, lambda i: pieces[i][0].name, run.dispatcher.runtime.pool, pad)
        return first._replace(value=value, key=derive_key(first.key, -8, offset))

    def describe(self) -> str:
        """Return a sentence for `Loader.explain`."""
        fate = {"cut": "cut", "drop": "dropped"}.get(self.packing.long or "", "split")
        seen = len(self.long_ones.get(set))
        return f"Of the stream so far, {seen:,} documents were over {self.packing.length:,} long, and {fate}."


def packed_as_stream(documents: Recipe, packing: Packing) -> Recipe:
    """Return the recipe that packs or buckets these documents as they come."""
    return documents.then(PackStream(packing), *[Batch(1, False, _only)] * packing.is_bucket)


def _only(batches: list[Any]) -> Any:
    return batches[0]
