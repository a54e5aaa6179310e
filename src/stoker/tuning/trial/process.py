"""`Trial`: the script's processes, as `stoker tune` sees them."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from stoker.errors import UsageError
from stoker.probe.config import ProbeConfig, environment_for, has_startup_folder
from stoker.record.writer import FOLDER
from stoker.tools.launch import cannot_run
from stoker.tuning.lever import Settings, environment_with
from stoker.tuning.trial import plan
from stoker.tuning.trial.sandbox import Sandbox
from stoker.tuning.trial.scratch import Scratch, remove_tree

Event = dict[str, Any]
_POLL_S, _STOPPING_S = 0.1, 30.0
# Trackers would list each trial as a run.
_QUIET = {"WANDB_MODE": "disabled", "COMET_START_ONLINE": "0", "NEPTUNE_MODE": "debug", "PYTHONUNBUFFERED": "1"}


class OutOfTime(Exception):
    """The budget has been spent."""


class TrialFailed(Exception):
    """A trial `status` "crashed", "hung" or "ended" before it was stopped."""

    def __init__(self, trial: "Trial", status: str, message: str) -> None:
        super().__init__(message)
        self.trial, self.status = trial, status


@dataclass
class Launcher:
    """What all trials share."""

    command: list[str]
    scratch: Scratch
    logs: Path
    sandbox: Sandbox
    deadline: float  # by `time.monotonic`
    on_wait: Callable[[], None] = lambda: None
    counts_updates: bool = False
    started: int = 0


class Trial:
    """Starts the script, which then runs only from one answer to its next event. Leaving the `with` block kills it."""

    def __init__(self, launcher: Launcher, settings: Settings, profile: ProbeConfig | None = None) -> None:
        self._launcher, self._unread, self._is_frozen = launcher, b"", False
        self.awaits_answer, self.step = False, 0
        launcher.started += 1
        self.log = launcher.logs / f"{launcher.started}.log"
        self._folder = Path(tempfile.mkdtemp(prefix="", dir=launcher.scratch.folder))
        self._events, self._answers = (_fifo(self._folder / name) for name in (plan.EVENTS, plan.ANSWERS))
        try:
            with self.log.open("wb") as log:
                self._process = subprocess.Popen(
                    launcher.command,
                    env=self._environment(settings, profile),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=launcher.sandbox.entering(self._folder),
                )
        except OSError as error:
            raise cannot_run(launcher.command, error) from error
        self.pid = self._process.pid
        launcher.scratch.add_group(self.pid)
        self._family: set[psutil.Process] = set()

    def _environment(self, settings: Settings, profile: ProbeConfig | None) -> dict[str, str]:
        launcher, temporary = self._launcher, self._folder / "tmp"
        temporary.mkdir()
        counts_updates = launcher.counts_updates and profile is None
        told = plan.Plan(str(self._folder), launcher.sandbox.undiverted, profile is not None, counts_updates)
        environment = {"PYTHONHASHSEED": "0", "STOKER_COMPILE": "wait", **environment_with(settings, os.environ)}
        environment |= (
            _QUIET | launcher.sandbox.environment | {plan.VARIABLE: json.dumps(told), "TMPDIR": str(temporary)}
        )
        if profile is None and not counts_updates:
            (self._folder / FOLDER).mkdir()
            profile, environment["STOKER_TRACE"] = ProbeConfig(str(self._folder), time.time()), "off"
        return environment | (environment_for(profile, environment) if profile else {})

    def __enter__(self) -> Self:
        return self

    def next_event(self, patience_s: float) -> Event:
        """Wait for the lead process's next event. Raises `TrialFailed` if none comes, and `OutOfTime`."""
        end = time.monotonic() + patience_s
        while b"\n" not in self._unread:
            if time.monotonic() > self._launcher.deadline:
                raise OutOfTime
            if select.select([self._events], [], [], _POLL_S)[0]:
                self._unread += os.read(self._events, 1 << 16)
            elif (code := self._process.poll()) is not None:
                raise TrialFailed(self, "crashed" if code else "ended", self._last_words(code))
            elif time.monotonic() > end:
                raise TrialFailed(self, "hung", f"It made no progress for {patience_s:.0f} s.")
            elif self._launcher.started == 1 and not self.step:
                self._check_hooked()
            self._launcher.on_wait()
        line, _, self._unread = self._unread.partition(b"\n")
        event: Event = json.loads(line)
        if event["step"] == 1:
            self._find_family()  # a launcher that dies leaves its ranks behind
        self.awaits_answer, self.step = True, event["step"]
        return event

    def _check_hooked(self) -> None:
        """Raise `UsageError` if a wrapper has started a Python that will not run our `sitecustomize`."""
        waiting = []
        with contextlib.suppress(psutil.Error):
            waiting.append(psutil.Process(self.pid))
        for process in waiting:
            with contextlib.suppress(psutil.Error):
                if not os.path.basename(process.exe()).lower().startswith("python"):
                    waiting += process.children()
                elif (variables := process.environ()) and not has_startup_folder(variables):
                    raise UsageError(
                        "The command replaces PYTHONPATH, by which a trial is followed and stopped. "
                        'Have it add to the variable instead: PYTHONPATH="$PYTHONPATH:yours".'
                    )

    def _last_words(self, code: int) -> str:
        lines = [line.strip() for line in self.log.read_bytes()[-20_000:].decode(errors="replace").splitlines()]
        errors = [line for line in lines if "Error" in line.partition(":")[0] and ": " in line]
        ending = f"It was killed by {signal.Signals(-code).name}." if code < 0 else f"It exited with code {code}."
        return errors[-1][:300] if errors and code > 0 else ending

    def go_on(self, step: int) -> None:
        """Let the script run until this step, or an earlier event."""
        if self._is_frozen:
            self._signal(signal.SIGCONT)
        self._is_frozen = self.awaits_answer = False
        os.write(self._answers, b"%d" % step)

    def freeze(self) -> None:
        """Hold every process, so that no loader works ahead while another trial has its turn."""
        self._is_frozen = True
        self._signal(signal.SIGSTOP)

    def stop(self) -> Event:
        """Answer an event by having the lead process finish its record. Return its last event."""
        self.go_on(plan.STOP)
        return self.next_event(_STOPPING_S)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _find_family(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:
                self._family.update(psutil.Process(self.pid).children(recursive=True))

    def __exit__(self, *_: object) -> None:
        # Held first, so that none sees another die and runs its `finally`. torchrun's ranks are in groups of their own.
        self._signal(signal.SIGSTOP)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            self._find_family()
            for member in list(self._family):
                with contextlib.suppress(psutil.Error):
                    self._family.update(member.children(recursive=True))
                    member.send_signal(number)
        self._signal(signal.SIGKILL)
        self._launcher.scratch.forget_group(self.pid)
        self._process.wait()
        for fifo in (self._events, self._answers):
            os.close(fifo)
        remove_tree(self._folder)


def _fifo(path: Path) -> int:
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)
