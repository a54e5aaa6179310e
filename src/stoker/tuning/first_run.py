"""Profiles a short run, and learns from it how far the trials can go."""

import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from stoker.errors import UsageError
from stoker.probe.config import ProbeConfig
from stoker.probe.system import SystemMonitor
from stoker.record.writer import FOLDER
from stoker.report.live.sentry import Sentry
from stoker.tuning.trial.process import Event, Launcher, OutOfTime, Trial, TrialFailed

FEWEST_STEPS = 4
_ENOUGH_STEPS, _TRACED_STEPS, _ENOUGH_S, _SHORTEST_S = 16, 8, 2.5, 1.0


@dataclass
class FirstRun:
    """Its steps are updates, of which a step with several optimizers has several."""

    steps: int = 0
    startup_s: float = 0.0
    loop_s: float = 0.0  # after the first step
    slowest_s: float = 0.0  # between two reports
    ended_by: str = ""  # "time", "save", "end" or "error"
    error: str = ""
    first_save: int | None = None  # the step of one that came too early to stop at
    iterations: int | None = None  # of the whole run, by the lengths of its loops
    losses: list[float] = field(default_factory=list)
    by_optimizer: bool = False


def profile_briefly(launcher: Launcher, folder: Path, longest_s: float) -> FirstRun:
    """Record a run in `folder`, for a few seconds of its loop, or until it would save or finish."""
    scratch = launcher.scratch.folder / "profile"
    (scratch / FOLDER).mkdir(parents=True)
    config, run = ProbeConfig(str(scratch), time.time()), FirstRun()
    monitor = SystemMonitor(config, launcher.command, Sentry(scratch))
    try:
        with Trial(launcher, {}, config) as trial:
            monitor.watch(trial.pid)
            _follow(trial, run, longest_s)
            last = trial.stop()
            run.losses, run.by_optimizer = last["losses"], last["by_optimizer"]
    except TrialFailed as failure:
        run.ended_by = "end" if failure.status == "ended" else "error"
        run.error = _why_it_failed(failure, run) if run.ended_by == "error" else ""
        if run.error and run.steps < _ENOUGH_STEPS:
            raise UsageError(run.error) from None
    except OutOfTime:
        raise UsageError(f"The budget ran out after {run.steps} steps of the first run. Raise --budget.") from None
    finally:
        monitor.finish(code=0, stopped_early=True)
    shutil.copytree(scratch / FOLDER, folder / FOLDER, dirs_exist_ok=True)
    return run


def _follow(trial: Trial, run: FirstRun, longest_s: float) -> None:
    began, untraced_s, wanted = time.monotonic(), 0.0, 1
    while True:
        event: Event = trial.next_event(float("inf"))
        run.steps = event["step"]
        if event["event"] == "step":
            wanted = run.steps + 1 + run.steps // 16
            if run.steps == 1:
                run.startup_s, run.iterations = time.monotonic() - began, event["iterations"]
            else:
                run.loop_s, run.slowest_s = run.loop_s + event["seconds"], max(run.slowest_s, event["seconds"])
                untraced_s += event["seconds"] * (run.steps > _TRACED_STEPS)
            has_enough = run.steps >= _ENOUGH_STEPS and untraced_s > _ENOUGH_S
            run.ended_by = "time" if has_enough or (run.steps >= FEWEST_STEPS and run.loop_s > longest_s) else ""
        elif event["event"] == "save":
            if run.first_save is None and run.steps >= _ENOUGH_STEPS and untraced_s > _SHORTEST_S:
                run.ended_by = "save"
            elif run.first_save is None:
                run.first_save = run.steps
        # A loop of a few quick steps may be a warm-up before the real one.
        elif event["event"] == "reaching out" or run.loop_s > _SHORTEST_S or run.steps > 2 * _ENOUGH_STEPS:
            run.ended_by = "end"
        if run.ended_by:
            return
        trial.go_on(wanted)


def _why_it_failed(failure: TrialFailed, run: FirstRun) -> str:
    message = f"The script failed {f'after step {run.steps}' if run.steps else 'before its first step'}: {failure}"
    message += f" Its output is in {failure.trial.log}."
    if b"ermission denied" in failure.trial.log.read_bytes()[-20_000:]:
        message += " Trials may not write to your files. If it has to, name the folder with --writable."
    return message
