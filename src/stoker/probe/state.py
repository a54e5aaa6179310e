"""`Probe`, the profiler's state in one process."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from stoker.host.code import PACKAGE
from stoker.probe.config import ProbeConfig
from stoker.probe.patching import Patches
from stoker.probe.sampler import Sampler
from stoker.probe.stacks import Stacks
from stoker.probe.timeline import TimelineRecorder
from stoker.record import live
from stoker.record.steps import step_ending_updates
from stoker.record.writer import FOLDER, WARNED, Writer, host_name

_FLUSH_NS, _TIMED_STEPS = 400_000_000, 32
_MOST_WAITS = 500  # of a millisecond each, for the flush of another thread


def is_milestone(count: int) -> bool:
    """Return whether a count is 1, 2, 4, 8 and so on. What is too costly for every step is done at these."""
    return count & (count - 1) == 0


class Probe:
    """The timeline, sampler, patches and counts of this process. Hooks act on it, and a forked child starts anew."""

    def __init__(self, config: ProbeConfig) -> None:
        self.config = config
        self.patches = Patches(self.fail)
        self.before_flush: list[Callable[[], None]] = []
        self.at_flush: list[Callable[[], None]] = []  # unlike those before it, any thread may call these
        self.after_fork: list[Callable[[], None]] = []
        self.at_milestone: list[Callable[[], None]] = []
        self.at_sample: list[Callable[[int], None]] = []
        self.at_exit: list[Callable[[], None]] = []
        self.after_step: list[Callable[[int], None]] = []  # each gets the optimizer's number, or 0
        self.active = True
        self._begin()

    def _begin(self) -> None:
        now, elapsed = perf_counter_ns(), time.time() - self.config.began
        host = host_name()
        header = {"host": host, "pid": os.getpid(), "parent": os.getppid(), "at": max(0, int(elapsed * 1e6))}
        header["package"] = PACKAGE
        self.writer = live.writer = Writer(self.config.run, f"{host}-{os.getpid()}-{header['at']}", header)
        self.timeline = TimelineRecorder(self.writer, now - int(elapsed * 1e9))
        self.stacks = Stacks(self.writer)
        self.sampler = Sampler(self.timeline, self.stacks, self._after_sample, self.fail)
        self.batches = self.marked_steps = self.updates = self.backwards = 0
        self.flushed_ns, self._flusher = now, 0
        self.step_ends: deque[int] = deque(maxlen=_TIMED_STEPS)  # the latest
        self._facts: dict[str, Any] = {}
        self._history: tuple[list[int], list[int]] = [], []
        self._recount_at = 0
        self._pid = os.getpid()
        self.note_facts(by_signal=self.sampler.start())

    def begin_in_child(self) -> None:
        """Start a new record file and timeline after a fork."""
        if self.active:
            self.sampler.abandon()
            self._begin()
            for reset in self.after_fork:
                reset()

    def on_timeline(self, claim: bool = False) -> bool:
        """Return whether the calling thread is the one whose time is recorded.

        That is the main thread, unless another does the first training work, and takes over by calling this with
        `claim`.
        """
        timeline = self.timeline
        if claim and timeline.owner != get_ident() and not (self.backwards or self.updates or self.marked_steps):
            timeline.owner = get_ident()
            self.note_facts(by_signal=False)
        return timeline.owner == get_ident() and self.active

    def timed(self, owner: Any, name: str, label: int, package: str | None = None) -> None:
        """Put the calls of a function under a label, also where `package` has exported it."""
        self.patches.around_exported(
            owner, package, name, lambda *_: self.timeline.enter(label) if self.on_timeline() else None, self.leave
        )

    def leave(self, previous: int, _: Any = None) -> None:
        """Go back to the label that was current before a hooked call."""
        self.timeline.enter(previous)
        if self.config.max_seconds is not None and sys.exception() is not None and self._out_of_time():
            self._stop_early()  # most likely another rank has just stopped

    def note_facts(self, **facts: Any) -> None:
        """Record those of these facts whose values have changed."""
        if changed := {name: value for name, value in facts.items() if self._facts.get(name, ...) != value}:
            self._facts |= changed
            self.writer.add("facts", facts=changed)

    def note_site(self, what: str, **fields: Any) -> None:
        """Record where in the user's code something happens."""
        at = self.timeline.microseconds(perf_counter_ns())
        self.writer.add("site", what=what, at=at, stack=self.stacks.here(), **fields)

    def mark_step(self) -> None:
        """Record the end of a step, as the script or its framework announces it."""
        self.timeline.steps.append((perf_counter_ns(),))
        self.marked_steps += 1
        self._progress(self.marked_steps, "step")
        self._limit(self.marked_steps)
        self._announce_step(0)

    def before_update(self, optimizer: int) -> None:
        """Enforce `max_steps` for several optimizers, where only the next update shows that a step has ended."""
        limit = self.config.max_steps
        if limit is not None and not self.marked_steps:
            self._history[0].append(optimizer)
            self._history[1].append(self.batches)
            if len(self._history[0]) > max(limit, self._recount_at):
                begun = len(step_ending_updates(*self._history))
                self._recount_at = len(self._history[0]) + limit - begun
                self._limit(begun - 1)

    def after_update(self, optimizer: int, only_optimizer: bool) -> None:
        """Record an optimizer's update, and stop the run if it has reached its limit."""
        self.timeline.updates.append((perf_counter_ns(), optimizer, self.batches))
        self.updates += 1
        self._progress(self.updates, "update")
        self._limit(self.updates if only_optimizer and not self.marked_steps else 0)
        if not self.marked_steps:
            self._announce_step(optimizer)

    def after_backward(self, updates_are_seen: bool) -> None:
        """Count a backward pass. It stands for a step in a script whose updates cannot be seen."""
        self.backwards += 1
        self._progress(self.backwards, "backward")
        self._limit(0 if updates_are_seen or self.marked_steps else self.backwards)
        if not (updates_are_seen or self.marked_steps):
            self._announce_step(0)

    def _announce_step(self, optimizer: int) -> None:
        for tell in self.after_step:
            tell(optimizer)

    def _progress(self, count: int, what: str) -> None:
        if what == "step" or (not self.marked_steps and (what == "update" or not self.updates)):
            self.step_ends.append(perf_counter_ns())
        if is_milestone(count):
            self.note_site(what)
            for look in self.at_milestone:
                look()
        self.tick(perf_counter_ns())

    def _limit(self, steps: int) -> None:
        if (self.config.max_steps is not None and steps >= self.config.max_steps) or self._out_of_time():
            self._stop_early()

    def _out_of_time(self) -> bool:
        limit = self.config.max_seconds
        return limit is not None and perf_counter_ns() - self.timeline.origin_ns > limit * 1e9

    def _stop_early(self) -> None:
        self.note_facts(stopped_early=True)
        self.flush()
        raise SystemExit(0)

    def _after_sample(self, now: int) -> None:
        for look in self.at_sample:
            look(now)
        self.tick(now)

    def tick(self, now: int) -> None:
        """Flush the record if that is due."""
        if now - self.flushed_ns > _FLUSH_NS:
            self.flush()

    def flush(self, all_parts: bool = True) -> None:
        """Append what was measured since the last flush to the record. Without `all_parts`, no framework is asked."""
        thread = get_ident()
        if not self.active or self._pid != os.getpid() or self._flusher:
            return
        self._flusher = thread
        try:
            if all_parts:
                self.flushed_ns = perf_counter_ns()
            for add in [*self.before_flush, *self.at_flush] if all_parts else self.at_flush:
                add()
            self.timeline.write()
            self.writer.flush()
        except Exception as error:
            self.fail(error)
        finally:
            self._flusher = 0

    def flush_at_last(self) -> None:
        """Flush before the process ends, once any flush of another thread is done."""
        for _ in range(_MOST_WAITS):
            if self._flusher in (0, get_ident()) or self._pid != os.getpid():
                break
            time.sleep(0.001)
        self.flush()

    def stop(self) -> None:
        """Stop sampling, flush the record, and undo every patch."""
        self.sampler.stop()
        for finish in self.at_exit if self.active else ():
            finish()
        self.flush_at_last()
        self._deactivate()

    def _deactivate(self) -> None:
        self.active, live.writer = False, None
        self.timeline.owner, self.timeline.on_mark = 0, None
        self.patches.undo()

    def fail(self, error: Exception) -> None:
        """Stop profiling after an error of the probe's own, with one warning for the whole run. The script goes on."""
        if from_a_signal_handler(error):
            raise error
        if not self.active:
            return
        reason = f"{type(error).__name__}: {error}"
        self.sampler.stop()
        self._deactivate()
        with contextlib.suppress(Exception):
            self.note_facts(failed=reason)
            self.timeline.write()
            self.writer.flush()
        try:
            os.mkdir(os.path.join(self.config.run, FOLDER, WARNED))
        except OSError as refusal:
            if isinstance(refusal, FileExistsError) or os.environ.get("STOKER_PROBE_WARNED"):
                return
        os.environ["STOKER_PROBE_WARNED"] = "1"
        message = f"stoker: profiling stopped ({reason}). The run goes on.\n"
        os.write(2, message.encode(errors="replace"))


def from_a_signal_handler(error: Exception) -> bool:
    """Return whether the error came from one of the script's signal handlers, which may interrupt the probe."""
    import signal

    handlers = (signal.getsignal(number) for number in signal.valid_signals() if number != getattr(signal, "SIGURG", 0))
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is not None
