"""Whose turn it is at each position of a mix. The turns repeat with a period, so any position is found at once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stoker.data.spec.steps import ENDLESS
from stoker.kernels.array_types import Indices
from stoker.kernels.packing import CHECKPOINT_EVERY, mix_checkpoints, mix_draws

_LONGEST_PERIOD = 1 << 24


def _quotas(weights: Sequence[float]) -> list[int]:
    """Return whole numbers in the proportions of the weights: exactly if small ones will do, or else rounded."""
    total = sum(map(Fraction, weights))
    shares = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(_LONGEST_PERIOD) for share in shares]
    period = math.lcm(*(share.denominator for share in simple))
    if period <= _LONGEST_PERIOD and sum(simple) == 1 and list(map(bool, simple)) == list(map(bool, shares)):
        return [int(share * period) for share in simple]
    return [max(round(share * _LONGEST_PERIOD), int(share > 0)) for share in shares]


class Schedule:
    """The turns of sources with these weights. Over every prefix, each has had its share to within one turn."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.quotas = np.array(_quotas(weights), np.int64)
        self.period = int(self.quotas.sum())
        self._checkpoints = np.zeros((1, len(weights)), np.int64)

    def _checkpoints_to(self, position: int) -> Indices:
        needed = min(position, self.period - 1) // CHECKPOINT_EVERY + 1
        if needed > len(checkpoints := self._checkpoints):
            checkpoints = np.empty((min(2 * needed, self.period // CHECKPOINT_EVERY + 1), len(self.quotas)), np.int64)
            mix_checkpoints(self.quotas, self.period, checkpoints)
            self._checkpoints = checkpoints
        return checkpoints

    def draws(self, positions: Indices) -> Indices:
        """Return two rows: the source at each position, and how many turns that source has had before."""
        return mix_draws(positions, self.quotas, self.period, self._checkpoints_to(int(positions.max(initial=0))))

    def counts(self, position: int) -> Indices:
        """Return how many turns each source has had before a position."""
        periods, within = divmod(position, self.period)
        row, rest = divmod(within, CHECKPOINT_EVERY)
        lately = np.bincount(self.draws(np.arange(within - rest, within))[0], minlength=len(self.quotas))
        counts: Indices = periods * self.quotas + self._checkpoints_to(within)[row] + lately
        return counts

    def length(self, lengths: Sequence[int], until: str) -> int:
        """Return the position at which "all" sources of these lengths have been drawn whole, or the "first" has."""
        ends = [self._end(source, length) for source, length in enumerate(lengths) if self.quotas[source]]
        return max(ends) if until == "all" else min(ends)

    def _end(self, source: int, turns: int) -> int:
        quota = int(self.quotas[source])
        low, high = max(0, turns - 1) * self.period // quota, (turns + 1) * self.period // quota + 1
        if high >= ENDLESS:
            return ENDLESS
        return low + bisect_left(range(low, high), turns, key=lambda position: self.counts(position)[source])
