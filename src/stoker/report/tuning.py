"""Words a search of `stoker tune`: its progress, and the result for the terminal and the page."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any, Self, TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from stoker.diagnose.findings import seconds
from stoker.report.terminal import visible

Row = dict[str, Any]
_RESULTS = {
    "exact": "exact",
    "close": "up to rounding or draws",
    "changed": "changed",
    "not finite": "not finite",
    "unchecked": "not checked",
}


def _console(to: TextIO) -> Console:
    return Console(file=to, markup=False, highlight=False, emoji=False)


class Progress:
    """Shows on standard error what is being measured, and how much of the budget is gone."""

    def __init__(self, budget_s: float) -> None:
        self._console, self._budget_s, self._began = _console(sys.stderr), budget_s, time.monotonic()
        columns = BarColumn(20), TextColumn("{task.completed:.0f} s"), TextColumn("{task.description}", markup=False)
        # It has no thread, since trials are forked, and is drawn seldom, since they share the cores.
        self._bar = Bar(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task, self._drawn = self._bar.add_task("", total=budget_s), 0.0

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(visible(text))

    def begin(self, what: str) -> None:
        self._bar.update(self._task, description=visible(what))

    def refresh(self) -> None:
        if self._console.is_interactive and time.monotonic() > self._drawn + 1:
            self._drawn = time.monotonic()
            self._bar.update(self._task, completed=self._drawn - self._began, refresh=True)

    def show(self, trial: Row) -> None:
        """Print a line on a trial that has ended."""
        row = row_of(trial)
        outcome = ", ".join(filter(None, [row["speedup"], trial["objection"]]))
        self.say(f"[{time.monotonic() - self._began:3.0f} of {self._budget_s:.0f} s] {row['changes']}: {outcome}")


def row_of(trial: Row) -> Row:
    """Return the cells of a trial's row in the table, and a note on it."""
    measured = trial["speedup"] is not None
    note = trial["problem"] + (f" Its output is in {trial['log']}." if trial["log"] else "")
    if trial["one_off_s"] and trial["break_even_step"]:
        note += f" It costs {seconds(trial['one_off_s'])} once, and breaks even at step {trial['break_even_step']:,}."
    return {
        "changes": " + ".join(trial["changes"]),
        "speedup": f"{trial['speedup']:.2f}x" if measured else "",
        "interval": "{:.2f} to {:.2f}".format(*trial["interval"]) if measured else "",
        "results": _RESULTS.get(trial["results"], "") if measured else "",
        "outcome": "kept" if trial["kept"] else trial["objection"] or "not chosen",
        "kept": trial["kept"],
        "note": note.strip(),
    }


def tuning_text(result: Row, folder: Path) -> Row:
    """Return the sentences, rows and command that both the terminal and the page show."""
    chosen = next((each for each in result["trials"] if each["chosen"]), None)
    notes = [result["stopped_by"]] * bool(result["stopped_by"])
    if chosen:
        low, high = chosen["interval"]
        verdict = (
            f"The training loop is {chosen['speedup']:.2f}x as fast ({low:.2f} to {high:.2f}) with the kept levers."
        )
        notes.append(
            f"The speedup is of the steps after the warm-up. The {seconds(result['startup_s'])} of start-up stay, "
            "and later evaluation was not measured."
        )
    else:
        verdict = "No lever gave a gain to keep." if result["trials"] else "The profile supports no lever."
    if result.get("first_error"):
        notes.append(f"Only the steps before an error were measured. {result['first_error']}")
    if result["first_save"] is not None:
        notes.append(
            f"The script saves as early as step {result['first_save']}, so trials saved to the scratch folder."
        )
    if result["skipped"]:
        reasons = (f"{name} ({reason})" for name, reason in result["skipped"].items())
        notes.append(f"Not tried: {'; '.join(reasons)}.")
    command = result["command"]
    script = command[1:] if command[0] == sys.executable else ["--", *command]
    return {
        "verdict": verdict,
        "rows": [row_of(each) for each in result["trials"]],
        "edits": result["edits"],
        "notes": notes,
        "command": chosen and shlex.join(["stoker", "run", "--tuned", str(folder), *script]),
    }


def print_tuning(result: Row, report: Row, folder: Path, to: TextIO) -> None:
    """Print the verdict, the table of trials, the lines to change, and the command that needs no change."""
    console, text = _console(to), tuning_text(result, folder)

    def say(line: str, indent: int = 0, style: str = "") -> None:
        console.print(Padding(Text(visible(line), style), (0, 0, 0, indent), expand=False) if indent else visible(line))

    console.print(f"\n{text['verdict']}", style="bold")
    table = Table("Change", "Speedup", "95% interval", "Losses", "Outcome", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[1].justify, table.columns[2].no_wrap = "right", True
    for row in text["rows"]:
        cells = (Text(visible(row[name])) for name in ("changes", "speedup", "interval", "results", "outcome"))
        table.add_row(*cells, style="green" if row["kept"] else "")
    console.print(table if text["rows"] else "")
    for line in [*(f"{row['changes']}: {row['note']}" for row in text["rows"] if row["note"]), *text["notes"]]:
        say(line)
    if text["command"]:
        say("")
        say("Run it with these levers, and no edit:")
        console.print(f"  {visible(text['command'])}", soft_wrap=True, style="bold")
        say("Or make these changes:")
        for edit in text["edits"]:
            if at := edit["location"]:
                place = Text(visible(f"  {at['file']}:{at['line']}  {at['source']}"))
                console.print(place, no_wrap=True, overflow="ellipsis")
            say(edit["text"], 4 if at else 2)
    more = f", with {len(report['findings'])} finding(s) of the profile" * bool(report["findings"])
    console.print(visible(f"Report{more}: {folder / 'report.html'}"), soft_wrap=True)
