"""Profile a command, or a block of code in this process."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.errors import UsageError
from stoker.probe.config import ProbeConfig, environment_for
from stoker.record import run_folder
from stoker.report import report_safely
from stoker.tools import launch

if TYPE_CHECKING:
    from stoker.probe.system import SystemMonitor


def profile_command(
    command: list[str], out: Path | None, max_steps: int | None, max_seconds: float | None, swap_loader: bool
) -> int:
    """Run it, report, and return its return code."""
    folder = run_folder.create(out, run_folder.subject_of(command))
    config = ProbeConfig(str(folder.absolute()), time.time(), max_steps, max_seconds, swap_loader)
    monitors: list[SystemMonitor] = []
    signals: list[int] = []

    def started(pid: int) -> None:
        try:
            from stoker.probe.system import SystemMonitor  # imported only now, while the command is starting too
            from stoker.report.live.sentry import Sentry

            monitors.append(SystemMonitor(config, command, Sentry(folder, signals)))
            monitors[0].watch(pid)
        except Exception as error:
            print(f"stoker: no system counters ({type(error).__name__}: {error}). The run goes on.", file=sys.stderr)

    environment = {**os.environ, **environment_for(config, os.environ)}
    try:
        deadline = max_seconds and config.began + max_seconds
        code, timed_out = launch.run(command, environment, started, deadline, signals.append)
    except UsageError:
        run_folder.discard(folder)
        raise
    for monitor in monitors:
        monitor.finish(code=0 if timed_out else code, stopped_early=timed_out)
    report_safely(folder)
    return 0 if timed_out else code


@contextlib.contextmanager
def profile(out: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """Profile the code in a `with` block, then print the summary and write the reports.

    Processes that the block starts, such as a DataLoader's workers, are profiled too. The reports are written however
    the block ends. Inside a run that is already being profiled, this adds nothing and gives that run's folder.

    Example:
        ```python
        with stoker.profile("runs/first") as folder:
            train()
        print(folder / "report.html")
        ```

    Args:
        out: The run folder, which must not hold a run yet. By default, a new one under `runs/`.

    Yields:
        The run folder. Once the block has ended, it holds `report.html`, `report.json`, `trace.json` and
        `speedscope.json`.
    """
    from stoker.probe import session
    from stoker.probe.recording import recording
    from stoker.report.live.sentry import Sentry

    if session.current is not None:
        yield Path(session.current.config.run)
        return
    folder = run_folder.create(None if out is None else Path(out), "profile")
    try:
        with recording(folder, time.time(), sys.orig_argv, Sentry(folder)):
            yield folder
    finally:
        report_safely(folder)
