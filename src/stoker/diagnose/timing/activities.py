"""Groups stack samples into activities: a line of the user's, the call beneath it, and the time that they took."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stoker.diagnose.code import Code
from stoker.diagnose.findings import Location
from stoker.diagnose.timing.timeline import PHASES, Floats, Timeline, table
from stoker.record import labels
from stoker.record.types import Frame, Stack

LoopFunctions = Container[tuple[str, str]]  # the file and name of each function that runs the training loop
_DECORATORS = "torch.utils._contextlib", "torch.amp.autocast_mode", "contextlib"
_COMPILERS = "numba.core.dispatcher", "stoker.kernels.compiler"
# Calls too quick to be what a sample waited for.
_TRIVIAL = re.compile(
    r"(^|\.)(append|len|range|enumerate|zip|isinstance|size|dim|detach|view|time|perf_counter|get|items)$"
)


@dataclass(frozen=True)
class CallSite:
    """A sampled stack, divided into the user's frames and the library calls beneath them."""

    users: tuple[Frame, ...]  # outermost first
    beneath: tuple[Frame, ...]  # the library frames under the last of them
    native: str  # the compiled function that the last user's frame was calling, if it was
    lines: tuple[Location, ...]  # that the time belongs to, likeliest first
    late: bool
    importing: bool
    under_library: Frame | None  # the first user's frame that a library called, as a framework calls a hook

    @property
    def call_path(self) -> str:
        """The names of all calls beneath the user's line, as one string for patterns to match."""
        return " ".join([*(f"{frame.module}.{frame.function}" for frame in self.beneath), self.native]).strip()

    @property
    def callee(self) -> str:
        """The call beneath the line, as the user would name it."""
        for frame in self.beneath:
            if not frame.function.endswith(
                ("_call_impl", "wrapper", "decorate_context", "<lambda>", "inner", "error_handler")
            ):
                return f"{frame.module.partition('.')[0]}.{frame.function.replace('.<locals>', '')}"
        return self.native


def call_site_of(stack: Stack, code: Code, loop_functions: LoopFunctions) -> CallSite:
    """Return the call site of a stack, using the source to tell which line and native call it was in."""
    frames = stack.frames
    own = [n for n, frame in enumerate(frames) if frame.is_users]
    beneath = frames[own[-1] + 1 :] if own else frames
    # Numba loads or compiles a kernel at its first use, which is as unavoidable as an import.
    importing = any(f.file.startswith("<frozen importlib") or f.module.startswith(_COMPILERS) for f in beneath)
    if not own:
        return CallSite((), beneath, "", (), stack.late, importing, None)
    leaf, native = frames[own[-1]], ""
    source, lines = code.file(leaf.file), [leaf.line]
    if not beneath:
        native = source.callee(leaf) or ""
        # The collector's first Python code is the probe's own callback, which is no sign that it had not begun.
        native = "" if stack.entering and native != "gc.collect" else native
        unseen = source.unseen_lines(leaf)
        if native and not (unseen and _TRIVIAL.search(native)):
            lines += unseen[:1] if stack.late else []
        elif unseen:
            native, lines = "", unseen
    callers = [frame for frame in frames if not frame.module.startswith(_DECORATORS)]
    called = (f for by, f in pairwise(callers) if f.is_users and not by.is_users and f.function != "<module>")
    hooked = (frame for frame in called if (frame.file, frame.function) not in loop_functions)
    return CallSite(
        tuple(frames[n] for n in own),
        beneath,
        native,
        tuple(Location(leaf.file, line) for line in dict.fromkeys(lines)),
        stack.late,
        importing or source.is_import(leaf.line),
        next(hooked, None),
    )


@dataclass(eq=False)
class Activity:
    """All the samples of one stack under one label and in one phase."""

    call_site: CallSite
    kind: str  # the label under which it ran
    loader: int | None
    phase: str
    host_s: float
    cpu_s: float
    times: Floats
    weights: Floats  # of each sample, counting only what held the device up
    frames: tuple[Frame, ...] = ()  # the whole stack, outermost first

    @property
    def seconds(self) -> float:
        """The time for which this held the device up. Without a device, it equals `host_s`."""
        return float(self.weights.sum())


