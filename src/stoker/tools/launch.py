"""Runs a command as if nothing stood between it and the shell."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from types import FrameType

from stoker.errors import UsageError

_FORWARDED = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_GRACE_S = 2.0  # past --max-seconds, for the step in progress
_KILL_AFTER_S = 10.0


class _Witness:
    """Tells whether a signal went to the whole process group, as Ctrl-C does, or to us alone.

    The command has already had the first kind, and must not get it twice. A signal does not say which kind
    it is, so a second process of the group is asked whether it got one too.
    """

    def __init__(self) -> None:
        (questions, self._ask), (self._hear, answers) = os.pipe(), os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for descriptor in (0, 1, 2, self._ask):
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
                while question := os.read(questions, 1):
                    time.sleep(0.02)
                    pending = question[0] in signal.sigpending()
                    if pending:
                        signal.sigwait([question[0]])
                    os.write(answers, bytes([pending]))
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(questions)
        os.close(answers)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            os.write(self._ask, bytes([number]))
            return os.read(self._hear, 1) == b"\x01"
        return False

    def close(self) -> None:
        os.close(self._ask)
        os.close(self._hear)
        os.waitpid(self._pid, 0)


def die_with_parent() -> Callable[[], None] | None:
    """Return a `preexec_fn` that kills the child when this process dies, even by `kill -9`. None off Linux."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl, set_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_death_signal, signal.SIGKILL)


def run(
    command: list[str],
    environment: Mapping[str, str],
    started: Callable[[int], None],
    deadline: float | None,
    signalled: Callable[[int], None] = lambda _: None,
) -> tuple[int, bool]:
    """The command's return code, and whether it was ended because `deadline`, in Unix time, had passed."""
    witness = _Witness() if hasattr(os, "fork") else None
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent())
    except OSError as error:
        raise cannot_run(command, error) from error

    def forward(number: int, _: FrameType | None) -> None:
        signalled(number)
        if not witness.also_got(number) if witness else number != signal.SIGINT:
            child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        started(child.pid)
        try:
            return child.wait(None if deadline is None else deadline + _GRACE_S - time.time()), False
        except subprocess.TimeoutExpired:
            _end_tree(child)
            return child.wait(), True
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if witness:
            witness.close()


def become(command: list[str], environment: Mapping[str, str]) -> None:
    """Replace this process with the command, which keeps its id, streams and signals."""
    if os.name != "posix":  # there, `exec` starts another process and does not wait for it
        exit_like(run(command, environment, lambda _: None, None)[0])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise cannot_run(command, error) from error


def cannot_run(command: list[str], error: OSError) -> UsageError:
    return UsageError(f"Cannot run {command[0]}: {error.strerror}. Check the name, and that it is executable.")


def _end_tree(child: "subprocess.Popen[bytes]") -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(child.pid)
        tree = [root, *root.children(recursive=True)]
        root.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_KILL_AFTER_S)
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()


def exit_like(code: int) -> None:
    """End this process as the command ended: with its exit code, or by its signal."""
    if code < 0:
        sys.stderr.flush()
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
