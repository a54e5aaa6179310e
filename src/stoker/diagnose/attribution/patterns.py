"""Describes how a cost is spread over the steps: evenly, in bursts, or growing."""

from collections.abc import Sequence

import numpy as np

from stoker.diagnose.findings import ranges, seconds
from stoker.diagnose.timing.activities import Activity
from stoker.diagnose.timing.timeline import Floats, Timeline

_FEWEST_STEPS = 12


def per_step(activities: Sequence[Activity], timeline: Timeline) -> Floats:
    """Return the seconds of these activities in each step."""
    times, weights = (np.concatenate([getattr(each, name) for each in activities]) for name in ("times", "weights"))
    steps = len(timeline.step_ends)
    return np.bincount(np.searchsorted(timeline.step_ends, times), weights, steps + 1)[:steps].astype(float)


def thirds(costs: Floats) -> tuple[float, float, float]:
    """Return the typical cost of a step early, midway and late in the run. Medians keep bursts from counting."""
    stretches = [part.mean() for part in np.array_split(costs[1:], 9)]
    early, middle, late = (float(np.median(stretches[start : start + 3])) for start in (0, 3, 6))
    return early, middle, late


def grows(costs: Floats, factor: float = 2.0) -> bool:
    """Return whether the cost of a step rises steadily, by more than `factor` over the run."""
    if len(costs) < _FEWEST_STEPS:
        return False
    early, middle, late = thirds(costs)
    return late > factor * early and late > middle > early


def describe(activities: Sequence[Activity], timeline: Timeline) -> tuple[str, str]:
    """Return the pattern's name ("burst", "drift", "steady" or ""), and a sentence about it."""
    costs = per_step(activities, timeline)
    if len(costs) < 2 or costs.sum() < 0.5 * sum(activity.seconds for activity in activities):
        return "", ""
    usual = float(np.median(np.diff(timeline.step_edges)))
    heavy = np.flatnonzero(costs > max(usual, 0.02))
    if len(heavy) <= 0.4 * len(costs) and costs[heavy].sum() > 0.8 * costs.sum():
        each = seconds(float(costs[heavy].mean()))
        return "burst", f"It comes in bursts of about {each} a step, before or in steps {ranges((heavy + 1).tolist())}."
    if grows(costs):
        early, _, late = thirds(costs)
        return "drift", f"It grows as the run goes on, from {seconds(early)} a step to {seconds(late)}."
    return "steady", f"That is {seconds(float(costs.mean()))} a step."
