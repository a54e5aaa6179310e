"""The types that a run record is read into, and the statistics that a loader reports."""

import os
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class StageTimes:
    """One stage of a loader, summed over its workers."""

    name: str
    samples: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0


@dataclass
class LoaderTimes:
    """A loader's settings and statistics so far."""

    workers: int
    cores: int
    kind: str = "threads"  # or "processes" or "serial"
    depth: int = 0  # batches made ahead
    batches: int = 0
    samples: int = 0
    wait_s: float = 0.0  # of the loop, inside `next`
    loop_s: float = 0.0
    stages: list[StageTimes] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # sample: problem
    decisions: list[str] = field(default_factory=list)  # the tuner's

    def note_step(self, samples: int, waited: float, elapsed: float) -> None:
        self.batches += 1
        self.samples += samples
        self.wait_s += waited
        self.loop_s += elapsed


class Frame(NamedTuple):
    """A place in a function, as one entry of a recorded stack."""

    file: str
    function: str
    module: str
    is_users: bool
    line: int
    end_line: int
    column: int  # of the instruction that had just run, in UTF-8 bytes
    end_column: int


class Stack(NamedTuple):
    """A recorded call stack."""

    frames: tuple[Frame, ...]  # outermost first
    entering: bool  # a function was just being called from the last frame, and had not begun
    late: bool  # the sample had to wait for native code to return


def _column() -> "array[int]":
    return array("q")


@dataclass
class Process:
    """What one process recorded. Times are whole microseconds since the run began."""

    header: dict[str, Any]
    end: int = 0
    labels: dict[int, str] = field(default_factory=dict)
    stacks: dict[int, Stack] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    events: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # all other lines, by type
    pulse: dict[str, Any] = field(default_factory=dict)  # the latest
    dumps: str = ""  # the stacks that were written since Python last ran
    # Each of these is a table, stored row after row.
    marks: "array[int]" = field(default_factory=_column)  # time, the label from then on
    samples: "array[int]" = field(default_factory=_column)  # time, label, stack, weight, CPU time
    updates: "array[int]" = field(default_factory=_column)  # time, optimizer, batches so far
    steps: "array[int]" = field(default_factory=_column)  # time
    lags: "array[int]" = field(default_factory=_column)  # time, how far the device was behind the host

    def of_type(self, kind: str) -> list[dict[str, Any]]:
        """Return the events of one type, in the order in which they were written."""
        return self.events.get(kind, [])

    def sites(self, what: str) -> list[dict[str, Any]]:
        """Return the events that say where something happens in the code, such as "backward" or "loader"."""
        return [site for site in self.of_type("site") if site.get("what") == what]

    def facts(self) -> dict[str, Any]:
        """Return the latest value of each recorded fact."""
        return {name: value for event in self.of_type("facts") for name, value in event["facts"].items()}


@dataclass
class Record:
    """All that was recorded of a run, and warnings about any damage to it."""

    processes: list[Process]
    monitor: Process | None  # the launcher's or context manager's view: the command, counters and the exit
    warnings: list[str]

    def shown_path(self, file: str) -> str:
        """Return a path relative to where the run was started, if it lies beneath that."""
        folder = self.monitor.header.get("folder") if self.monitor else None
        return file.removeprefix(os.path.join(folder, "")) if folder else file
