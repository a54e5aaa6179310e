"""Which files a computation read, and whether they are still as they were."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from stoker.host.code import is_installed

Stamps = dict[str, list[int]]


class _Noting(threading.local):
    stamps: Stamps | None = None


_noting = _Noting()


def stamp_of(path: str | bytes) -> list[int]:
    """The change time moves even if the modification time is put back. Empty if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def unchanged(stamps: Stamps) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())


@contextlib.contextmanager
def noting_files(stamps: Stamps) -> Iterator[None]:
    outer, _noting.stamps = _noting.stamps, stamps
    try:
        yield
    finally:
        _noting.stamps = outer


def note_reading(path: str | bytes) -> None:
    """Call it before the read, so that a change during it shows."""
    if _noting.stamps is not None:
        name = os.path.abspath(os.fsdecode(path))
        if name not in _noting.stamps:
            _noting.stamps[name] = stamp_of(name)


@functools.cache
def note_every_open() -> None:
    """See what users' code opens. An audit hook cannot be removed, so it is added only when needed."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _noting.stamps is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_CREAT):
                name = os.fsdecode(path)
                if not (name.endswith(".pyc") or name.startswith(("/proc/", "/sys/", "/dev/")) or is_installed(name)):
                    note_reading(name)

    sys.addaudithook(on_event)
