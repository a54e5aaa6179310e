"""Estimates how far apart two runs of the same script could be."""

import math
from typing import Any, NamedTuple

import numpy as np

from stoker.diagnose.timing.timeline import Timeline

Report = dict[str, Any]
_BLOCKS = 10
_OCCASIONAL = "profiler", "compile", "evaluation", "checkpoint", "worker_start", "first_batch"
# Student's t for 95%, by the number of blocks.
_T = {3: 4.3, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}
# What no single run can show is assumed. Each is one run's margin at 95%, as a share of the time that it affects.
_BETWEEN_RUNS, _OF_START_UP, _OF_LOAD, _OF_FEW_STEPS = 0.04, 0.2, 0.5, 0.2


def step_noise(timeline: Timeline) -> float | None:
    """Return the margin of error of the mean step at 95%, as a share of it, or None if there are too few steps.

    Neighbouring steps are slow together, so the error is that of the means of a few long blocks.
    """
    steps = (np.diff(timeline.step_edges) - timeline.per_step(*_OCCASIONAL))[1:]
    count = min(len(steps), _BLOCKS)
    if count not in _T or steps.mean() <= 0:
        return None
    means = [block.mean() for block in np.array_split(steps, count)]
    return round(float(_T[count] * np.std(means, ddof=1) / math.sqrt(count) / steps.mean()), 4)


class Noise(NamedTuple):
    """The factor by which one run could be slower than another for no reason in its code, and the main cause."""

    factor: float
    cause: str


def noise_between(faster: Report, slower: Report, whole_run: bool) -> Noise:
    """Return the noise in the ratio of two runs' wall times, or else of their loops' rates."""
    first, second = (_margins(report, whole_run) for report in (faster, slower))
    margins = {cause: math.hypot(first[cause], second[cause]) for cause in first}
    chance = math.hypot(*margins.values())
    # More load on the slower run is a bias, which does not average out.
    bias = max(0.0, math.log(slower["slowed_by_others"] / faster["slowed_by_others"]))
    margins["other programs' load"] += bias
    return Noise(math.exp(chance + bias), max(margins, key=margins.__getitem__))


def _margins(report: Report, whole_run: bool) -> dict[str, float]:
    outside = sum(report["phases"].get(phase, 0.0) for phase in ("startup", "shutdown")) / report["wall_s"] * whole_run
    steps = report["step_noise"]
    return {
        "the usual difference between runs": _BETWEEN_RUNS,
        "uneven steps": (steps or 0.0) * (1 - outside),
        "too few steps": _OF_FEW_STEPS * (1 - outside) * (steps is None and report["steps"] > 0),
        "start-up": _OF_START_UP * outside,
        "other programs' load": _OF_LOAD * (1 - 1 / report["slowed_by_others"]),
    }
