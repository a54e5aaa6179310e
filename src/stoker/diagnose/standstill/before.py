"""Cuts a record off where its run stopped moving, so that no rule takes the wait for work."""

from array import array
from dataclasses import replace

from stoker.diagnose.standstill.judging import Standstill
from stoker.diagnose.timing.timeline import table
from stoker.record.snapshots import ranks_of
from stoker.record.types import Process, Record

_TABLES = {"marks": 2, "samples": 5, "updates": 3, "steps": 1, "lags": 2}


def record_before(record: Record, standstill: Standstill) -> Record:
    """Return the part of a record that came before a standstill."""
    moments = [round(state.moved * 1e6) for state in standstill.states]
    end = max([*moments, *(process.pulse.get("stepped", 0) for process in ranks_of(record))]) + 1

    def cut(process: Process) -> Process:
        events = {kind: [e for e in each if e.get("at", 0) <= end] for kind, each in process.events.items()}
        shorter = replace(process, end=min(process.end, end), events=events)
        for name, width in _TABLES.items():
            rows = table(getattr(process, name), width)
            setattr(shorter, name, array("q", rows[rows[:, 0] <= end].tobytes()))
        return shorter

    processes = [cut(process) for process in record.processes if process.header["at"] <= end]
    return replace(record, processes=processes, monitor=record.monitor and cut(record.monitor))
