"""Time by module, operator and line over the whole run, from the few steps that were traced.

A traced step gives only shares. The seconds are those of the timeline, so the tracing's own cost is in none of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from stoker.diagnose.findings import Location
from stoker.diagnose.timing.timeline import Timeline
from stoker.record import labels
from stoker.record.types import Frame
from stoker.record.uses import Use

Row = dict[str, Any]
_PASSES = labels.FORWARD, labels.FORWARD_NO_GRAD, labels.FORWARD_EVAL
_BETWEEN = labels.OTHER, labels.COMPUTE
_PARALLEL_S = 20e-6
_NOT_THE_LOOP = "startup", "shutdown", "profiler"


@dataclass(eq=False)
class Operation:
    """The calls of one operator from one stack and module. `row` is the record's, and the seconds are the run's."""

    row: Row
    kind: str  # the label under which it ran
    frames: tuple[Frame, ...]  # the user's, outermost first
    forward_s: float
    backward_s: float
    hits: float  # how often its line ran in a step

    @property
    def name(self) -> str:
        return str(self.row["name"]).removeprefix("aten::")

    @property
    def use(self) -> Use:
        return Use[self.row["use"].upper()]

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s

    @property
    def lines(self) -> list[Location]:
        """The user's lines that led to it, innermost first."""
        return [Location(frame.file, frame.line) for frame in reversed(self.frames)]


