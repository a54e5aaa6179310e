"""Divides a process's time into phases and steps. Every moment gets one phase, so they sum to the wall time."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.record import labels
from stoker.record.steps import step_ending_updates
from stoker.record.types import Process

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
PHASES = [
    "startup",
    "worker_start",
    "first_batch",
    "input",
    "forward",
    "backward",
    "optimizer",
    "compute",
    "communication",
    "evaluation",
    "checkpoint",
    "callbacks",
    "gc",
    "compile",
    "other",
    "profiler",
    "shutdown",
]
INPUT_PHASES = "worker_start", "first_batch", "input"
MODEL_PHASES = "forward", "backward", "optimizer", "compute"
LOADER_KINDS = labels.INPUT, labels.FIRST_BATCH, labels.LOADER_START, labels.LOADER_STOP
_PHASE_OF_KIND = {
    labels.FORWARD_NO_GRAD: "forward",
    labels.FORWARD_EVAL: "evaluation",
    labels.AWAITING_COMPUTE: "compute",
    labels.AWAITING_EVALUATION: "evaluation",
    labels.LOADER_START: "worker_start",
    labels.LOADER_STOP: "worker_start",
}


def table(rows: Any, width: int) -> Ints:
    """Return a flat array of integers as rows of this width, without copying it."""
    return np.frombuffer(rows, np.int64).reshape(-1, width) if len(rows) else np.zeros((0, width), np.int64)


@dataclass
class Timeline:
    """A process's time as spans, each with a label and a phase.

    Span i runs from `edges[i]` to `edges[i + 1]`. Times are seconds since the run began.
    """

    process: Process
    edges: Floats
    label: Ints
    phase: Ints  # indices into PHASES
    step_ends: Floats
    loop_start: float = 0.0
    rollouts: Floats = field(default_factory=lambda: np.zeros(0))  # the start and end of each, in turn

    @cached_property
    def durations(self) -> Floats:
        return np.diff(self.edges)

    @cached_property
    def lags(self) -> Floats:
        """How much work the device had queued as each span began. Zeros without a device."""
        rows = table(self.process.lags, 2) / 1e6
        if not len(rows):
            return np.zeros(len(self.label))
        latest = np.searchsorted(rows[:, 0], self.edges[:-1] + 1e-6, side="right") - 1
        left = rows[latest, 1] - (self.edges[:-1] - rows[latest, 0])
        return np.where(latest >= 0, np.maximum(left, 0), 0)

    @cached_property
    def exposed(self) -> Floats:
        """The part of each span during which the device had run out of earlier work."""
        return np.maximum(self.durations - self.lags, 0)

    @property
    def loop_end(self) -> float:
        return float(self.step_ends[-1]) if len(self.step_ends) else self.loop_start

    @property
    def loop_s(self) -> float:
        return self.loop_end - self.loop_start

    @cached_property
    def step_edges(self) -> Floats:
        return np.concatenate([[self.loop_start], self.step_ends])

    def kind_of(self, label: int) -> tuple[str, int | None]:
        """Return a label's name, and the number of its loader if it has one."""
        kind, _, loader = self.process.labels.get(label, labels.OTHER).partition(":")
        return kind, int(loader) if loader.isdecimal() else None

    def of_kind(self, *kinds: str, loader: int | None = None) -> Mask:
        """Return a mask of the spans that have one of these labels, and belong to `loader` if that is given."""
        known = ((number, *self.kind_of(number)) for number in self.process.labels)
        return np.isin(self.label, [n for n, kind, own in known if kind in kinds and loader in (None, own)])

    def in_phase(self, *phases: str) -> Mask:
        """Return a mask of the spans in these phases."""
        return np.isin(self.phase, [PHASES.index(phase) for phase in phases])

    @cached_property
    def totals(self) -> dict[str, float]:
        sums = np.bincount(self.phase, self.durations, len(PHASES))
        return {phase: float(total) for phase, total in zip(PHASES, sums, strict=True) if total > 0}

    def total(self, *phases: str) -> float:
        """Return the seconds in these phases."""
        return sum(self.totals.get(phase, 0.0) for phase in phases)

    def exposed_total(self, *phases: str) -> float:
        """Return the seconds in these phases during which the device had no earlier work left."""
        return float(self.exposed[self.in_phase(*phases)].sum())

    def between(self, spans: Mask, times: Floats) -> Floats:
        """Return the seconds of these spans between each time and the next."""
        so_far = np.concatenate([[0], np.cumsum(np.where(spans, self.durations, 0))])
        return np.diff(np.asarray(np.interp(times, self.edges, so_far), float))

    def per_step(self, *phases: str) -> Floats:
        """Return the seconds of these phases in each step."""
        return self.between(self.in_phase(*phases), self.step_edges)

    def span_at(self, times: Floats) -> Ints:
        """Return the index of the span that holds each time."""
        return np.clip(np.searchsorted(self.edges, times, side="right") - 1, 0, len(self.label) - 1)

    def runs(self, spans: Mask, having: str | None = None) -> int:
        """Return how many unbroken stretches these spans form, or how many of them include a phase."""
        number = np.cumsum(spans & ~np.concatenate([[False], spans[:-1]]))
        return len(np.unique(number[spans & self.in_phase(having) if having else spans]))

    def steps_of(self, trace: dict[str, Any]) -> range:
        """Return the indices of the steps that a trace lay in. It begins and ends just after a step does."""
        first, last = np.searchsorted(self.step_ends, [trace["start"] / 1e6, trace["end"] / 1e6], "right").tolist()
        return range(first, min(last + (not trace["steps"]), len(self.step_ends)))

    def in_rollout(self, times: Floats) -> bool:
        """Return whether most of these times lie in rollouts."""
        return bool((np.searchsorted(self.rollouts, times) % 2).mean() > 0.5)

    def split_at(self, time: float) -> int:
        """Make a span begin at this time, and return its index."""
        at = int(self.span_at(np.array([time]))[0])
        if self.edges[at] < time:
            self.edges = np.insert(self.edges, at + 1, time)
            self.label, self.phase = (np.insert(column, at + 1, column[at]) for column in (self.label, self.phase))
            at += 1
        vars(self).pop("durations", None)
        return at


