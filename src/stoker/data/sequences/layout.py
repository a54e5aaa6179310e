"""Which pieces of which documents make up each unit of an epoch: a packed row, or a bucket.

Documents are arranged one group at a time, so a seek costs the arranging of one group, once it is known how many
units each has. That is found in one of two ways.

- Where each epoch shuffles the same documents, a group is a fixed sample from all over the data. Its number of units
  is then the same in every epoch, and counting takes one quick pass over the lengths. Each epoch has its own order of
  groups, and its own order and arrangement within each.
- Otherwise a group is a run of positions, and the epoch's own order is followed to count them.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stoker.data.sequences.documents import Documents, Ordered
from stoker.data.sequences.groups import Pieces, arrange, count_units, kept_lengths, permutation, ranges
from stoker.data.spec import orders
from stoker.data.spec.index_steps import Shuffle, Weighted
from stoker.data.spec.packing import IDS
from stoker.data.spec.recipe import Packed, Recipe
from stoker.data.spec.steps import ENDLESS
from stoker.errors import UsageError, warn
from stoker.host.locks import fork_safe
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.keys import derive_key
from stoker.kernels.randomness import derive_each

# These fix the order for a seed.
SMALLEST_GROUP, _GROUP_PER_TOKEN, _LARGEST_GROUP = 16384, 16, 1 << 20
_MOST_DEALT_SINGLY, _RUN = 1 << 22, 16  # of more documents, a cache line of lengths stays together
_GROUPS_KEPT, _PASSES_KEPT = 12, 8


class _Place(NamedTuple):
    """A group in one pass over the data, and what it covers of the epoch: units, or for "concat" tokens."""

    key: int
    group: int
    start: int
    stop: int


class _Arranged(NamedTuple):
    """The pieces of a group. Unit u has those from `edges[u]` on; for "concat", piece p starts at token `edges[p]`."""

    pieces: Pieces
    edges: Indices


class Layout:
    """The units of every epoch of one `pack` or `bucket`. `samples_of` gives the order of a recipe."""

    def __init__(self, packed: Packed, samples_of: Callable[[Recipe], Ordered]) -> None:
        self.packing = packing = packed.packing
        self.recipe, self.passes = orders.without_passes(packed.documents)
        self._is_concat = packing.strategy == "concat"
        self._is_random = self._follows_key = self.recipe.has(Shuffle | Weighted)
        self._has_same_count = packed.is_steady
        self._size = min(max(SMALLEST_GROUP, _GROUP_PER_TOKEN * packing.length), _LARGEST_GROUP)
        samples = samples_of(self.recipe)
        self._groups = -(-samples.length // self._size)
        self._dealt = orders.last_shuffle(self.recipe) if orders.has_same_samples(self.recipe) else None
        if self._dealt is not None and self._groups > 1:
            self.recipe, self._follows_key = orders.unshuffled(self.recipe), False
            samples = samples_of(self.recipe)
            self._run = min(max(self._dealt.block, 1 if samples.length <= _MOST_DEALT_SINGLY else _RUN), self._size)
            stripes = np.arange(-(-samples.length // (self._run * self._groups)))
            # Each stripe of runs is dealt from another group on, or data with a period could fall in step with them.
            self._shifts = (derive_each(np.zeros(len(stripes), np.uint64), stripes) >> np.uint64(2)).astype(np.int64)
        else:
            self._dealt = None
        self.documents = Documents(samples, packing.field, not packing.is_bucket)
        # A flat file is one long document, which a shuffle of documents would leave as it is.
        self._is_unbroken = self._is_random and any(leaf.source.is_unbroken for leaf in self.documents.leaves)
        self._counts: list[int] = []  # of the groups, if they do not follow the key
        self._total: int | None = None
        self._warned, self._counting = set[str](), fork_safe(threading.RLock())
        self._arranged = lru_cache(_GROUPS_KEPT)(self._arrange)
        self._edges_of = lru_cache(_PASSES_KEPT)(lambda key: [0])

    def members(self, group: int) -> Indices:
        """Return the positions of a group's documents."""
        count = self.documents.count
        if self._dealt is None:
            return np.arange(group * self._size, min((group + 1) * self._size, count))
        runs = np.arange(len(self._shifts)) * self._groups + (self._shifts + group) % self._groups
        positions = np.add.outer(runs * self._run, np.arange(self._run)).ravel()
        return positions[: positions.searchsorted(count)]

    def _sizes(self, positions: Indices, key: int) -> tuple[Indices, Indices | None]:
        """Return the kept lengths and the breadths at these positions, and say what is amiss with long documents."""
        documents, packing = self.documents, self.packing
        lengths, breadths = documents.at(positions, key), documents.breadths(positions, key)
        if packing.long is None and "long" not in self._warned:
            sizes = lengths if breadths is None else lengths * breadths
            if (longest := int(sizes.max(initial=0))) > packing.length:
                name = documents.name(positions[sizes.argmax()], key)
                problem = f"{name} has a size of {longest:,}, more than the {packing.length:,} of a whole bucket"
                if documents.field != IDS:
                    raise UsageError(f'{problem}. Raise max_tokens, or pass long="drop".')
                self._warn(
                    "long", f'{problem}, so it is split, as are any like it. Pass long="split", "cut" or "drop".'
                )
        if packing.long in ("split", "cut") and breadths is not None:
            raise UsageError('bucket cannot split or cut images. Resize them first, or pass long="drop".')
        if packing.long == "cut" and len(bare := positions[self.left_unlabelled(positions, key)]):
            self._warn(
                "labels",
                f"Cutting {documents.name(bare[0], key)} at {packing.length:,} tokens leaves none of its labels, so it "
                'teaches nothing. explain() counts such documents. Use longer rows, or long="drop".',
            )
        return kept_lengths(lengths, breadths, packing), breadths

    def left_unlabelled(self, positions: Indices, key: int) -> Indices:
        """Return which of these documents have their first label past the end of a row."""
        if all(sizes.unlabelled is None for sizes in self.documents.sizes):
            return positions[:0]
        return np.flatnonzero(self.documents.at(positions, key, "unlabelled") >= self.packing.length)

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            warn(message)
            self._warned.add(topic)

    def _count(self, group: int, key: int) -> int:
        if self._follows_key:
            return count_units(*self._sizes(self.members(group), key), self.packing)
        while len(self._counts) <= group:
            self._counts.append(count_units(*self._sizes(self.members(len(self._counts)), 0), self.packing))
        return self._counts[group]

    def _groups_at(self, steps: Indices, key: int) -> list[int]:
        """Return the groups that a pass comes to at these steps."""
        return list(map(int, steps if self._dealt is None else permutation(steps, derive_key(key, -9), self._groups)))

    def _edges(self, key: int, past: int) -> list[int]:
        """Return where each group of a pass starts, until one ends beyond `past` or there are no more."""
        with self._counting:
            edges = self._edges_of(key if self._is_random else 0)
            while edges[-1] <= past and len(edges) <= self._groups:
                steps = np.arange(len(edges) - 1, len(edges) if self._dealt is None else self._groups)
                for group in self._groups_at(steps, key):
                    edges.append(edges[-1] + self._count(group, key))
                is_futile = not edges[-1] and (len(edges) - 2) * self._size > 4 * self.documents.source_size
                if is_futile and self.documents.count == ENDLESS:
                    raise UsageError("No document has any token left, so repeat() would never yield. Check the data.")
            return edges

    def per_pass(self, key: int) -> int:
        """Return the number of units in one pass, or for "concat" of tokens."""
        if self.documents.count == ENDLESS:
            return ENDLESS
        if self._total is None or not self._has_same_count:
            self._total = total = self._edges(key, ENDLESS)[-1]
            return total
        return self._total

    def count(self, key: int) -> int:
        """Return the number of units in the epoch with this key."""
        if (total := self.per_pass(key) * self.passes) >= ENDLESS:
            return ENDLESS
        return -(-total // self.packing.length) if self._is_concat else total

    def _place(self, key: int, at: int) -> _Place:
        before = 0
        if self.passes != 1:
            number, at = divmod(at, self.per_pass(key))
            key, before = derive_key(key, number), number * self.per_pass(key)
        edges = self._edges(key, at)
        step = bisect_right(edges, at) - 1
        [group] = [step] if self._dealt is None else self._groups_at(np.array([step]), key)
        return _Place(key, group, before + edges[step], before + edges[step + 1])

    def _arrange(self, key: int, group: int) -> _Arranged:
        positions, own = self.members(group), derive_key(key, -10, group)
        if self._dealt is not None:
            positions = positions[permutation(np.arange(len(positions)), own, len(positions), self._dealt.block)]
        lengths, breadths = self._sizes(positions, key)
        if not self._is_concat:
            is_shuffled = self._is_random or self.packing.shuffles
            pieces = arrange(lengths, breadths, self.packing, derive_key(own, 0) if is_shuffled else None)
            edges = np.flatnonzero(np.diff(pieces.owners, prepend=-1, append=-1))
            return _Arranged(pieces._replace(documents=positions[pieces.documents]), edges)
        positions, lengths = positions[lengths > 0], lengths[lengths > 0]
        starts = np.zeros_like(lengths)
        if self._is_unbroken and (head := own % min(self.packing.length, int(lengths[0]))):  # so rows start elsewhere
            positions, starts, lengths = (
                np.append(positions, positions[0]),
                np.append(starts, 0),
                np.append(lengths, head),
            )
            starts[0], lengths[0] = head, lengths[0] - head
        return _Arranged(Pieces(starts, positions, starts, lengths), np.concatenate([[0], lengths.cumsum()]))

    def _by_group(self, key: int, at: Indices) -> Iterator[tuple[_Place, Indices]]:
        """Yield each group that some of these units or tokens lie in, with their numbers."""
        left = np.arange(len(at))
        while len(left):
            place = self._place(key, int(at[left[0]]))
            is_inside = (at[left] >= place.start) & (at[left] < place.stop)
            yield place, left[is_inside]
            left = left[~is_inside]

    def _shuffled(self, key: int, rows: Indices) -> Indices:
        """Exchange each row of "concat" for another that starts in the same group."""
        length, result = self.packing.length, np.empty_like(rows)
        for place, own in self._by_group(key, rows * length):
            first, stop = -(-place.start // length), -(-place.stop // length)
            result[own] = first + permutation(rows[own] - first, derive_key(place.key, -11, place.group), stop - first)
        return result

    def _pieces(self, key: int, units: Indices) -> Iterator[tuple[Pieces, int]]:
        """Yield pieces, whose owners count among these units, with the key of their pass."""
        if not self._is_concat:
            for place, own in self._by_group(key, units):
                pieces, edges = self._arranged(place.key if self._is_random else 0, place.group)
                chosen, owners = ranges(edges[units[own] - place.start], edges[units[own] - place.start + 1])
                yield pieces.take(chosen)._replace(owners=own[owners]), place.key
            return
        length, rows = self.packing.length, np.arange(len(units))
        at = (self._shuffled(key, units) if self.packing.shuffles or self._is_unbroken else units) * length
        ends = np.minimum(at + length, min(self.per_pass(key) * self.passes, ENDLESS))
        while len(rows):  # a row may run on into the next group
            for place, own in self._by_group(key, at.copy()):
                pieces, edges = self._arranged(place.key if self._is_random else 0, place.group)
                low, high = at[own] - place.start, np.minimum(ends[own], place.stop) - place.start
                chosen, owners = ranges(edges.searchsorted(low, "right") - 1, edges.searchsorted(high))
                first, stop = np.maximum(edges[chosen], low[owners]), np.minimum(edges[chosen + 1], high[owners])
                starts = pieces.starts[chosen] + first - edges[chosen]
                yield Pieces(rows[own][owners], pieces.documents[chosen], starts, stop - first), place.key
                at[own] = high + place.start
            going = at < ends
            rows, at, ends = rows[going], at[going], ends[going]

    def pieces(self, units: Indices, keys: Keys) -> tuple[Pieces, Keys]:
        """Return the pieces of these units, in their order, and the key of the pass that each belongs to."""
        found = list[tuple[Pieces, int]]()
        for key in dict.fromkeys(keys.tolist()):
            own = np.flatnonzero(keys == np.uint64(key))
            found += [(each._replace(owners=own[each.owners]), of) for each, of in self._pieces(key, units[own])]
        passes = np.array([key for _, key in found], np.uint64).repeat([len(each.owners) for each, _ in found])
        if len(found) == 1:
            return found[0][0], passes
        pieces = Pieces(*map(np.concatenate, zip(*(each for each, _ in found), strict=True)))
        order = np.argsort(pieces.owners, kind="stable")
        return pieces.take(order), passes[order]

    def groups_of_a_pass(self) -> range:
        """Return the groups of one pass. Of endless documents, it is as many as their sources would fill."""
        is_endless = self.documents.count == ENDLESS
        return range(-(-self.documents.source_size // self._size) if is_endless else self._groups)
