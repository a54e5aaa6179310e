"""The training process's handle on the nursery, which all of its loaders share."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import ClassVar

from stoker.data.processes import main

_ONE_THREAD = dict.fromkeys(
    [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "RAYON")], "1"
) | {"OPENCV_FOR_THREADS_NUM": "1", "VECLIB_MAXIMUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_NO_UPDATE_CHECK = {"NO_ALBUMENTATIONS_UPDATE": "1"}
_LINGER_S, _STOP_S = 2.0, 1.0


class Nursery:
    """It ends with its last reference."""

    _latest: ClassVar["weakref.ref[Nursery] | None"] = None

    @classmethod
    def shared(cls, modules: Iterable[str] = ()) -> "Nursery":
        """Libraries read the environment as they are imported, so a changed one needs a new nursery."""
        nursery = cls._latest() if cls._latest else None
        if nursery is None or nursery._origin != (os.getpid(), dict(os.environ)) or nursery.ended:
            nursery = cls(modules)
            cls._latest = weakref.ref(nursery)
        return nursery

    def __init__(self, modules: Iterable[str]) -> None:
        if not hasattr(socket, "send_fds"):
            raise OSError("this system cannot pass open files to a process")
        self._origin = os.getpid(), dict(os.environ)
        self._control, theirs = socket.socketpair()
        self._control.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._sending = threading.Lock()
        self.has_workers = threading.Event()
        self._lingering, self._wanted_until = False, 0.0
        with theirs:
            theirs.setblocking(True)
            arguments = json.dumps([theirs.fileno(), os.getpid(), list(map(str, sys.path)), sorted(modules)])
            # In a session of its own, Ctrl-C and the scheduler's SIGTERM are for the script alone to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", main.__file__, arguments],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD | _NO_UPDATE_CHECK,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._process, self._control, self.has_workers, os.getpid())

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def fork(self, descriptors: list[int]) -> None:
        """The worker's connection, its arena, and whatever else it is to hold."""
        if len(descriptors) > main.MOST_DESCRIPTORS:
            raise OSError(f"the pipeline holds more than {main.MOST_DESCRIPTORS} open files")
        with self._sending:
            socket.send_fds(self._control, [b"w"], descriptors)

    def linger(self) -> None:
        """Stay a moment, for scripts that make a new loader in every epoch."""
        if self.has_workers.is_set() and threading.main_thread().is_alive():
            self._wanted_until = time.monotonic() + _LINGER_S
            if not self._lingering:
                self._lingering = True
                with contextlib.suppress(RuntimeError):  # Python is shutting down
                    threading.Thread(target=self._wait_out, name="nursery-linger", daemon=True).start()

    def _wait_out(self) -> None:
        while (left := self._wanted_until - time.monotonic()) > 0:
            time.sleep(left)
        self._lingering = False


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket, has_workers: threading.Event, owner: int) -> None:
    with control:
        if os.getpid() != owner:
            return
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_S if has_workers.is_set() else 0)
    process.kill()
    process.wait()