def timeline_of(process: Process, wall_s: float) -> Timeline:
    """Build a process's timeline from its marks, and work out its steps, start-up, evaluation and shutdown."""
    marks = np.concatenate([table(process.marks, 2), [[process.end, 0]]])  # nothing is known past its end
    marks = marks[np.argsort(marks[:, 0], kind="stable")]
    edges = np.clip(np.concatenate([[0], marks[:, 0], [np.inf]]) / 1e6, 0, wall_s)
    label = np.concatenate([[0], marks[:, 1]]).astype(np.int64)
    timeline = Timeline(process, edges, label, np.full(len(label), PHASES.index("other")), np.zeros(0))
    for number in process.labels:
        kind = timeline.kind_of(number)[0]
        if (phase := _PHASE_OF_KIND.get(kind, kind)) in PHASES:
            timeline.phase[label == number] = PHASES.index(phase)
    timeline.step_ends = np.minimum(np.sort(_step_ends(timeline)), wall_s)
    _mark_loaders(timeline)
    _mark_evaluation(timeline)
    _mark_bare_compute(timeline)
    timeline.loop_start = min(_loop_start(timeline), wall_s)
    first = timeline.split_at(timeline.loop_start)
    timeline.phase[:first] = PHASES.index("startup")
    if process.facts().get("finished"):
        last = timeline.split_at(min(max(process.end / 1e6, timeline.loop_end), wall_s))
        timeline.phase[last:] = PHASES.index("shutdown")
    _mark_tracing(timeline)
    return timeline


def _step_ends(timeline: Timeline) -> Floats:
    """Return when each step ended: by explicit marks, else by cycles of updates, else by backward passes."""
    process = timeline.process
    if len(process.steps):
        return table(process.steps, 1)[:, 0] / 1e6
    updates = table(process.updates, 3)
    if len(updates):
        return updates[step_ending_updates(updates[:, 1].tolist(), updates[:, 2].tolist()), 0] / 1e6
    passing = timeline.of_kind(labels.BACKWARD, labels.COMMUNICATION, labels.GC, labels.PROFILER)
    begun = np.maximum.accumulate(np.where(passing, 0, np.arange(len(passing))))
    backward = np.flatnonzero(timeline.of_kind(labels.BACKWARD))
    return np.asarray(timeline.edges[backward[np.diff(begun[backward], append=-1) != 0] + 1], float)


