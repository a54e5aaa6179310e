"""Whether levers changed what the script computes, judged by its first losses."""

from collections.abc import Sequence

import numpy as np

from stoker.tuning.lever import Settings, lever

EXACT, CLOSE, CHANGED, NOT_FINITE, UNCHECKED = "exact", "close", "changed", "not finite", "unchecked"
_COMPARED = 40  # after which rounding alone may have led two runs apart
_DRIFT = 0.02  # of the loss, by which two runs of the same training may part in their first steps


def are_identical(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two runs have the same losses, bit for bit, as far as both went."""
    count = min(len(first), len(second))
    return bool(count) and np.array_equal(first[:count], second[:count], equal_nan=True)


def compare_losses(
    losses: Sequence[float], baseline: Sequence[float], again: Sequence[float], settings: Settings
) -> str:
    """Return how a trial's losses relate to the baseline's. `again` are those of another run of the baseline.

    They are close if they differ by rounding or by random draws. Unless something draws otherwise, the first loss,
    which no update has touched, must be the baseline's up to rounding. The others may differ as much as they do from
    step to step.
    """
    if not (count := min(len(losses), len(baseline))):
        return CHANGED if losses or baseline else UNCHECKED
    if are_identical(losses, baseline):
        return EXACT
    levers, new, old = [lever(name) for name in settings], np.array(losses[:count]), np.array(baseline[:count])
    if np.isfinite(old).all() and not np.isfinite(new).all():
        return NOT_FINITE
    new, old = new[:_COMPARED], old[:_COMPARED]
    finite = np.isfinite(old) & np.isfinite(new)
    if any(each.changes_results for each in levers) or not finite.any():
        return CHANGED
    new, old = new[finite], old[finite]
    scale = np.abs(old).mean()
    draws_differ = any(each.changes_draws for each in levers) or not np.allclose(again[:1], baseline[:1], 1e-4, 0)
    if not draws_differ and abs(new[0] - old[0]) > max(each.rounding for each in levers) * max(abs(old[0]), scale):
        return CHANGED
    # Optimizers that take turns give series that are interleaved.
    jitter = min((np.abs(old[lag:] - old[:-lag]).mean() for lag in range(1, min(7, len(old)))), default=0.0)
    shared = min(len(again), count, _COMPARED)
    by_chance = np.nanmean(np.abs(np.subtract(again[:shared], baseline[:shared]))) if shared else 0.0
    return CLOSE if np.abs(new - old).mean() <= 2 * max(jitter, by_chance) + _DRIFT * scale else CHANGED