def activities_of(timeline: Timeline, code: Code, loop_functions: LoopFunctions) -> list[Activity]:
    """Return a process's activities. Their samples are scaled to the timeline's exact time for each label."""
    process = timeline.process
    rows = table(process.samples, 5)
    if not len(rows):
        return []
    times, label, weights = rows[:, 0] / 1e6, rows[:, 1], np.maximum(rows[:, 3], 1) / 1e6
    spans = timeline.span_at(times)
    on_thread = np.isin(label, [number for number, name in process.labels.items() if name == labels.THREAD])
    # A sample that lands in a span which was added afterwards still belongs to the label that it saw.
    for back in (1, 2):
        strayed = ~on_thread & (timeline.label[spans] != label) & (timeline.label[np.maximum(spans - back, 0)] == label)
        spans = np.where(strayed, spans - back, spans)
    phase = timeline.phase[spans]

    cells, width = label * len(PHASES) + phase, (max(label.max(), timeline.label.max()) + 1) * len(PHASES)
    exact = np.bincount(timeline.label * len(PHASES) + timeline.phase, timeline.durations, width)
    sampled = np.bincount(cells, weights, width)
    # The process was not sampled before the probe began or after it ended, so those phases are not stretched.
    scale = np.minimum(exact[cells] / sampled[cells], np.where(np.isin(phase, [0, len(PHASES) - 1]), 1, 2))
    weights = weights * np.where(on_thread, 1, scale)
    into, lags = times - timeline.edges[spans], timeline.lags[spans]
    exposure = np.where(lags > 0, np.clip((into - lags) / np.maximum(np.minimum(weights, into), 1e-6), 0, 1), 1)

    keys = rows[:, 2] * width + cells
    order = np.argsort(keys, kind="stable")
    call_sites: dict[int, CallSite] = {}
    found = []
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        first = members[0]
        if (stack := int(rows[first, 2])) in process.stacks and PHASES[phase[first]] != "profiler":
            call_site = call_sites[stack] = call_sites.get(stack) or call_site_of(
                process.stacks[stack], code, loop_functions
            )
            host_s, cpu_s = float(weights[members].sum()), float(rows[members, 4].sum() / 1e6)
            kind, loader = timeline.kind_of(int(label[first]))
            exposed, frames = weights[members] * exposure[members], process.stacks[stack].frames
            found.append(
                Activity(call_site, kind, loader, PHASES[phase[first]], host_s, cpu_s, times[members], exposed, frames)
            )
    return found


def total(activities: Iterable[Activity]) -> float:
    """Return the time for which these activities held the device up."""
    return sum(activity.seconds for activity in activities)


def host_total(activities: Iterable[Activity]) -> float:
    """Return the host's time for these activities, whether or not the device was busy meanwhile."""
    return sum(activity.host_s for activity in activities)


def longest(activities: Iterable[Activity]) -> Activity:
    """Return the activity that took the most host time."""
    return max(activities, key=lambda activity: activity.host_s)


def hottest_lines(activities: Sequence[Activity]) -> list[Location]:
    """Return the lines to blame: the hottest, the one that called its function, then other hot lines and callers."""
    own: Counter[Location] = Counter()
    for activity in activities:
        for rank, line in enumerate(activity.call_site.lines[:2]):
            own[line] += activity.host_s / (1 + 2 * rank)  # type: ignore[assignment]
    if not own:
        return []
    (best, most), *others = own.most_common(3)
    leader = longest(a for a in activities if best in a.call_site.lines).call_site
    # The line that started a framework explains nothing, so the callers begin at its hook.
    outermost = leader.users.index(leader.under_library) if leader.under_library else 0
    callers = [Location(frame.file, frame.line) for frame in reversed(leader.users[outermost:-1])]
    callers = [caller for caller in dict.fromkeys(callers) if caller != best]
    return [best, *callers[:1], *(line for line, weight in others if weight > most / 5), *callers[1:]]


def main_callee(activities: Sequence[Activity]) -> str:
    """Return the call in which most time went, or "" for the user's own Python or if no call stands out."""
    callees: Counter[str] = Counter()
    for activity in activities:
        callees[activity.call_site.callee] += activity.host_s  # type: ignore[assignment]
    name, most = callees.most_common(1)[0]
    return name if most >= 0.4 * callees.total() else ""