def _mark_loaders(timeline: Timeline) -> None:
    """Give each loader's spans their phase. One whose batches lead to no learning is for evaluation."""
    learning = np.cumsum(timeline.of_kind(labels.BACKWARD, labels.COMPUTE))
    testing = np.cumsum(timeline.of_kind(labels.FORWARD_EVAL, labels.FORWARD_NO_GRAD, labels.EVALUATION))
    fetching = np.flatnonzero(timeline.of_kind(labels.INPUT, labels.FIRST_BATCH))
    # What followed each fetch, up to the next fetch from any loader.
    learnt, tested = (np.diff(count[np.append(fetching, -1)]) > 0 for count in (learning, testing))
    for site in timeline.process.sites("loader"):
        own = timeline.of_kind(*LOADER_KINDS, loader=site["number"])
        if not site.get("workers"):  # nothing starts, and the first batch is like any other
            timeline.phase[own] = PHASES.index("input")
        lessons, tests = np.count_nonzero(learnt[own[fetching]]), np.count_nonzero((tested & ~learnt)[own[fetching]])
        if learning[-1] and tests > lessons:
            timeline.phase[own] = PHASES.index("evaluation")


def _neighbours(among: Mask) -> tuple[Ints, Ints]:
    """Return for each span the nearest of `among` at or before it, and at or after it; else the first or last."""
    index = np.arange(len(among))
    before = np.maximum.accumulate(np.where(among, index, 0))
    after = np.minimum.accumulate(np.where(among, index, len(among) - 1)[::-1])[::-1]
    return before, after


def _mark_evaluation(timeline: Timeline) -> None:
    """Mark as evaluation the occasional passes without gradients, and whatever lies between its batches."""
    no_grad, other = timeline.of_kind(labels.FORWARD_NO_GRAD), timeline.of_kind(labels.OTHER)
    evaluation = PHASES.index("evaluation")
    collects = _find_rollouts(timeline)
    if collects or _learns_from_eval_mode(timeline):
        no_grad |= timeline.of_kind(labels.FORWARD_EVAL)
        timeline.phase[no_grad] = PHASES.index("forward")
    neutral = no_grad | other | timeline.in_phase("gc", "compile", "communication", "profiler")
    before, _ = _neighbours(~neutral)
    timeline.phase[no_grad & (timeline.phase[before] == evaluation)] = evaluation
    # A teacher or a target network runs without gradients in every step. What runs now and then is a test.
    left = no_grad & (timeline.phase != evaluation)
    if is_occasional(timeline.edges[:-1][left], timeline.step_ends) and not collects:
        timeline.phase[left] = evaluation
    before, after = _neighbours(~neutral | (timeline.phase == evaluation))
    timeline.phase[other & (timeline.phase[before] == evaluation) & (timeline.phase[after] == evaluation)] = evaluation


def is_occasional(times: Floats | Ints, step_ends: Floats | Ints) -> bool:
    """Return whether these times fall in at most about half of the steps."""
    return len(step_ends) > 2 and len(np.unique(np.searchsorted(step_ends, times))) <= len(step_ends) / 2 + 1


def _learns_from_eval_mode(timeline: Timeline) -> bool:
    """Return whether the traced passes in eval mode led to a loss, as an attack's or pseudo-labels' do."""
    rows = (row for trace in timeline.process.of_type("trace") for row in trace.get("operations", ()))
    passes = [row for row in rows if timeline.kind_of(row["label"])[0] == labels.FORWARD_EVAL]
    return sum(row["seconds"] * (1 if row["use"] == "learned" else -1) for row in passes) > 0


def _find_rollouts(timeline: Timeline) -> bool:
    """Note the stretches in which an agent collects experience, and return whether there are any.

    They are passes without gradients and without a loader, many in a row, on smaller inputs than training's. Unlike
    tests, they begin before the first step, and their inputs are new each time.
    """
    process, ends = timeline.process, timeline.step_ends
    times = timeline.edges[:-1][timeline.of_kind(labels.FORWARD_NO_GRAD, labels.FORWARD_EVAL)]
    acting, learning = ([s["shape"] for s in process.sites(what) if s.get("shape")] for what in ("inference", "model"))
    if not (len(times) and len(ends) and acting and learning) or times[0] > ends[0]:
        return False
    _, firsts, counts = np.unique(np.searchsorted(ends, times), return_index=True, return_counts=True)
    has_loader = (timeline.of_kind(*LOADER_KINDS) & timeline.in_phase("evaluation")).any()
    checksums = [site["checksum"] for site in process.sites("inference") if site.get("checksum") is not None]
    is_test = has_loader or (len(checksums) > 1 and len(set(checksums)) == 1)
    if is_test or np.median(counts) < 4 or np.prod(acting[-1]) >= max(map(np.prod, learning)):
        return False
    timeline.rollouts = np.stack([times[firsts], times[firsts + counts - 1]], axis=1).ravel()
    return True


