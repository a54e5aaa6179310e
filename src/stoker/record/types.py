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
