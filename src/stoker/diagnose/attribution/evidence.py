"""Joins sampled activities with traced operations, to say what a line's work was for, however it was spelt."""

from collections.abc import Iterable, Sequence

import numpy as np

from stoker.diagnose.findings import Location
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, host_total
from stoker.diagnose.timing.timeline import LOADER_KINDS
from stoker.diagnose.timing.traces import Operation
from stoker.record import labels
from stoker.record.types import Frame
from stoker.record.uses import Use

IN_STEP = labels.OTHER, labels.COMPUTE, labels.FORWARD, labels.FORWARD_NO_GRAD, labels.FORWARD_EVAL


def operations_of(activity: Activity, track: Track) -> list[Operation] | None:
    """Return the operations that an activity's line ran, or None if no traced step came by that line."""
    lines = activity.call_site.lines[:2]
    found = next(filter(None, map(track.traces.beneath, lines)), [])
    return found if found or any(line in track.traces.hits for line in lines) else None


def main_use(operations: Sequence[Operation]) -> Use:
    """Return the use to which most of these operations' time was put."""
    spent = dict.fromkeys(Use, 0.0)
    for operation in operations:
        spent[operation.use] += operation.forward_s * (operation.use != Use.VIEW)
    return max(spent, key=spent.__getitem__)


def serves_training(activity: Activity, track: Track) -> bool:
    """Return whether an activity computes something that the loss or the weights depend on.

    For a line that was not traced, its place tells: after a batch or a forward pass, and before the backward pass.
    """
    if (operations := operations_of(activity, track)) is not None:
        use = main_use(operations)
        updates = use == Use.STORED and any(each.row["weights"] for each in operations)
        is_pending = use == Use.KEPT and any(each.row["builds_graph"] for each in operations)  # the trace ended first
        return bool(operations) and (use in (Use.LEARNED, Use.VIEW) or updates or is_pending)
    before, after = neighbours(activity, track)
    calls_torch = activity.call_site.call_path.startswith("torch")
    follows = before in (labels.FORWARD, labels.FORWARD_NO_GRAD, *LOADER_KINDS) or calls_torch
    return activity.phase == "compute" or (follows and after in (labels.FORWARD, labels.BACKWARD))


def neighbours(activity: Activity, track: Track) -> tuple[str, str]:
    """Return the labels that came before and after a typical sample of an activity that runs between them."""
    timeline = track.timeline
    span = int(timeline.span_at(activity.times[len(activity.times) // 2 :][:1])[0])

    def first(labelled: Iterable[np.int64]) -> str:
        kinds = (timeline.kind_of(int(label))[0] for label in labelled)
        return next((kind for kind in kinds if kind not in (labels.OTHER, labels.PROFILER, labels.GC)), "")

    return first(timeline.label[max(0, span - 32) : span][::-1]), first(timeline.label[span + 1 : span + 33])


def loops_around(frames: Sequence[Frame], track: Track, with_contexts: bool = False) -> list[Location]:
    """Return the loops that a stack is in, and if asked its `with` blocks, outermost first, apart from training's."""
    code, driving = track.run.code, track.loop_lines
    return [
        Location(frame.file, line)
        for frame in frames
        for line in code.file(frame.file).blocks(frame.line, driving.get(frame.file, set()), with_contexts)
    ]


def samples_of(operations: Sequence[Operation], track: Track) -> list[Activity]:
    """Return the activities on the lines of these operations. Their backward passes have no samples of their own."""
    in_steps = [each for each in track.activities if each.kind in IN_STEP and each.phase != "startup"]
    found: list[Activity] = []
    for depth in (1, 2, 3):  # the time of a function's last operators is sampled in its caller
        lines = {line for operation in operations for line in operation.lines[:depth]}
        found = [each for each in in_steps if lines.intersection(each.call_site.lines[:2])]
        if host_total(found) >= 0.6 * sum(each.forward_s for each in operations):
            break
    return found
