"""Show a run while it goes, until it has ended."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from stoker.errors import MissingError, UsageError
from stoker.report.files import summary_of
from stoker.report.live import view
from stoker.report.live.follower import RUNNING, SILENT, WAITING, Follower, Status
from stoker.report.terminal import print_summary
from stoker.report.wording import visible

_POLL_S, _LOG_S, _LOG_SHARE = 0.5, 2.0, 0.05


def watch(folder: Path, wait_s: float) -> None:
    """Follow the run in a folder, and then print its summary. Wait up to `wait_s` for it to begin."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give the folder that stoker profile or train writes to.")
    statuses = _statuses(folder, wait_s)
    last = _on_screen(statuses, folder) if sys.stdout.isatty() else _as_log(statuses, folder)
    if last.state == SILENT:
        print(f"{view.progress_line(last)}\nThe run writes nothing any more: it was killed or is suspended.")
    else:
        code = last.report and last.report["exit_code"]
        print(f"{view.progress_line(last)}\nThe run has ended{f' with exit code {code}' if code else ''}.")
    has_page = (folder / "report.html").exists() or last.state != SILENT
    print_summary(last.report or summary_of(folder), folder if has_page else None, sys.stdout)
    if not has_page:
        print(visible(f"To write its reports: stoker report {folder}"))


def _statuses(folder: Path, wait_s: float) -> Iterator[Status]:
    """Yield the run's status twice a second. The last is that of a run that is over."""
    follower, deadline = Follower(folder), time.monotonic() + wait_s
    while (status := follower.status()).state in (WAITING, RUNNING):
        if status.state == RUNNING:
            deadline = time.monotonic() + wait_s  # a resumed run begins its record anew
        elif time.monotonic() >= deadline:
            raise MissingError(
                f"No run has begun in {folder} within {wait_s:g} s. Check the folder's name, or give a longer --wait."
            )
        yield status
        time.sleep(_POLL_S)
    yield status


def _on_screen(statuses: Iterator[Status], folder: Path) -> Status:
    console = Console()
    with Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop") as live:
        for status in statuses:
            live.update(view.screen(status, folder, min(console.width, 120)), refresh=True)
    return status


def _as_log(statuses: Iterator[Status], folder: Path) -> Status:
    """Print the progress ever more rarely, and anything else once, when it is new."""
    began, due = time.monotonic(), 0.0
    said: set[object] = set()
    for status in statuses:
        news: dict[object, list[str]] = {}
        if status.state == WAITING:
            news[WAITING] = [view.waiting_line(folder)]
        elif status.state == RUNNING:
            if (now := time.monotonic()) >= due:
                due = now + max(_LOG_S, _LOG_SHARE * (now - began))
                print(*view.log_lines(status), sep="\n", flush=True)
            if epoch := view.epoch_line(status):
                news[epoch] = [epoch]
            for name, cause, place in view.finding_lines(status):
                news[name, place] = [f"Finding: {cause}", *[f"  {place}"] * bool(place)]
            if status.standstill and (lines := view.standstill_lines(status)):
                news[max(state.moved for state in status.standstill.states)] = lines
        for line in (line for key, lines in news.items() if key not in said for line in lines):
            print(line, flush=True)
        said.update(news)
    return status
