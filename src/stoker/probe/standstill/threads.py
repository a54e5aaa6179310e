"""Describes the stacks of this process's threads, in a form that needs nothing else of the record."""

import linecache
import os
import threading
from types import FrameType
from typing import Any

from stoker.probe.sampler import current_frames
from stoker.probe.stacks import PROBE_FOLDER, is_users

MONITOR = "profile-monitor"  # the name of the profiler's own thread
MOST_THREADS, _MOST_FRAMES, _LONGEST_LINE = 32, 100, 200


def python_threads(first: int) -> list[tuple[int, int, str]]:
    """Return the ident, native id and name of each thread, with `first` and then the main thread at the front.

    `threading.enumerate` takes a lock, which a signal handler must not.
    """
    main = threading.main_thread()
    threads = [each for each in list(vars(threading)["_active"].values()) if each.name != MONITOR]
    threads.sort(key=lambda each: (each.ident != first, each is not main))
    # After a fork, the main thread's `native_id` is still its parent's.
    return [(each.ident, os.getpid() if each is main else each.native_id, each.name) for each in threads[:MOST_THREADS]]


def stacks(first: int) -> list[dict[str, Any]]:
    """Return the name, native id and frames of each thread."""
    frames = current_frames()
    return [
        {"name": name, "id": native, "frames": described(frames[ident])}
        for ident, native, name in python_threads(first)
        if ident in frames
    ]


def described(frame: FrameType | None) -> list[list[Any]]:
    """Return a stack, outermost first: the file, line, function, whether it is the user's, and then its text."""
    rows: list[list[Any]] = []
    while frame is not None and len(rows) < _MOST_FRAMES:
        if frame.f_code.co_name == "on_signal" and frame.f_code.co_filename.startswith(PROBE_FOLDER):
            rows.clear()  # what the sampler has called
        elif not frame.f_code.co_filename.startswith(PROBE_FOLDER):
            rows.append(place(frame, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return rows[::-1]


def place(frame: FrameType, line: int) -> list[Any]:
    """Return one row of a stack."""
    file, own = frame.f_code.co_filename, _is_users(frame)
    text = linecache.getline(file, line).strip()[:_LONGEST_LINE] if own else ""
    return [os.path.abspath(file) if own and os.path.exists(file) else file, line, frame.f_code.co_name, own, text]


def users_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's."""
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return frame


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))
