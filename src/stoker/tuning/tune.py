"""`stoker tune` from start to end: the notice, the first run, the search, and the reports."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stoker.diagnose.findings import seconds
from stoker.diagnose.run import ProfiledRun
from stoker.diagnose.steady import SteadyLoop
from stoker.errors import UsageError
from stoker.host.atomic import write_json
from stoker.host.memory import available_memory
from stoker.record import run_folder
from stoker.record.reader import read_record
from stoker.report import files
from stoker.report.tuning import Progress, print_tuning
from stoker.tuning.evidence import Evidence
from stoker.tuning.first_run import FEWEST_STEPS, FirstRun, profile_briefly
from stoker.tuning.lever import lever_names
from stoker.tuning.result import changes_of, result_of, trial_of
from stoker.tuning.search import Search
from stoker.tuning.trial.process import Launcher
from stoker.tuning.trial.sandbox import Sandbox
from stoker.tuning.trial.scratch import Scratch

_ROOM = 3  # times the first run's memory, for two runs and what a lever adds


def tune(
    command: list[str],
    out: Path | None,
    budget_s: float,
    levers: list[str],
    may_change_results: bool,
    writable: Sequence[Path],
    total_steps: int | None,
) -> None:
    """Search for levers that speed the command up, write the run folder, and print the result."""
    if unknown := set(levers) - set(lever_names()):
        raise UsageError(f"There is no lever called {min(unknown)}. The levers are {', '.join(lever_names())}.")
    if sys.platform == "win32":
        raise UsageError("stoker tune needs Linux or macOS. On Windows, run it in WSL.")
    if missing := [each for each in writable if not each.exists()]:
        raise UsageError(f"--writable {missing[0]} does not exist. Create it, or name the folder that it will be in.")
    folder = run_folder.create(out, run_folder.subject_of(command))
    (folder / "trials").mkdir(exist_ok=True)
    with Scratch() as scratch, _interrupted_by_signals(), Progress(budget_s) as progress:
        sandbox = Sandbox(scratch.folder, writable)
        progress.say(_notice(budget_s, sandbox))
        launcher = Launcher(command, scratch, folder / "trials", sandbox, time.monotonic() + budget_s, progress.refresh)
        progress.begin("profiling a short run")
        try:
            first = profile_briefly(launcher, folder, max(3.0, budget_s / 15))
            evidence = _evidence(folder, first, total_steps)
        except (UsageError, KeyboardInterrupt):
            run_folder.discard(folder)
            raise
        launcher.counts_updates = first.by_optimizer
        search: Search = Search(
            launcher,
            first,
            evidence,
            _can_take_turns(evidence),
            may_change_results,
            before_pair=lambda each: progress.begin(" + ".join(changes_of(each.settings))),
            after_measuring=lambda each: progress.show(trial_of(search, each)),
        )
        search.run(levers)
    write_json(folder / run_folder.TUNING, result := result_of(search))
    print_tuning(result, files.write_reports(folder, sys.stderr), folder, sys.stdout)


def _notice(budget_s: float, sandbox: Sandbox) -> str:
    text = (
        f"The script will be started several times, for up to {seconds(budget_s)} in all. Each run is stopped after a "
        "few seconds of training, before it would save or finish. What it writes goes to a scratch folder, but "
        "what it sends over the network is sent."
    )
    if not sandbox.is_complete:
        where = "outside this folder " * sandbox.has_overlay
        text += f" This system has no Landlock, so native code and other programs can still write {where}to your files."
    return text


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Inside the block, being terminated or hung up on is like Ctrl-C, unless that is ignored, as under nohup."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _evidence(folder: Path, first: FirstRun, total_steps: int | None) -> Evidence:
    if first.steps < FEWEST_STEPS:
        remedy = "Have it train for longer." if first.steps else "If it trains, mark its steps with stoker.step()."
        raise UsageError(
            f"The script made {first.steps} steps, and tuning needs {FEWEST_STEPS}. {remedy} "
            f"Its output is in {folder / 'trials' / '1.log'}."
        )
    track = ProfiledRun(read_record(folder)).lead
    return Evidence(track, total_steps or (track.steps if first.ended_by == "end" else first.iterations))


def _can_take_turns(evidence: Evidence) -> bool:
    """Return whether two runs can be alive at once, and holding one still does not bias its time."""
    track, run = evidence.track, evidence.track.run
    memory = max([SteadyLoop(track).peak_bytes or 0, *(reading.get("rss", 0) for reading in run.system)])
    gpus = [gpu for readings in run.gpu_readings().values() for gpu in readings]
    fits = _ROOM * memory < available_memory() and all(_ROOM * gpu["used"] < gpu["total"] for gpu in gpus)
    # A worker's wait for storage would go on in the other's turn, and our own loader tunes itself by the clock.
    goes_by_clock = any(
        each.is_tuned or ((each.workers or each.is_torch) and each.blocked_s > each.work_cpu_s / 2)
        for each in evidence.loaders
    )
    return fits and not goes_by_clock and len(run.ranks) == 1 and track.facts.get("world_size", 1) == 1
