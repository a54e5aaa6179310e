"""`trace.json`, in the Trace Event format that Perfetto opens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.timeline import MODEL_PHASES, PHASES, Ints
from stoker.record import labels

_MOST_SPANS, _MOST_WORKERS = 150_000, 200
_PHASES_ROW, _STEPS_ROW, _DEVICE_ROW = 1, 2, 3


def trace_of(run: ProfiledRun) -> dict[str, Any]:
    """Return the trace of a run's ranks, workers and machine counters, with a bounded number of spans."""
    workers = [track for track in run.tracks if track not in run.ranks and track.timeline.of_kind(labels.FETCH).any()]
    tracks = [*run.ranks, *workers[:_MOST_WORKERS]]
    events = [{"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "machine"}}, *_counters(run)]
    for pid, track in enumerate(tracks, 1):
        is_rank = track in run.ranks
        name = f"rank {track.rank}" if is_rank else f"worker {track.process.header['pid']}"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        budget = _MOST_SPANS // (2 * len(run.ranks) if is_rank else 2 * len(tracks))
        events += _rank_events(track, pid, budget) if is_rank else _worker_events(track, pid, budget)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _span(name: str, pid: int, row: int, start: float, end: float) -> dict[str, Any]:
    first, last = round(start * 1e6), round(end * 1e6)
    return {"ph": "X", "name": name, "pid": pid, "tid": row, "ts": first, "dur": last - first}


def _chosen(durations: Any, among: Any, budget: int) -> Ints:
    """Return the spans to show: all of them if they fit the budget, and otherwise the first and the longest."""
    spans = np.flatnonzero(among & (durations > 0))
    if len(spans) <= budget:
        return spans
    return np.union1d(spans[: budget // 2], spans[np.argpartition(-durations[spans], budget // 2)[: budget // 2]])


def _rank_events(track: Track, pid: int, budget: int) -> Iterator[dict[str, Any]]:
    timeline = track.timeline
    rows = {_PHASES_ROW: "phases", _STEPS_ROW: "steps"} | ({_DEVICE_ROW: "GPU"} if len(track.process.lags) else {})
    for row, name in rows.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": row, "args": {"name": name}}
    begins = np.flatnonzero(np.diff(timeline.phase, prepend=-1))  # neighbours of one phase are one span
    edges = timeline.edges[np.append(begins, len(timeline.phase))]
    on_device = np.maximum.accumulate(edges + np.append(timeline.lags[begins], 0))
    for span in _chosen(np.diff(edges), True, budget).tolist():
        name = PHASES[timeline.phase[begins[span]]]
        yield _span(name, pid, _PHASES_ROW, edges[span], edges[span + 1])
        if _DEVICE_ROW in rows and name in (*MODEL_PHASES, "communication", "evaluation"):
            yield _span(name, pid, _DEVICE_ROW, on_device[span], on_device[span + 1])
    for step in _chosen(np.diff(timeline.step_edges), True, budget // 4).tolist():
        yield _span(f"step {step + 1}", pid, _STEPS_ROW, timeline.step_edges[step], timeline.step_edges[step + 1])


def _worker_events(track: Track, pid: int, budget: int) -> Iterator[dict[str, Any]]:
    timeline = track.timeline
    for span in _chosen(timeline.durations, timeline.of_kind(labels.FETCH), budget).tolist():
        yield _span("make batch", pid, _PHASES_ROW, timeline.edges[span], timeline.edges[span + 1])


def _counters(run: ProfiledRun) -> Iterator[dict[str, Any]]:
    for before, reading in zip(run.system, run.system[1:], strict=False):
        cores = (reading["cpu_s"] - before["cpu_s"]) / max(reading["at"] - before["at"], 1) * 1e6
        values = {"cores in use": cores, "memory, MB": reading["rss"] / 1e6}
        values |= {f"GPU {gpu['index']} busy": gpu["busy"] for gpu in reading.get("gpus", ())}
        for name, value in values.items():
            yield {"ph": "C", "name": name, "pid": 0, "ts": reading["at"], "args": {"value": round(value, 3)}}
