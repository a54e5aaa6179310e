"""A timer that interrupts the main thread with a signal that nobody else is likely to use.

A sampling thread would need the GIL, and so would mostly see code that has just released it. A signal
handler runs at the main thread's next bytecode, whatever that is doing. SIGURG is ignored by default, so a
stray one, during `exec` or at shutdown, harms nothing, and the script keeps SIGALRM for itself.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType

Handler = Callable[[int, FrameType | None], None]
_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4
_RETRY_S = 1  # if a handler is cut short before it sets the next alarm


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = [
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 13),
    ]


@cache
def _libc() -> ctypes.PyDLL:
    # PyDLL keeps the GIL: releasing it here could cost the training thread a whole switch interval.
    libc = ctypes.PyDLL(None)
    return libc if hasattr(libc, "timer_create") else ctypes.PyDLL("librt.so.1")  # glibc before 2.34


class Timer:
    """A POSIX timer that sends a signal to the thread with this native id. Creating it can raise OSError."""

    def __init__(self, number: int, thread: int) -> None:
        self._timer, self._times = ctypes.c_void_p(), (ctypes.c_long * 4)()
        event = _Event(None, number, _SIGEV_THREAD_ID, thread)
        if _libc().timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError("timer_create failed")

    def ring_in(self, nanoseconds: int, again_s: int) -> None:
        """Send the signal after this delay, and from then on every `again_s` seconds unless that is 0."""
        self._times[0] = again_s
        self._times[2], self._times[3] = divmod(max(1, nanoseconds), 1_000_000_000)
        _libc().timer_settime(self._timer, 0, self._times, None)

    def delete(self) -> None:
        _libc().timer_delete(self._timer)


class Alarm:
    """A timer that calls `handler` on the main thread. Creating it raises OSError off Linux or that thread."""

    def __init__(self, handler: Handler) -> None:
        if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            raise OSError("timer signals need the main thread on Linux")
        self._timer = Timer(signal.SIGURG, threading.get_native_id())
        self._previous = signal.signal(signal.SIGURG, handler)
        signal.siginterrupt(signal.SIGURG, False)

    def ring_in(self, nanoseconds: int) -> None:
        """Set the timer to call the handler after this delay."""
        self._timer.ring_in(nanoseconds, _RETRY_S)

    def close(self) -> None:
        """Delete the timer, and restore the signal's earlier handler."""
        self._timer.delete()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGURG, self._previous or signal.SIG_DFL)
