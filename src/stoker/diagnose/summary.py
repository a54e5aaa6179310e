"""Where a run's time went, and what limited it."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from stoker.record.types import MICROSECOND, Process

_MODEL_PHASES = "forward", "backward", "optimizer"
_NOTABLE_SHARE = 0.1
_OTHER_LIMITS = {
    "startup": "Start-up",
    "evaluation": "Validation",
    "checkpoint": "Saving the model",
    "other": "Work between steps",
}


@dataclass
class Finding:
    cause: str
    fix: str
    saving_s: float
    changes_results: bool = False
    locations: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Summary:
    wall_s: float
    steps: int
    phases: dict[str, float]
    verdict: str
    findings: list[Finding]


def summarise(process: Process) -> Summary:
    totals: Counter[str] = Counter()
    for phase, (start, end) in zip(process.span_phases, pairwise([0, *process.span_ends]), strict=True):
        totals[phase] += end - start
    phases = {phase: round(total * MICROSECOND, 6) for phase, total in totals.items()}
    wall = max(totals.total() * MICROSECOND, MICROSECOND)
    # A wait costs nothing while the device still has work queued.
    hidden = sum(event.get("hidden_wait_s", 0.0) for event in process.of_type("epoch"))
    waiting = phases.get("input", 0.0) - hidden
    model = sum(phases.get(phase, 0.0) for phase in _MODEL_PHASES) + hidden
    other = max(_OTHER_LIMITS, key=lambda phase: phases.get(phase, 0.0))
    shares = f"the model took {model / wall:.0%} and waiting for data {waiting / wall:.0%}"
    loader = process.loaders().get("train")
    slowest = max(loader.stages, key=lambda stage: stage.wall_s).name if loader and loader.stages else "unknown"
    if phases.get(other, 0.0) > max(model, waiting):
        share = f"{phases[other] / wall:.0%} of {wall:.1f} s"
        verdict = f"{_OTHER_LIMITS[other]} limited this run: it took {share}, {shares}."
    elif waiting > model:
        verdict = f"Data limited this run: of {wall:.1f} s, {shares}; the slowest stage was {slowest}."
    else:
        verdict = f"The model limited this run: of {wall:.1f} s, {shares}."
    findings = []
    if waiting > _NOTABLE_SHARE * wall and loader:
        fix = "Run on more cores." if loader.workers >= loader.cores else f"Use --workers {loader.cores}."
        if slowest == "decode":
            fix += " Or store the images nearer the size that the model takes."
        elif slowest == "read":
            fix = "Copy the data to a local disk, or raise --workers so that reads overlap."
        cause = f"Training waited for data; the loader's slowest stage was {slowest}."
        findings.append(Finding(cause, fix, round(waiting, 3)))
    return Summary(round(wall, 6), len(process.step_ends), phases, verdict, findings)
