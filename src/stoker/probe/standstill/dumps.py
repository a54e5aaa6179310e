"""Takes the stacks of a process in which no Python runs any more.

A thread in native code runs no Python signal handler, and if it holds the GIL, no other thread runs either. So timers
are put off for as long as Python runs. One that rings has `faulthandler`, which needs no GIL, write the stack of the
thread that it rang in. No thread reads another's frames, which could crash the script.
"""

import contextlib
import faulthandler
import os
import signal
import sys

from stoker.probe.alarm import Timer
from stoker.probe.standstill.threads import MOST_THREADS
from stoker.record.writer import DUMP_AFTER_S, DUMP_EVERY_S

if sys.platform == "linux":
    import fcntl
    import resource

SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3
_STAGGER_NS = 30_000_000  # so that the stacks are written one after another, in the order of the threads
_HIGH_DESCRIPTOR = 900  # a script that closes every descriptor will not open this one again


class StackDumps:
    """The timers and the file of one process. Creating it raises OSError where that cannot be had."""

    def __init__(self, path: str) -> None:
        if sys.platform != "linux" or signal.getsignal(SIGNAL) != signal.SIG_DFL:
            raise OSError("stack dumps need Linux and a free signal")
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            lowest = min(_HIGH_DESCRIPTOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 7 // 8)
            self._descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            os.close(opened)
        self._path, self._pid, self._file = path, os.getpid(), os.fstat(self._descriptor)
        self._timers: dict[int, Timer] = {}
        self._is_open = True
        faulthandler.register(SIGNAL, self._descriptor, all_threads=False)

    def put_off(self, threads: list[int], repeats: bool) -> None:
        """Drop any stacks in the file, and set a timer for each of these native thread ids.

        With `repeats`, the first thread's stack is written again and again, which tells for how long it has stood.
        """
        if (file := self._own_file()) is None:
            self.close()
            return
        if file.st_size:
            os.ftruncate(self._descriptor, 0)
        for thread in self._timers.keys() - threads:
            if timer := self._timers.pop(thread, None):
                timer.delete()
        for place, thread in enumerate(threads):
            self._set(thread, place, DUMP_EVERY_S if repeats and not place else 0)

    def add(self, thread: int) -> None:
        """Set a timer for one more thread."""
        if len(self._timers) < MOST_THREADS:
            self._set(thread, len(self._timers), 0)

    def _set(self, thread: int, place: int, again_s: int) -> None:
        with contextlib.suppress(OSError):  # the thread has just ended
            if self._is_open and thread not in self._timers:
                made = Timer(SIGNAL, thread)
                if self._timers.setdefault(thread, made) is not made:
                    made.delete()
            if self._is_open and (timer := self._timers.get(thread)):
                timer.ring_in(DUMP_AFTER_S * 10**9 + place * _STAGGER_NS, again_s)

    def _own_file(self) -> os.stat_result | None:
        """Return the file's status, or None if the script has closed the descriptor."""
        with contextlib.suppress(OSError):
            if self._is_open and os.path.samestat(file := os.fstat(self._descriptor), self._file):
                return file
        return None

    def close(self) -> None:
        """Give the signal back and remove the file. A forked child has no timers, and leaves its parent's file."""
        if not self._is_open:
            return
        is_own, self._is_open = self._own_file() is not None, False
        if self._pid == os.getpid():
            while self._timers:
                self._timers.popitem()[1].delete()
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        faulthandler.unregister(SIGNAL)
        if is_own:
            os.close(self._descriptor)
