"""Adds a pulse to each flush of the record, and keeps the record going while the training thread is in native code."""

import _thread
import contextlib
import os
import signal
import sys
import threading
from itertools import pairwise, repeat
from time import perf_counter_ns, sleep
from typing import Any

from stoker.host.launcher import launched_rank
from stoker.probe.standstill import dumps, threads
from stoker.probe.standstill.collectives import Collectives
from stoker.probe.state import Probe
from stoker.probe.timeline import GC
from stoker.record.writer import dump_path

_STAND_IN_S, _OVERDUE_NS = 0.5, 700_000_000
_QUIET_NS, _LONGEST_GAP_NS = 1_000_000_000, 3_000_000_000


class Pulse:
    """Writes what tells whether this process still moves: its progress, its label and, once it has stopped, its stacks.

    In a process that has threads anyway, one more stands in for a training thread that cannot run the sampler. It is in
    none of `threading`'s lists, takes no signal, and has no Python frame while it sleeps.
    """

    def __init__(self, probe: Probe) -> None:
        self.collectives = Collectives()
        self._probe = probe
        self._rank = launched_rank()
        self._dumps: dumps.StackDumps | None = None
        probe.at_flush.append(self._beat)
        probe.at_milestone.append(self.look_around)
        probe.at_exit.append(self._end)
        probe.after_fork.append(self._begin)
        patches = probe.patches
        patches.on_undo(self._stop_dumps)
        patches.around(os, "_exit", lambda *_: self._end(), probe.leave)
        patches.around(threading.Thread, "start", lambda *_: self._start_stand_in(), probe.leave)
        patches.around(threading.Thread, "_set_native_id", self._watch_new_thread, probe.leave)
        patches.around(signal, "signal", self._give_way, probe.leave)
        self._begin()

    def _begin(self) -> None:
        self._stop_dumps()
        self.collectives.clear()
        self._marks = self._progress = self._stacks_due = 0
        self._moved = perf_counter_ns()
        self._stacks: dict[str, Any] = {}
        self._has_stand_in = self._has_ended = False
        if self._probe.sampler.by_signal:
            with contextlib.suppress(OSError):
                self._dumps = dumps.StackDumps(dump_path(self._probe.writer.path))
        if threading.active_count() > 1:
            self._start_stand_in()
        self._probe.flush(all_parts=False)

    def look_around(self) -> None:
        """Note the rank, and whether a library has started threads. This must not be called from a signal handler."""
        self._rank = launched_rank()
        if not self._has_stand_in and _native_threads() > 1:
            self._start_stand_in()
        self._probe.flush(all_parts=False)

    def _watch_new_thread(self, *_: Any) -> None:
        """Set a timer for the thread that is just starting, which may take the GIL for good before the next pulse."""
        if (dumper := self._dumps) is not None and self._has_stand_in:
            dumper.add(threading.get_native_id())

    def _give_way(self, args: Any, _: Any) -> None:
        """Stop the dumps as the script takes their signal, or the sampler's, without which nothing puts them off."""
        if self._dumps is not None and args and args[0] in (dumps.SIGNAL, signal.SIGURG):
            self._stop_dumps()

    def _stop_dumps(self) -> None:
        stopped, self._dumps = self._dumps, None
        if stopped is not None:
            stopped.close()

    def _end(self) -> None:
        self._has_ended = True
        self._stop_dumps()

    def _start_stand_in(self) -> None:
        if self._has_stand_in or not self._probe.sampler.by_signal:  # otherwise the sampler has a thread
            return
        self._has_stand_in = True
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(all, (map(self._stand_in, map(sleep, repeat(_STAND_IN_S))),))
        except RuntimeError:  # Python is shutting down, or has no room for a thread
            self._has_stand_in = False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _stand_in(self, _: None) -> bool:
        """Flush the record if the training thread has not, and return whether there is reason to go on."""
        probe = self._probe
        if perf_counter_ns() - probe.flushed_ns > _OVERDUE_NS:
            probe.flush(all_parts=False)
        self._has_stand_in = probe.active and (_native_threads() > 2 or len(threads.python_threads(0)) > 1)
        return self._has_stand_in

    def _beat(self) -> None:
        probe, timeline, now = self._probe, self._probe.timeline, perf_counter_ns()
        marks, ends = timeline.marks[:], list(probe.step_ends)
        steps, counts = probe.marked_steps or probe.updates or probe.backwards, probe.marked_steps + probe.updates
        self._marks += len(marks) - 2 * sum(label == GC for _, label in marks)  # a stuck loop collects garbage too
        if self._marks + counts > self._progress:
            self._progress, self._stacks_due = self._marks + counts, 0
            self._moved = max([self._moved, *ends[-1:], *(at for at, _ in marks[-1:])])
        lengths = sorted(end - start for start, end in pairwise(ends))
        step_ns = lengths[len(lengths) // 2] if lengths else 0
        quiet_ns = now - self._moved
        is_quiet = quiet_ns > max(_QUIET_NS, 2 * step_ns)
        pulse: dict[str, Any] = {"progress": self._progress, "label": timeline.current, "rank": self._rank}
        pulse |= {"at": timeline.microseconds(now), "moved": timeline.microseconds(self._moved)}
        if ends:
            pulse |= {"steps": steps, "step": step_ns // 1000, "stepped": timeline.microseconds(ends[-1])}
        if self._has_ended:
            pulse["ended"] = True
            self._write_standing(self._error_stack(), is_native=False)
        elif is_quiet and now >= self._stacks_due:
            self._stacks_due = now + min(quiet_ns // 8, _LONGEST_GAP_NS)
            self._write_standing(threads.stacks(timeline.owner), is_native=now - probe.flushed_ns > _OVERDUE_NS)
        if groups := self.collectives.groups:
            pulse["entered"] = {name: group["entered"] for name, group in list(groups.items())}
        probe.writer.add("pulse", **pulse)
        if (dumper := self._dumps) is not None:
            # Without the stand-in, other threads may be running Python as the timers ring.
            watched = threads.python_threads(timeline.owner) if self._has_stand_in else []
            named = [(native, name) for _, native, name in watched] or [(os.getpid(), threading.main_thread().name)]
            probe.note_facts(dumped_threads=named)
            dumper.put_off([native for native, _ in named], repeats=self._has_stand_in)

    def _write_standing(self, stacks: list[dict[str, Any]], is_native: bool) -> None:
        standing = {
            "threads": stacks,
            "collectives": self.collectives.state(),
            "native": is_native,
            "progress": self._progress,
        }
        if standing != self._stacks:
            self._stacks = standing
            self._probe.writer.add("standing", **standing)

    def _error_stack(self) -> list[dict[str, Any]]:
        """Return the stack of the exception that ends the process, if one does."""
        frames, trace = [], getattr(sys, "last_traceback", None)
        while trace is not None:
            frames.append(threads.place(trace.tb_frame, trace.tb_lineno or 0))
            trace = trace.tb_next
        return [{"name": threading.main_thread().name, "id": os.getpid(), "frames": frames}] if frames else []


def _native_threads() -> int:
    try:
        return len(os.listdir("/proc/self/task"))
    except OSError:
        return 0
