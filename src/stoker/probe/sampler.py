"""Samples the training thread's stack, and those of the threads that it waits for."""

import _thread
import gc
import sys
import time
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns, thread_time_ns
from types import FrameType

from stoker.probe.alarm import Alarm
from stoker.probe.stacks import Stacks
from stoker.probe.timeline import PROFILER, THREAD, TimelineRecorder

_LATE_NS = 400_000
_GOLDEN = 0.6180339887498949
_WAITING = ("threading.py", "queue.py", "selectors.py", "connection.py", "concurrent/futures/thread.py")


def _interval_after(elapsed_ns: int) -> int:
    """Return the sampling interval, which grows as the run goes on, so that a long run's record stays small."""
    early = min(max(10_000_000, elapsed_ns // 1000), 25_000_000)
    return min(max(early, elapsed_ns // 10_000), 250_000_000)


def current_frames() -> dict[int, FrameType]:
    """Return each thread's frame. The collector is held off, since it can deadlock Python 3.11 here (gh-106883)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


class Sampler:
    """Takes one stack sample in each interval, at an irregular place, so that it cannot keep step with a loop.

    A native call holds the signal handler back, so a sample weighs as many intervals as have passed.
    """

    def __init__(
        self,
        timeline: TimelineRecorder,
        stacks: Stacks,
        after: Callable[[int], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._timeline, self._stacks, self._after, self._fail = timeline, stacks, after, fail
        self._cell = self._due = perf_counter_ns()
        self._interval = _interval_after(self._cell - timeline.origin_ns)
        self._ticks, self._cpu = 0, thread_time_ns()
        self._alarm: Alarm | None = None
        self._running = True
        self._busy = self._watching = False
        self.late_ns = 0  # how long native code held the latest sample back

    @property
    def was_late(self) -> bool:
        return self.late_ns > _LATE_NS

    @property
    def by_signal(self) -> bool:
        return self._alarm is not None

    def start(self) -> bool:
        """Start sampling, and return whether it is by signal. If not, a thread does it, with the GIL's bias."""
        try:
            self._alarm = Alarm(self.on_signal)
        except OSError:
            self.watch_threads()
            return False
        self._due += self._interval // 2
        self._alarm.ring_in(self._interval // 2)
        return True

    def stop(self) -> None:
        self._running = False
        alarm, self._alarm = self._alarm, None
        if alarm is not None:
            alarm.close()

    def abandon(self) -> None:
        """Forget the timer after a fork. It was not inherited, and its number may come to mean another."""
        self._running, self._alarm = False, None

    def on_signal(self, _: int, frame: FrameType | None) -> None:
        if self._alarm is None or self._busy:
            return
        now = perf_counter_ns()
        self._busy = True
        try:
            self.late_ns = now - self._due
            late = self.was_late
            weight = self._advance(now)
            if weight:
                self._sample(frame, now, weight, late)
            self._after(now)
        except Exception as error:
            self._fail(error)
        finally:
            self._busy = False
            if self._alarm is not None:
                self._alarm.ring_in(self._due - perf_counter_ns())

    def _advance(self, now: int) -> int:
        """Schedule the next sample, and return the nanoseconds that this one stands for."""
        weight = 0
        while self._due <= now:
            passed = max(1, (now - self._cell) // self._interval)
            weight += passed * self._interval
            self._cell += passed * self._interval
            self._ticks += 1
            self._interval = _interval_after(now - self._timeline.origin_ns)
            self._due = self._cell + int(self._ticks * _GOLDEN % 1 * self._interval)
        return weight

    def _sample(self, frame: FrameType | None, now: int, weight: int, late: bool) -> None:
        timeline, cpu = self._timeline, thread_time_ns()
        if timeline.owner != get_ident():
            frame, late = current_frames().get(timeline.owner, frame), False
        row = now, timeline.current, self._stacks.number(frame, late), weight // 1000, (cpu - self._cpu) // 1000
        timeline.samples.append(row)
        waits_for_loader = timeline.current > PROFILER and cpu - self._cpu < weight / 2  # on whatever kind of lock
        self._cpu = cpu
        if (
            waits_for_loader or (frame is not None and frame.f_code.co_filename.endswith(_WAITING))
        ) and not self._watching:
            self._sample_others(now, weight)

    def _sample_others(self, now: int, weight: int) -> None:
        for ident, frame in current_frames().items():
            if ident not in (self._timeline.owner, get_ident()) and not frame.f_code.co_filename.endswith(_WAITING):
                self._timeline.samples.append((now, THREAD, self._stacks.number(frame), weight // 1000, 0))

    def watch_threads(self) -> None:
        """Sample from a thread, for when the main one sits in native code while Python runs elsewhere."""
        if not self._watching:
            self._watching = True
            _thread.start_new_thread(self._watch, ())  # unlike a Thread, it is in no list that a script sees

    def _watch(self) -> None:
        before = perf_counter_ns()
        try:
            while self._running:
                time.sleep(self._interval / 1e9)
                now = perf_counter_ns()
                if self._running and not self._busy:
                    self._sample_others(now, now - before)
                    if self._alarm is None:
                        self._sample(None, now, now - before, late=False)
                        self._after(now)
                before = now
        except Exception as error:
            self._fail(error)
