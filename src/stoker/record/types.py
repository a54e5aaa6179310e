"""What a run record holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class StageTimes:
    """One stage of a loader, summed over its workers."""

    name: str
    samples: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0


@dataclass
class LoaderTimes:
    workers: int
    cores: int
    batches: int = 0
    samples: int = 0
    wait_s: float = 0.0  # of the loop, inside `next`
    loop_s: float = 0.0
    stages: list[StageTimes] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # sample: problem

    def note_step(self, samples: int, waited: float, elapsed: float) -> None:
        self.batches += 1
        self.samples += samples
        self.wait_s += waited
        self.loop_s += elapsed


VERSION = 1
MICROSECOND = 1e-6


@dataclass
class Process:
    """What one process recorded. Times are whole microseconds since it began to record."""

    header: dict[str, Any]
    # The timeline: phase `span_phases[i]` ran from the end of the span before it until `span_ends[i]`.
    span_phases: list[str] = field(default_factory=list)
    span_ends: list[int] = field(default_factory=list)
    step_ends: list[int] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)  # all other lines, in order

    def of_type(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["type"] == kind]

    def loaders(self) -> dict[str, LoaderTimes]:
        """The latest statistics of each loader, by its name."""
        return {
            event["name"]: LoaderTimes(
                **{**event["times"], "stages": [StageTimes(**stage) for stage in event["times"]["stages"]]}
            )
            for event in self.of_type("loader")
        }
