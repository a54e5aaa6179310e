"""Notices that a run has stopped moving, records where each process stands, and says so on stderr.

It runs on the monitor's thread, which may be in the training process. So it needs no NumPy, and reads little.
"""

import contextlib
import linecache
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stoker.diagnose.findings import seconds
from stoker.diagnose.standstill.judging import Standstill, shortest_s
from stoker.host import processes
from stoker.record.reader import RecordReader
from stoker.record.snapshots import OTHER, RANK, Call, ProcessState, ranks_of, snapshot_of
from stoker.record.types import Record
from stoker.record.writer import FOLDER, WARNED, Writer, host_name
from stoker.report.wording import visible

_LOOK_S, _SUSPENDED_S = 0.9, 5.0
_BUSY_CORES, _BUSY_BYTES_PER_S, _BUSY_LOOKS = 0.1, 100_000, 4
_MOST_SENTENCES = 8
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


class Sentry:
    """The lookout of a run's monitor. It times a standstill by its own clock, since the ranks' may differ.

    `signals` is a list to which the launcher adds each signal that it gets.
    """

    def __init__(self, folder: Path, signals: Sequence[int] = (), speaks: bool = True) -> None:
        self._reader = RecordReader(folder.absolute(), progress_only=True)
        self._warned = folder.absolute() / FOLDER / WARNED  # on a full disk, the only sign that a probe has failed
        self._signals, self._speaks = signals, speaks
        self._started_in = os.path.join(os.getcwd(), "")
        self._progress: dict[tuple[str, int, int], int] = {}
        self._usage: dict[int, deque[tuple[float, processes.Usage]]] = {}
        self._waits: dict[tuple[int, tuple[Call, ...]], tuple[str, str]] = {}
        self._looked = self._moved = time.monotonic()
        self._since = self._signals_seen = 0
        self._longest_s = self._worked_s = self._write_at_s = 0.0
        self._unwritten: dict[str, Any] | None = None
        self._is_standing = self._has_spoken = self._is_stopping = self._has_failed = self._had_steps = False

    def look(self, writer: Writer, at: int) -> None:
        self._note_signals(writer, at)
        if (now := time.monotonic()) - self._looked >= _LOOK_S and not self._has_failed:
            try:
                self._look(writer, at, now)
            except Exception as error:
                self._has_failed = True
                self._say(f"a hang would go unnoticed ({type(error).__name__}: {error}). The run goes on.")
            self._looked = time.monotonic()

    def finish(self, writer: Writer) -> None:
        self._note_signals(writer, self._since + int((time.monotonic() - self._moved) * 1e6))
        self._write(writer)

    def _note_signals(self, writer: Writer, at: int) -> None:
        for number in self._signals[self._signals_seen :]:
            self._signals_seen += 1
            if number in _STOPPING:  # from now on, the stacks are those of a shutdown
                self._is_stopping = True
                self._write(writer)
                writer.add("signal", at=at, number=number)

    def _look(self, writer: Writer, at: int, now: float) -> None:
        self._reader.read()
        record = self._reader.record()
        ranks = [process.pulse for process in ranks_of(record)]
        ago_s = self._moved_ago(record)
        if ago_s is None and (not ranks or (now - self._looked > _SUSPENDED_S and not self._is_standing)):
            ago_s = 0.0  # no Python has started yet, or the whole job was suspended
        if ago_s is not None:
            self._note_move(writer, at - int(ago_s * 1e6), now - ago_s)
            self._had_steps = any("steps" in pulse for pulse in ranks)
        quiet_s, least_s = now - self._moved, shortest_s(max((each.get("step", 0) for each in ranks), default=0) / 1e6)
        if quiet_s < least_s - 2 * _LOOK_S or (self._is_stopping and self._is_standing):
            return
        states = self._snapshot(record, now)  # a first one tells what each process has used so far
        standstill = Standstill(states, quiet_s, self._shown, self._longest_s, self._worked_s)
        if standstill.is_long_work:
            self._worked_s = quiet_s
        if quiet_s < least_s or not standstill.waits or self._warned.exists():
            return
        self._is_standing = True
        is_news = standstill.is_overdue and not self._has_spoken
        self._has_spoken |= is_news
        self._unwritten = {"at": at, "since": self._since, "longest_s": self._longest_s, "overdue": self._has_spoken}
        self._unwritten |= {"worked_s": self._worked_s, "processes": [asdict(state) for state in states]}
        if is_news or quiet_s >= self._write_at_s:
            self._write_at_s = 1.5 * quiet_s
            self._write(writer)
        if is_news:
            with contextlib.suppress(OSError):  # whoever reads this may kill the run at once
                writer.flush()
            self._say(standstill.headline(is_live=True), *standstill.sentences[:_MOST_SENTENCES])

    def _moved_ago(self, record: Record) -> float | None:
        """Return about how long ago a process last moved, or None if none has since the last look."""
        pulses = {(p.header["host"], p.header["pid"], p.header["at"]): p.pulse for p in record.processes if p.pulse}
        moved = [pulse for key, pulse in pulses.items() if pulse["progress"] > self._progress.get(key, 0)]
        self._progress = {key: pulse["progress"] for key, pulse in pulses.items()}
        return min((min((pulse["at"] - pulse["moved"]) / 1e6, _LOOK_S) for pulse in moved), default=None)

    def _note_move(self, writer: Writer, at: int, now: float) -> None:
        if self._is_standing:
            self._write(writer)
            writer.add("moved", at=at, since=self._since)
            self._longest_s = max(self._longest_s, (now - self._moved) * self._had_steps)
        if self._has_spoken and not self._is_stopping:
            self._say(f"the run moves again, after {seconds(now - self._moved)}.")
        self._since, self._moved, self._worked_s, self._write_at_s = at, now, 0.0, 0.0
        self._is_standing = self._has_spoken = self._is_stopping = False
        self._usage.clear()
        self._waits.clear()

    def _write(self, writer: Writer) -> None:
        if self._unwritten is not None:
            writer.add("standstill", **self._unwritten)
        self._unwritten = None

    def _snapshot(self, record: Record, now: float) -> list[ProcessState]:
        """Return the state of each process, with what the system says of those on this machine."""
        states = snapshot_of(record)
        local = [state for state in states if state.host == host_name() and state.state == "alive"]
        apart = {state.pid for state in local if state.role != OTHER}
        for state in local:
            state.state = processes.state_of(state.pid)
            if state.state == "alive":
                state.busy = self._is_busy(state.pid, apart, now)
                self._add_waits(state)
        return [state for state in states if state.state != "gone" or state.role == RANK]

    def _is_busy(self, pid: int, apart: set[int], now: float) -> bool | None:
        """Return whether a process has lately been at work, or a descendant that is no rank or worker."""
        usage = processes.usage_of(each for each in processes.family(pid) if each == pid or each not in apart)
        history = self._usage.setdefault(pid, deque(maxlen=_BUSY_LOOKS))
        history.append((now, usage))
        then, before = history[0]
        if then == now:
            return None
        is_computing = usage.cpu_s - before.cpu_s > _BUSY_CORES * (now - then)
        return is_computing or usage.moved_bytes - before.moved_bytes > _BUSY_BYTES_PER_S * (now - then)

    def _add_waits(self, state: ProcessState) -> None:
        for thread in state.threads:
            key, seen = (thread.id, tuple(thread.frames)), processes.wait_of(state.pid, thread.id)
            if seen[0]:  # a thread that polls is now and then seen awake
                self._waits[key] = seen
            thread.waits_in, thread.target = self._waits.get(key, seen)
            if thread.target:
                others = (each for each in processes.family(os.getpid()) if each not in (state.pid, os.getpid()))
                thread.holders = processes.holders_of(thread.target, others)
            thread.frames = [
                call._replace(source=linecache.getline(call.file, call.line).strip()[:200])
                if call.is_users and not call.source
                else call
                for call in thread.frames
            ]

    def _shown(self, file: str) -> str:
        return file.removeprefix(self._started_in)

    def _say(self, first: str, *rest: str) -> None:
        lines = [f"stoker: {first[0].lower()}{first[1:]}", *(f"stoker:   {each}" for each in rest)]
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # nobody listens
                print("\n".join(map(visible, lines)), file=sys.stderr, flush=True)
