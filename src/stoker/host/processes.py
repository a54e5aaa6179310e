"""What the system says of another process: whether it works, and what each of its threads waits for."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

SLEEP, LOCK, FILE_LOCK, CHILD, SOCKET, TERMINAL, DISK = "sleep", "lock", "flock", "child", "socket", "terminal", "disk"
PIPE_READ, PIPE_WRITE, FIFO_OPEN = "read", "write", "open"
# Parts of the names of the kernel functions in which a thread can sleep. They differ a little between versions.
_KINDS = {
    "nanosleep": SLEEP,
    "futex": LOCK,
    "pipe_read": PIPE_READ,
    "pipe_write": PIPE_WRITE,
    "wait_for_partner": FIFO_OPEN,
    "fifo_open": FIFO_OPEN,
    "lock_inode": FILE_LOCK,
    "setlk": FILE_LOCK,
    "flock": FILE_LOCK,
    "do_wait": CHILD,
    "folio_wait": DISK,
    "io_schedule": DISK,
    "rpc_wait": DISK,
}
_READS = "wait_woken", "sk_wait", "unix_stream", "sock_", "tty_read"  # whose first argument is a descriptor


class Usage(NamedTuple):
    """What some processes have used so far."""

    cpu_s: float
    moved_bytes: int


def family(pid: int) -> list[int]:
    """Return a process and its descendants, through /proc if possible: psutil reads every process of the machine."""
    if not Path(f"/proc/{pid}/task/{pid}/children").exists():
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    found = [pid]
    for member in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{member}/task"):
                found += map(int, Path(f"/proc/{member}/task/{thread}/children").read_bytes().split())
    return found


def state_of(pid: int) -> str:
    """Return "alive", "stopped" or "gone"."""
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.Error:
        return "alive"
    return "gone" if status == psutil.STATUS_ZOMBIE else "stopped" if status == psutil.STATUS_STOPPED else "alive"


def usage_of(pids: Iterable[int]) -> Usage:
    """Return the CPU time and the bytes moved of these processes, and of the children that they reaped."""
    cpu_s, moved = 0.0, 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every system counts bytes
            process = psutil.Process(pid)
            cpu_s += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += counters.read_chars + counters.write_chars
    return Usage(cpu_s, moved)


def wait_of(pid: int, thread: int) -> tuple[str, str]:
    """Return the kind of wait that a thread is in, and the pipe or file if it has one. Either is empty if unknown."""
    kind = target = ""
    with contextlib.suppress(OSError, ValueError, IndexError):
        function = Path(f"/proc/{pid}/task/{thread}/wchan").read_text()
        kind = next((kind for part, kind in _KINDS.items() if part in function), "")
        if kind in (PIPE_READ, PIPE_WRITE, FILE_LOCK) or any(part in function for part in _READS):
            descriptor = int(Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()[1], 16)
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    if target.startswith(("socket:", "/dev/pts/", "/dev/tty")):
        return SOCKET if target.startswith("socket:") else TERMINAL, ""
    return kind, target if kind else ""


def holders_of(target: str, pids: Iterable[int]) -> list[str]:
    """Return those of these processes that have a pipe or file open, each as its id and name."""
    holders = []
    for pid in pids:
        with contextlib.suppress(OSError, psutil.Error):
            if any(os.readlink(link) == target for link in Path(f"/proc/{pid}/fd").iterdir()):
                holders.append(f"{pid} ({psutil.Process(pid).name()})")
    return holders
