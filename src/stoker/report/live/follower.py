"""Follows a run through its folder alone. It uses no process id, and compares no two machines' clocks."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.diagnose.diagnosis import diagnose
from stoker.diagnose.run import Track
from stoker.diagnose.standstill.judging import Standstill, final_standstill
from stoker.record import labels
from stoker.record.reader import RecordReader, frozen
from stoker.record.snapshots import ranks_of
from stoker.record.types import Process, Record
from stoker.report.files import UNREADABLE
from stoker.report.json_report import as_json

WAITING, RUNNING, ENDED, SILENT = "waiting", "running", "ended", "silent"
SILENCE_S = 10.0  # a live run writes at least every 4 s
_DIAGNOSIS_SHARE = 0.1  # of the time
_RECENT_S, _RECENT_STEPS = 10.0, 5


class RankStatus(NamedTuple):
    """One row of the table of ranks."""

    rank: int
    host: str
    steps: int
    steps_per_s: float | None  # lately
    phases: dict[str, float]  # the seconds of its loop
    label: str  # of what it is doing now


@dataclass
class Status:
    """What is known of a run at one moment. `report` has the keys of `report.json`, and may be a little older."""

    state: str
    elapsed_s: float = 0.0
    command: list[str] = field(default_factory=list)
    ranks: list[RankStatus] = field(default_factory=list)
    report: dict[str, Any] | None = None
    standstill: Standstill | None = None
    epoch: dict[str, Any] | None = None  # the trainer's latest metrics


class _Diagnosed(NamedTuple):
    """A rank as the latest diagnosis found it."""

    steps: int
    counted: int  # by its pulse at that time, which counts each optimizer's update
    steps_per_s: float | None
    phases: dict[str, float]


class Follower:
    """Reads only what is new in the record, and diagnoses it as often as a tenth of one core allows."""

    def __init__(self, folder: Path) -> None:
        self._reader = RecordReader(folder)
        self._grew = time.monotonic()
        self._diagnose_at = 0.0
        self._is_stale = False
        self._report: dict[str, Any] | None = None
        self._diagnosed: dict[int, _Diagnosed] = {}

    def status(self) -> Status:
        if self._reader.read():
            self._grew, self._is_stale = time.monotonic(), True
        record = self._reader.record()
        if not record.processes and record.monitor is None:
            self._report, self._diagnosed = None, {}
            return Status(WAITING)
        monitor = record.monitor or Process({})
        times = [event["at"] for kind in ("system", "alive", "exit") for event in monitor.of_type(kind)[-1:]]
        elapsed_s = max([0, *times] if times else [0, *(each.end for each in record.processes)]) / 1e6
        is_silent = time.monotonic() - self._grew > _longest_silence_s(record, elapsed_s)
        state = ENDED if monitor.of_type("exit") else SILENT if is_silent else RUNNING
        if self._is_stale and (state != RUNNING or time.monotonic() >= self._diagnose_at):
            self._diagnose(record)
        status = Status(state, elapsed_s, monitor.header.get("command", []), self._ranks(record), self._report)
        with contextlib.suppress(*UNREADABLE):
            status.standstill = final_standstill(record)
        status.epoch = next((event for each in record.processes for event in each.of_type("epoch")[-1:]), None)
        return status

    def _diagnose(self, record: Record) -> None:
        began = time.monotonic()
        with contextlib.suppress(*UNREADABLE):  # what is missing may come with the next lines
            diagnosis = diagnose(frozen(record))
            self._report = as_json(diagnosis)
            self._diagnosed = {track.rank: _diagnosed(track) for track in diagnosis.run.ranks}
        now = time.monotonic()
        self._is_stale, self._diagnose_at = False, began + (now - began) / _DIAGNOSIS_SHARE

    def _ranks(self, record: Record) -> list[RankStatus]:
        processes = {process.pulse["rank"][0]: process for process in ranks_of(record)}
        rows = []
        for rank in sorted(processes or self._diagnosed):
            known, process = self._diagnosed.get(rank, _Diagnosed(0, 0, None, {})), processes.get(rank, Process({}))
            counted = process.pulse.get("steps", 0)
            steps = round(known.steps * counted / known.counted) if known.counted else counted or known.steps
            label = process.labels.get(process.pulse.get("label", -1), "").partition(":")[0]
            label = "ended" if process.pulse.get("ended") else "" if process.dumps else label
            label = "startup" if label == labels.OTHER and not steps else label
            rows.append(RankStatus(rank, process.header.get("host", ""), steps, known.steps_per_s, known.phases, label))
        return rows


def _longest_silence_s(record: Record, elapsed_s: float) -> float:
    """Return after how long a silence the run is taken to be dead. Before pulses, a long run wrote less often."""
    return SILENCE_S if any(each.pulse for each in record.processes) else max(SILENCE_S, elapsed_s / 500)


def _diagnosed(track: Track) -> _Diagnosed:
    timeline = track.timeline
    ends = timeline.step_ends
    first = min(int(np.searchsorted(ends, timeline.loop_end - _RECENT_S)), max(0, len(ends) - 1 - _RECENT_STEPS))
    lately = (len(ends) - 1 - first) / float(ends[-1] - ends[first]) if len(ends) and ends[-1] > ends[first] else None
    phases = {phase: spent for phase, spent in timeline.totals.items() if phase not in ("startup", "shutdown")}
    return _Diagnosed(track.steps, track.process.pulse.get("steps", 0), lately, phases)
