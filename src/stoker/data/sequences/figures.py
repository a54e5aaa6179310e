"""What one pass of a `pack` or a `bucket` holds, in figures and in words."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.sequences.groups import arrange, count_units, kept_lengths
from stoker.data.sequences.layout import Layout
from stoker.data.spec.packing import IDS

_MOST_ARRANGED = 8  # groups, from which the padding of buckets is estimated


@dataclass
class Figures:
    """Counts over one pass. Of images, `tokens` counts pixels."""

    lengths: Counter[int] = field(default_factory=Counter)  # how many documents have each, as they come
    by_source: Counter[int] = field(default_factory=Counter)  # tokens
    kept: int = 0  # tokens
    units: int = 0
    padding: float = 0.0  # as a share of all that is delivered
    unlabelled: int = 0  # documents that are cut before their first label

    @property
    def documents(self) -> int:
        return self.lengths.total() - self.lengths[0]

    @property
    def tokens(self) -> int:
        return self.by_source.total()

    def spread(self) -> dict[str, int]:
        """Return the shortest, median and longest length of the documents that have any."""
        lengths, counts = np.array(sorted(item for item in self.lengths.items() if item[0]) or [(0, 0)]).T
        median = lengths[counts.cumsum().searchsorted((self.documents + 1) // 2)]
        return {"min": int(lengths[0]), "median": int(median), "max": int(lengths[-1])}

    def longer_than(self, length: int) -> int:
        return sum(count for each, count in self.lengths.items() if each > length)


def figures_of(layout: Layout, key: int) -> Figures:
    """Go through the lengths of the pass with this key."""
    figures, packing, documents = Figures(), layout.packing, layout.documents
    padded = used = 0
    for group in layout.groups_of_a_pass():
        positions = layout.members(group)
        lengths, breadths = documents.at(positions, key), documents.breadths(positions, key)
        wide = np.ones_like(lengths) if breadths is None else breadths
        sizes, kept = lengths * wide, kept_lengths(lengths, breadths, packing)
        figures.lengths.update(
            dict(zip(*(each.tolist() for each in np.unique(sizes, return_counts=True)), strict=True))
        )
        for number, _, where in documents.locate(positions, key):
            figures.by_source[number] += int(sizes[where].sum())
        figures.kept += int(kept @ wide)
        figures.units += count_units(kept, breadths, packing)
        figures.unlabelled += len(layout.left_unlabelled(positions, key)) * (packing.long == "cut")
        if packing.is_bucket and group < _MOST_ARRANGED and kept.any():
            pieces = arrange(kept, breadths, packing, None)
            starts = np.flatnonzero(np.diff(pieces.owners, prepend=-1))
            longest, widest = (np.maximum.reduceat(each, starts) for each in (pieces.counts, wide[pieces.documents]))
            padded, used = padded + int(np.bincount(pieces.owners) @ (longest * widest)), used + int(kept @ wide)
    if packing.strategy == "concat":
        figures.units = -(-figures.units // packing.length)
    if not packing.is_bucket:
        padded, used = figures.units * packing.length, figures.kept
    figures.padding = 1 - used / padded if padded else 0.0
    return figures


def describe(layout: Layout, figures: Figures) -> list[str]:
    """Return lines for `Loader.explain`."""
    packing, documents = layout.packing, layout.documents
    unit = {IDS: "tokens", IMAGE: "pixels"}.get(documents.field, f"items of {documents.field!r}")
    what = "documents" if documents.field == IDS else "samples"
    made = f"buckets of at most {packing.length:,}" if packing.is_bucket else f"rows of {packing.length:,}"
    title = "Bucketing" if packing.is_bucket else f"Packing by {packing.strategy}"
    lines = [
        f"{title}: a pass has {figures.tokens:,} {unit} in "
        f"{figures.documents:,} {what}"
        + " (shortest {min:,}, median {median:,}, longest {max:,})".format(**figures.spread()),
    ]
    lines[0] += f", and gives {figures.units:,} {made}, with {figures.padding:.2%} padding."
    if long := figures.longer_than(packing.length):
        fate = {"cut": "cut", "drop": "dropped"}.get(packing.long or "", "split")
        lost = figures.tokens - figures.kept
        loss = f"{lost:,} {unit} ({lost / figures.tokens:.1%})" if lost else "nothing"
        lines.append(f"{long:,} {what} are longer than {packing.length:,} and are {fate}, which loses {loss}.")
    if figures.unlabelled:
        lines.append(f"{figures.unlabelled:,} of them are cut before their first label.")
    if figures.lengths[0]:
        lines.append(f"{figures.lengths[0]:,} {what} are empty or dropped by a filter, and are left out.")
    if bad := sum(len(sizes.bad) for sizes in documents.sizes):
        lines.append(f"{bad:,} {what} cannot be read, and count as 1 each.")
    if len(documents.leaves) > 1 and figures.tokens:
        shares = (figures.by_source[number] / figures.tokens for number in range(len(documents.leaves)))
        lines.append(f"The sources' shares of the {unit}: {', '.join(f'{share:.1%}' for share in shares)}.")
    if others := sorted({name for sizes in documents.sizes for name in sizes.others if not packing.is_bucket}):
        lines.append(f"Rows leave out the fields {others}, which have no value for each token.")
    return [lines[0], *(f"  {line}" for line in lines[1:])]
