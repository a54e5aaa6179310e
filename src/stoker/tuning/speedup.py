"""The speedup that some pairs of runs show, with its interval."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

from stoker.tuning.pairs import Pair

# How far two runs of the same code differ beyond what their blocks show, as a standard deviation.
_IN_TURNS, _IN_SEQUENCE = 0.025, 0.05
_PRIOR_PAIRS = 6  # the weight of that, against the spread of the pairs themselves
_T = {6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26}  # Student's t for 95%, by the degrees of freedom


class Speedup(NamedTuple):
    """The baseline's time for a step divided by the trial's, and its 95% interval."""

    value: float
    low: float
    high: float


def spread_between_runs(in_turns: bool, every_pair: Sequence[Pair]) -> float:
    """Return the standard deviation of a pair's ratio. Runs in sequence also differ as much as the baselines did."""
    if in_turns:
        return _IN_TURNS
    baselines = [math.log(fmean(pair.baseline)) for pair in every_pair]
    return max(_IN_SEQUENCE, math.sqrt(2 * variance(baselines))) if len(baselines) > 1 else 2 * _IN_SEQUENCE


def speedup_of(pairs: Sequence[Pair], spread: float) -> Speedup:
    """Return the geometric mean of the pairs' ratios."""
    ratios = [math.log(sum(pair.baseline) / sum(pair.trial)) for pair in pairs]
    mean, freedom = fmean(ratios), _PRIOR_PAIRS + len(pairs) - 1
    expected = spread**2 + fmean(map(_variance_within, pairs))
    pooled = (_PRIOR_PAIRS * expected + sum((ratio - mean) ** 2 for ratio in ratios)) / freedom
    margin = _T.get(freedom, 2.23) * math.sqrt(pooled / len(pairs))
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def _variance_within(pair: Pair) -> float:
    """Return the variance of the logarithm of a pair's ratio, from how its blocks disagree."""
    old, new = np.array(pair.baseline), np.array(pair.trial)
    return float(np.var(old / old.mean() - new / new.mean(), ddof=1) / len(old)) if len(old) > 1 else 0.0
