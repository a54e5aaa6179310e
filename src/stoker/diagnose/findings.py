"""Findings and notes, and the formatting of numbers in their text."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

MOST_LOCATIONS = 3
LEAST_SHARE = 0.03  # of the run: no smaller saving is reported

# What a finding's time was spent on, as the subject of the verdict.
DATA, LOOP, START, MACHINE, MODEL, RANKS = (
    "Data",
    "Work between steps",
    "Start-up",
    "The use of the machine",
    "Avoidable work in the model",
    "Waiting for other ranks",
)
END, STANDSTILL = "Work after the last step", "Standing still"
EVALUATION, MEMORY = "Evaluation", "Growing memory"  # the latter is reported however little time it costs


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


@dataclass(eq=False)
class Finding:
    """One thing worth fixing: its cause, the evidence, the lines to edit, and the seconds that a fix would save."""

    name: str  # stable, for programs and for `stoker compare`
    area: str
    cause: str
    fix: str
    saving_s: float
    evidence: list[str]
    locations: list[Location] = field(default_factory=list)
    changes_results: bool = False
    _: KW_ONLY
    took_s: float  # by the work that it blames

    def __post_init__(self) -> None:
        self.locations = list(dict.fromkeys(self.locations))[:MOST_LOCATIONS]


@dataclass
class Note:
    """Something worth knowing, for which one run cannot estimate a saving."""

    name: str
    text: str
    locations: list[Location] = field(default_factory=list)


def seconds(value: float) -> str:
    """Format a duration in a suitable unit, such as "1.5 s" or "20 ms"."""
    if value >= 600:
        return f"{value / 60:,.0f} min" if value < 7200 else f"{value / 3600:,.1f} h"
    if value >= 0.1 or value == 0:
        return f"{value:,.0f} s" if value >= 100 else f"{value:.1f} s" if value >= 1 else f"{value:.2f} s"
    return f"{value * 1e3:.3g} ms" if value >= 1e-4 else f"{value * 1e6:.2g} µs"


def rate(value: float) -> str:
    """Format a rate, such as "1,733" or "8.66"."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 4):.3g}"


def ranges(numbers: Iterable[int], most: int = 3) -> str:
    """Format numbers as up to `most` ranges, such as "11 to 20, 41"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = ", ".join(f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in runs[:most])
    return shown if len(runs) <= most else f"{shown} and so on"
