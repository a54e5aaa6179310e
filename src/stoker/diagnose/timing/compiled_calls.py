"""Gives the calls of JAX's and TensorFlow's functions their phases, and JAX's steps the times at which they ended.

JAX returns from a call before its work is done. Until it is, the host's time belongs to that work, whatever the host
does meanwhile: waiting costs it nothing more, and neither does Python that finishes first.
"""

from array import array
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.diagnose.timing.timeline import LOADER_KINDS, Ints, is_occasional, table
from stoker.record import labels
from stoker.record.steps import step_ending_updates
from stoker.record.types import Process

_OVERLAPPED = labels.OTHER, labels.CALLBACKS, labels.EVALUATION, labels.FORWARD_EVAL, labels.CHECKPOINT, *LOADER_KINDS


def with_calls_resolved(process: Process) -> Process:
    """Return a process whose marks, samples and steps use only the labels and times that a timeline expects."""
    called = [number for number, name in process.labels.items() if name.startswith(f"{labels.CALL}:")]
    if not called or not len(process.marks):
        return process
    names = dict(process.labels)
    number = {name: label for label, name in names.items()}
    for name in (labels.AWAITING_COMPUTE, labels.AWAITING_EVALUATION, labels.AWAITING_OPERATIONS):
        names[number.setdefault(name, max(names) + 1)] = name
    marks, samples = table(process.marks, 2), table(process.samples, 5).copy()
    marks = marks[np.argsort(marks[:, 0], kind="stable")]
    work = np.array([each for event in process.of_type("dispatches") for each in event["rows"]], np.int64).reshape(
        -1, 3
    )
    ends = _dispatched_steps(process)
    functions = {site["label"]: site for site in process.sites("function")}
    testing = [label for label in called if _evaluates(label, functions, marks, work, ends)]

    learning = [number[labels.COMPUTE], number[labels.FORWARD], *(n for n in functions if functions[n]["learns"])]
    began = marks[np.isin(marks[:, 1], learning), 0]
    start = began[0] if len(began) else 2 * ends[0] - ends[1] if len(ends) > 1 else process.end
    work = work[work[:, 0] >= start]
    long_waits = _long_waits(marks, number[labels.AWAITING_OPERATIONS], ends, process.end)

    def resolved(times: Ints, given: Ints) -> Ints:
        waits = given == number[labels.AWAITING_OPERATIONS]
        found = np.where(np.isin(given, called), number[labels.COMPUTE], given)
        found[np.isin(given, testing)] = number[labels.FORWARD_EVAL]
        found[waits] = number[labels.AWAITING_COMPUTE]
        found[waits & long_waits[np.searchsorted(marks[:, 0], times, "right") - 1]] = number[labels.AWAITING_EVALUATION]
        found[(found != given) & (times < start)] = number[labels.OTHER]
        return found

    overlapped = [label for label, name in names.items() if name.partition(":")[0] in _OVERLAPPED]
    evaluating = [number[labels.EVALUATION], number[labels.FORWARD_EVAL]]

    def owned(times: Ints, given: Ints, side: Any) -> Ints:
        running = np.minimum(np.searchsorted(work[:, 1], times, side), len(work) - 1)
        done = work[running, 1] + (side == "left")
        busy = (work[running, 0] <= times) & (times < done) & np.isin(given, overlapped)
        tests = np.isin(work[running, 2], testing)
        found = np.where(busy & ~tests, number[labels.AWAITING_COMPUTE], given)
        return np.where(busy & tests & ~np.isin(given, evaluating), number[labels.AWAITING_EVALUATION], found)

    times, label = marks[:, 0], resolved(marks[:, 0], marks[:, 1])
    samples[:, 1] = resolved(samples[:, 0], samples[:, 1])
    steps, updates = table(process.steps, 1).copy(), table(process.updates, 3).copy()
    if len(work):
        work[:, 1] = np.maximum.accumulate(work[:, 1])
        times = np.union1d(times, work[:, :2])
        label = owned(times, label[np.maximum(np.searchsorted(marks[:, 0], times, "right") - 1, 0)], "right")
        changes = np.append(True, label[1:] != label[:-1])
        times, label = times[changes], label[changes]
        samples[:, 1] = owned(samples[:, 0], samples[:, 1], "left")  # a sample that ends a wait belongs to it
        for rows in (steps, updates):
            last = np.searchsorted(work[:, 0], rows[:, 0], "right") - 1
            rows[:, 0] = np.maximum(rows[:, 0], np.where(last >= 0, work[last, 1], 0))
    return replace(
        process,
        labels={label: name for label, name in names.items() if label not in called},
        marks=_flat(np.stack([times, label], axis=1)),
        samples=_flat(samples),
        steps=_flat(steps),
        updates=_flat(updates),
    )


def _flat(rows: Ints) -> "array[int]":
    return array("q", rows.astype(np.int64).tobytes())


def _dispatched_steps(process: Process) -> Ints:
    updates = table(process.updates, 3)
    if len(process.steps) or not len(updates):
        return table(process.steps, 1)[:, 0]
    return updates[step_ending_updates(updates[:, 1].tolist(), updates[:, 2].tolist()), 0]


def _evaluates(label: int, functions: dict[int, dict[str, Any]], marks: Ints, work: Ints, ends: Ints) -> bool:
    """Return whether a function is a test: it takes no gradient, runs now and then, and is not an agent's rollout."""
    function = functions.get(label, {})
    if function.get("learns") or function.get("evaluates"):
        return not function["learns"]
    times = np.concatenate([marks[marks[:, 1] == label, 0], work[work[:, 2] == label, 0]])
    if not len(times) or not is_occasional(times, ends):
        return False
    # A rollout precedes each round of updates, the first too, and acts on far fewer samples than they learn from.
    learnt_from = max((each["batch_size"] or 0 for each in functions.values() if each["learns"]), default=0)
    is_smaller = 2 * (function.get("batch_size") or 1) <= learnt_from or not learnt_from
    return not (np.count_nonzero(times < ends[0]) >= 16 and is_smaller)


def _long_waits(marks: Ints, label: int, ends: Ints, end: int) -> Any:
    """Return a mask of the marks that begin an occasional wait for more eager work than steps can have left behind."""
    usual = np.diff(ends).mean() if len(ends) > 1 else np.inf
    long = (marks[:, 1] == label) & (np.diff(marks[:, 0], append=end) > 2 * usual)
    return long & is_occasional(marks[long, 0], ends)