def _mark_tracing(timeline: Timeline) -> None:
    """Give the profiler what a traced step took beyond a usual one, up to what tracing can have cost."""
    traces = [
        trace for trace in timeline.process.of_type("trace") if trace["kind"] != "inference" and "overhead_s" in trace
    ]
    if not traces or not len(timeline.step_ends):
        return
    costs = {phase: timeline.per_step(phase) for phase in (*MODEL_PHASES, "other")}
    untraced = np.ones(len(timeline.step_ends), bool)
    untraced[[step for trace in traces for step in timeline.steps_of(trace)]] = False
    share = np.zeros(len(timeline.label))
    for trace in traces if untraced.any() else ():
        inside = (timeline.edges[:-1] >= trace["start"] / 1e6) & (timeline.edges[1:] <= trace["end"] / 1e6 + 1e-4)
        spent = {phase: timeline.durations[inside & timeline.in_phase(phase)].sum() for phase in costs}
        usual = {
            phase: np.median(each[untraced]) * trace.get("part", len(timeline.steps_of(trace)))
            for phase, each in costs.items()
        }
        excess = {phase: spent[phase] - usual[phase] for phase in costs if spent[phase] > usual[phase]}
        for phase, extra in excess.items():
            credible = min(1.0, trace["overhead_s"] / sum(excess.values()))
            share[inside & timeline.in_phase(phase)] = credible * extra / spent[phase]
    spans = np.flatnonzero(share)
    timeline.edges = np.insert(timeline.edges, spans + 1, (timeline.edges[:-1] + share * timeline.durations)[spans])
    timeline.label = np.insert(timeline.label, spans, timeline.label[spans])
    timeline.phase = np.insert(timeline.phase, spans, PHASES.index("profiler"))
    vars(timeline).pop("durations")


def _mark_bare_compute(timeline: Timeline) -> None:
    """Mark what precedes each backward pass as compute, if a model without modules has no timed forward pass."""
    backward = timeline.of_kind(labels.BACKWARD)
    if backward.any() and not timeline.of_kind(labels.FORWARD).any():
        timeline.phase[:-1][backward[1:] & timeline.of_kind(labels.OTHER)[:-1]] = PHASES.index("compute")


def _loop_start(timeline: Timeline) -> float:
    """Return when the first step began."""
    ends, edges = timeline.step_ends, timeline.edges
    if not len(ends):
        return _end_of_imports(timeline.process)
    learning = np.flatnonzero(timeline.of_kind(labels.BACKWARD, labels.COMPUTE) & (edges[:-1] < ends[0]))
    first = learning[0] if len(learning) else int(timeline.span_at(ends[:1])[0])
    training = ~timeline.in_phase("evaluation")
    for kinds in ([labels.LOADER_START], [labels.FIRST_BATCH]):
        if len(passes := np.flatnonzero((timeline.of_kind(*kinds) & training)[:first])):
            return float(edges[passes[-1]])
    known = np.flatnonzero(timeline.of_kind(labels.FORWARD, labels.COMPUTE, labels.BACKWARD)[: first + 1])
    # Without a loader nothing marks the beginning, so the first step is taken to be as long as the next.
    typical = float(np.median(np.diff(ends[:6]))) if len(ends) > 1 else 0.0
    if not len(known) and len(ends) == 1:
        return _end_of_imports(timeline.process)
    return float(max(0.0, min([ends[0] - typical, *edges[known[:1]]])))


def _end_of_imports(process: Process) -> float:
    """Return when the script first did something other than import."""
    end = process.header["at"]
    strays = 0
    for at, _, stack, _, _ in table(process.samples, 5)[:5000].tolist():
        frames = process.stacks[stack].frames if stack in process.stacks else ()
        if any(frame.file.startswith("<frozen importlib") for frame in frames) or not any(f.is_users for f in frames):
            end, strays = at, 0
        elif (strays := strays + 1) > 3:
            break
    return float(end / 1e6)