class Traces:
    """The traces of one process. Without any, every table is empty."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._process = timeline, timeline.process
        self._steps = len(timeline.step_ends)
        whole = [trace for trace in self._process.of_type("trace") if "labels" in trace]
        timings = [trace for trace in whole if trace["kind"] != "inference" and "modules" in trace]
        self.memory: Row = timings[0].get("memory", {}) if timings else {}
        self._timings = timings[1:] or timings  # the first is of the second step, which may still be warming up
        self._timed = self._timings + [trace for trace in whole if trace["kind"] == "inference"]
        self._dataflow: Row = next((trace for trace in whole if trace["kind"] == "dataflow"), {})

    def _kind(self, row: Row) -> str:
        return self._timeline.kind_of(row["label"])[0]

    def _label(self, trace: Row, kind: str) -> Row:
        return next((row for row in trace["labels"] if self._kind(row) == kind and row["seconds"] > 0), {})

    def _steps_in(self, trace: Row) -> float:
        return float(trace.get("part") or max(1, len(self._timeline.steps_of(trace))))

    def _run_s(self, kind: str, phase: str | None = None) -> float:
        """Return the run's seconds under a label. Between the passes, only what a usual step has counts."""
        timeline = self._timeline
        spans = timeline.of_kind(kind) & (timeline.in_phase(phase) if phase else ~timeline.in_phase(*_NOT_THE_LOOP))
        spent = float(timeline.durations[spans].sum())
        if kind in _BETWEEN and self._steps:
            return min(spent, 1.25 * self._steps * float(np.median(timeline.between(spans, timeline.step_edges))))
        return spent

    def _over_run(self, table: str, column: str, kind: str, phase: str | None) -> dict[str, float]:
        """Return the run's seconds for each name in a table of the traces, from its share of a label's time."""
        run_s, estimates = self._run_s(kind, phase), []
        for trace in self._timed if run_s else ():
            if label := self._label(trace, kind):
                rows = [row for row in trace[table] if column == "backward_s" or self._kind(row) == kind]
                whole = label["operators_s" if column == "backward_s" else "seconds"]
                scale = run_s / max(whole, sum(row[column] for row in rows), 1e-9)
                if (
                    trace["on_device"] and trace["kind"] != "inference" and phase != "evaluation"
                ):  # the host's time says nothing
                    scale = self._steps / self._steps_in(trace)
                estimate: dict[str, float] = defaultdict(float)
                for row in rows:
                    estimate[row["name"]] += scale * row[column]
                estimates.append(estimate)
        names = {name for estimate in estimates for name in estimate}
        return {name: median(estimate.get(name, 0.0) for estimate in estimates) for name in names}

    @cached_property
    def modules(self) -> list[Row]:
        """Each module's own seconds, without its children's, largest first."""
        described = {row["name"]: row for trace in self._timed[::-1] for row in trace["modules"]}
        columns = {
            "forward_s": [self._over_run("modules", "seconds", kind, "forward") for kind in _PASSES],
            "backward_s": [self._over_run("modules", "backward_s", labels.BACKWARD, None)],
            "evaluation_s": [self._over_run("modules", "seconds", kind, "evaluation") for kind in _PASSES],
        }
        rows = [
            {"name": name, "type": row["type"], "made": row["made"]}
            | {column: sum(part.get(name, 0.0) for part in parts) for column, parts in columns.items()}
            | {"flops_per_step": self._per_step("modules", name)}
            for name, row in described.items()
        ]
        rows = [row for row in rows if any(row[column] for column in columns)]
        return sorted(rows, key=lambda row: -row["forward_s"] - row["backward_s"])

    @cached_property
    def _flops(self) -> dict[tuple[str, str | None], float]:
        flops: dict[tuple[str, str | None], float] = defaultdict(float)
        kinds = {self._kind(row) for trace in self._timings for row in trace["labels"]}
        counted = {*_BETWEEN, labels.BACKWARD, *(kind for kind in kinds if self._run_s(kind, "forward"))}
        for trace in self._timings:
            for table in ("modules", "labels"):
                for row in trace[table]:
                    if self._kind(row) in counted:
                        flops[table, row.get("name")] += row["flops"] / self._steps_in(trace) / len(self._timings)
        return flops

    def _per_step(self, table: str, name: str | None) -> int:
        return round(self._flops.get((table, name), 0))

    @property
    def flops_per_step(self) -> int | None:
        """The floating-point operations of a step's matrix products, convolutions and attention."""
        return self._per_step("labels", None) if self._timings else None

    @cached_property
    def operators(self) -> list[Row]:
        """Each operator's own seconds, largest first."""
        parts = [("forward_s", kind, "forward") for kind in _PASSES] + [("forward_s", kind, None) for kind in _BETWEEN]
        parts += [("backward_s", labels.BACKWARD, None), ("optimizer_s", labels.OPTIMIZER, None)]
        parts += [("evaluation_s", kind, "evaluation") for kind in _PASSES]
        rows: dict[str, Row] = defaultdict(lambda: dict.fromkeys(["seconds", *(part[0] for part in parts)], 0.0))
        for column, kind, phase in parts:
            for name, spent in self._over_run("operators", "seconds", kind, phase).items():
                rows[name][column] += spent
                rows[name]["seconds"] += spent
        return sorted(({"name": name, **row} for name, row in rows.items()), key=lambda row: -row["seconds"])

    def operators_share(self, kind: str) -> float:
        """Return the share of a label's time that was inside operators, and not in Python or autograd's engine."""
        found = [label for trace in self._timed if (label := self._label(trace, kind))]
        return min(1.0, fmean(each["operators_s"] / each["seconds"] for each in found)) if found else 1.0

    @cached_property
    def hits(self) -> dict[Location, float]:
        """How often each of the user's lines ran in a step, for the lines that the dataflow trace followed."""
        hits: dict[Location, float] = defaultdict(float)
        for stack, count in self._dataflow.get("hits", ()):
            for frame in self._frames(stack)[-1:]:
                hits[Location(frame.file, frame.line)] += count
        return dict(hits)

    def _frames(self, stack: int) -> tuple[Frame, ...]:
        found = self._process.stacks.get(stack)
        return tuple(frame for frame in found.frames if frame.is_users) if found else ()

    @cached_property
    def operations(self) -> list[Operation]:
        """The operations of the dataflow trace, apart from those of loaders and optimizers."""
        if not (trace := self._dataflow):
            return []
        rows = [row for row in trace["operations"] if self._kind(row) in (*_PASSES, *_BETWEEN)]
        repeats = self._steps * max(trace["steps"], 1) / self._steps_in(trace)

        def scale(kind: str, traced_s: float) -> float:
            by_share = self._run_s(kind) * self.operators_share(kind) / max(traced_s, 1e-9)
            # Passes that grow, or stall now and then, are not these operations' doing.
            return repeats if trace["on_device"] else min(by_share, 1.5 * repeats)

        kinds = {self._kind(row) for row in rows}
        scales = {kind: scale(kind, sum(row["seconds"] for row in rows if self._kind(row) == kind)) for kind in kinds}
        backward, hits = scale(labels.BACKWARD, sum(row["backward_s"] for row in rows)), dict(trace["hits"])
        return [
            Operation(
                row,
                self._kind(row),
                self._frames(row["stack"]),
                row["seconds"] * scales[self._kind(row)],
                row["backward_s"] * backward,
                hits.get(row["stack"], 0),
            )
            for row in rows
        ]

    @property
    def parallel_s(self) -> float:
        """The run's seconds in operators that are large enough to use several threads."""
        return seconds_of(each for each in self.operations if each.row["seconds"] > _PARALLEL_S * each.row["calls"])

    @cached_property
    def _by_line(self) -> dict[Location, list[Operation]]:
        found: dict[Location, list[Operation]] = defaultdict(list)
        for operation in self.operations:
            for line in set(operation.lines):
                found[line].append(operation)
        return dict(found)

    def beneath(self, line: Location) -> list[Operation]:
        """Return the operations that a line ran, itself or through what it called."""
        return self._by_line.get(line, [])

    @property
    def followed_steps(self) -> list[int]:
        """The numbers of the steps in the dataflow trace."""
        return [step + 1 for step in self._timeline.steps_of(self._dataflow)] if self._dataflow else []


def seconds_of(operations: Iterable[Operation]) -> float:
    return sum(operation.seconds for operation in operations)


def module_seconds(module: Row) -> float:
    """Return a module's own seconds in training and evaluation."""
    return float(module["forward_s"] + module["backward_s"] + module["evaluation_s"])


def slowest_lines(operations: Sequence[Operation]) -> list[Location]:
    """Return the lines to blame for operations: the slowest, the one that called its function, and other slow ones."""
    by_line: dict[Location, list[Operation]] = defaultdict(list)
    for operation in operations:
        for line in operation.lines[:1]:
            by_line[line].append(operation)
    ranked = sorted(by_line, key=lambda line: -seconds_of(by_line[line]))
    if not ranked:
        return []
    slowest = by_line[ranked[0]]
    others = [line for line in ranked[1:] if seconds_of(by_line[line]) > seconds_of(slowest) / 5]
    return [ranked[0], *others[:1], *max(slowest, key=lambda each: each.seconds).lines[1:2], *others[1:]]
