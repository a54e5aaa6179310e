"""Prints the summary of a run, which fits one screen."""

import os
import shutil
import textwrap
from pathlib import Path
from typing import Any, TextIO

from stoker.diagnose.findings import seconds
from stoker.diagnose.timing.traces import module_seconds
from stoker.report.wording import distinct_notes, percent, quantity, short_phase, visible

__all__ = ["print_summary", "visible"]

_MOST_FINDINGS, _MOST_NOTES, _MOST_HOT_LINES = 3, 2, 5
_LEAST_PHASE_SHARE, _LEAST_MODULES_SHARE = 0.01, 0.1
_SCREEN_LINES, _MOST_NAMED = 23, 4  # a screen of 24 lines also holds the prompt


def print_summary(report: dict[str, Any], folder: Path | None, to: TextIO) -> None:
    """Print the verdict, the phases, the first findings or else where the time goes, and the first notes.

    The last line points to the page in `folder`, if that is given.
    """
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 60), 120)
    styled = to.isatty() and not os.environ.get("NO_COLOR")
    lines: list[str] = []

    def add(text: str, indent: str = "", bold: bool = False, most: int | None = None) -> None:
        wrapped = textwrap.wrap(
            visible(text),
            width,
            initial_indent=indent,
            subsequent_indent=" " * len(indent),
            max_lines=most,
            placeholder=" ...",
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines.extend(f"\x1b[1m{line}\x1b[0m" if bold and styled else line for line in wrapped)

    def add_line(indent: str, location: dict[str, Any]) -> None:
        place, source = visible(f"{indent}{location['file']}:{location['line']}  "), visible(location["source"])
        room = max(width - len(place), 20)
        lines.append(place + _cut(source, room))

    wall_s = report["wall_s"]
    add(report["verdict"], bold=True)
    phases = sorted(report["phases"].items(), key=lambda item: -item[1])
    least_s = _LEAST_PHASE_SHARE * wall_s
    shares = [f"{short_phase(name)} {spent / wall_s:.0%}" for name, spent in phases if spent >= least_s]
    count = report["steps"]
    steps = f"{count:,} step{'s' * (count != 1)} of {seconds(report['step_s']['p50'])}; " if count else ""
    status = "" if report["status"] == "finished" else f" ({report['status']})"
    add(f"{steps}{', '.join(shares)}{status}")
    for number, finding in enumerate(report["findings"][:_MOST_FINDINGS], 1):
        lines.append("")
        stands = finding["name"] == "standstill"
        add(finding["cause"] + f" Saves about {seconds(finding['saving_s'])}." * (not stands), f"{number}. ", bold=True)
        for location in finding["locations"][: 3 if number == 1 else 1]:
            add_line("   ", location)
        if number == 1:
            add(" ".join(finding["evidence"]), "   ", most=8 if stands else 3)
        add(finding["fix"] + " This may change results." * finding["changes_results"], "   Fix: ")
    if not report["steps"] and report["hot_lines"] and not report["standstill"]:
        lines.append("")
        for hot in report["hot_lines"][:_MOST_HOT_LINES]:
            add_line(f"{seconds(hot['seconds']):>8}  ", hot)
    middle = len(lines)
    lines.append("")
    for finding in report["health"]:
        add(f"{finding['cause']} {finding['fix']}", "Health: ", most=3)
    if exchange := report["exchange"]:
        sent, spent = exchange["bytes_per_step"] / 1e3, seconds(exchange["seconds_per_step"])
        add(f"Exchange: {exchange['mode']}, {sent:,.1f} kB from each rank and {spent} in a step.")
    for note in distinct_notes(report)[:_MOST_NOTES]:
        add(note["text"], "Note: ", most=6 if note["name"] in ("standing-still", "long-pause") else 2)
    more = len(report["findings"]) - _MOST_FINDINGS
    if folder is not None:
        lines.append(visible(f"{f'{more} more finding(s) in' if more > 0 else 'Report:'} {folder / 'report.html'}"))
    room = _SCREEN_LINES - len(lines) - 1
    if report["findings"]:
        matter = sum(map(module_seconds, report["modules"])) >= _LEAST_MODULES_SHARE * report["loop_s"]
        extra = _largest_modules(report, width, 1) if matter and room > 0 else []
    else:
        extra = _where_the_time_goes(report, width)[: max(room, 3)] if report["steps"] else []
    lines[middle:middle] = ["", *extra] if extra else []
    text = "\n".join(["", *lines, ""])
    to.write(text.encode(to.encoding or "utf-8", "replace").decode(to.encoding or "utf-8"))
    to.flush()


def _where_the_time_goes(report: dict[str, Any], width: int) -> list[str]:
    """Return lines on the largest modules and operators, the arithmetic, and the loop's largest calls."""
    operators = [(row["name"].removeprefix("aten::"), row["seconds"]) for row in report["operators"]]
    lines = _largest_modules(report, width, 2) + _largest("Largest operators: ", operators, width, 1)
    if report["flops_per_s"]:
        share = report["share_of_peak"]
        peak = "the device's peak was not measured" if share is None else f"{percent(share)} of the device's peak"
        lines.append(f"Arithmetic: {quantity(report['flops_per_s'], 'FLOP/s')}, {peak}")
    calls = report["hot_calls"][:_MOST_HOT_LINES]
    lines += ["Largest parts of the loop:"] * bool(calls)
    column = max((len(short_phase(hot["phase"])) for hot in calls), default=0)
    for hot in calls:
        place = "".join(f"{Path(at['file']).name}:{at['line']}  " for at in hot["locations"])
        what = hot["call"] or "".join(at["source"] for at in hot["locations"])
        text = f"{seconds(hot['seconds']):>9}  {short_phase(hot['phase']):<{column}}  {place}{what}"
        lines.append(_cut(visible(text), width))
    return lines


def _largest_modules(report: dict[str, Any], width: int, most_lines: int) -> list[str]:
    modules = [
        (row["name"] if row["name"] == row["type"] else f"{row['name']} ({row['type']})", module_seconds(row))
        for row in report["modules"]
    ]
    return _largest("Largest modules: ", modules, width, most_lines)


def _largest(title: str, items: list[tuple[str, float]], width: int, most_lines: int) -> list[str]:
    """Return lines that name as many of the largest items as fit, or no line if there are none."""
    room = width - len(title)
    lines: list[str] = []
    for name, spent in sorted(items, key=lambda item: -item[1])[:_MOST_NAMED]:
        named = f"{_cut(visible(name), room - 9)} {seconds(spent)}"
        if lines and len(f"{lines[-1]}, {named}") <= room:
            lines[-1] += f", {named}"
        else:
            lines.append(named)
    return [(" " * len(title) if number else title) + line for number, line in enumerate(lines[:most_lines])]


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
