"""Compares the reports of two runs."""

from collections.abc import Callable
from typing import Any

from stoker.diagnose.findings import rate, seconds
from stoker.report.noise import noise_between
from stoker.report.terminal import visible
from stoker.report.wording import NOT_MEASURED, percent, short_phase

Report = dict[str, Any]
_LEAST_SHARE, _NOTABLE_LOAD = 0.005, 1.1


def slowdown(before: Report, after: Report) -> tuple[str, float]:
    """Return what is compared, and by what share it grew. Runs of different lengths are compared per step."""
    if before["steps"] == after["steps"] or not (before["steps"] and after["steps"] and before["loop_s"]):
        return "wall time", after["wall_s"] / before["wall_s"] - 1
    sizes = [_batch_size(report) for report in (before, after)]
    sizes = sizes if all(sizes) and sizes[0] != sizes[1] else [1, 1]
    first, second = (
        report["loop_s"] / report["steps"] / size for report, size in zip((before, after), sizes, strict=True)
    )
    return "time for each step" if sizes == [1, 1] else "time for each sample", second / first - 1


def _batch_size(report: Report) -> int:
    return next((loader["batch_size"] or 0 for loader in report["loaders"] if loader["use"] == "training"), 0)


def describe(before: Report, after: Report) -> str:
    """Return the text of `stoker compare`: the change in speed and its noise, in each phase and in the findings."""
    measure, change = slowdown(before, after)
    if abs(change) < 0.01:
        lines = [f"The second run's {measure} is within 1% of the first's."]
    else:
        pace = f"{1 / max(1 + change, 1e-9):.2f}x as fast" if change < 0 else "slower"
        lines = [f"The second run is {pace}: its {measure} is {abs(change):.0%} {'lower' if change < 0 else 'higher'}."]
    lines.append(_against_noise(before, after, change, whole_run=measure == "wall time"))
    lines += _steady_loop(before, after)
    for name, report in (("first", before), ("second", after)):
        if report["slowed_by_others"] >= _NOTABLE_LOAD:
            lines.append(f"Other programs made the {name} run's work take {report['slowed_by_others']:.1f}x as long.")
    lines += ["", _columns("", "first", "second", "change"), *_figures(before, after), *_phases(before, after)]
    earlier, later = ({_identity(finding): finding for finding in report["findings"]} for report in (before, after))
    lines += [""] * bool(earlier or later)
    for identity, finding in (earlier | later).items():
        state = "Still" if identity in earlier and identity in later else "New" if identity in later else "Gone"
        where = "".join(f"{each['file']}:{each['line']}, " for each in finding["locations"][:1])
        lines.append(visible(f"{state}: {finding['cause']} ({where}{seconds(finding['saving_s'])})"))
    return "\n".join(lines)


def _against_noise(before: Report, after: Report, change: float, whole_run: bool) -> str:
    """Return a sentence on whether noise could explain that a time grew by the share `change`."""
    faster, slower = (after, before) if change < 0 else (before, after)
    factor, cause = noise_between(faster, slower, whole_run)
    margin = 1 - 1 / factor if change < 0 else factor - 1
    if abs(change) > margin:
        return f"That is beyond the noise of about {margin:.0%}."
    verb = "hide a change of" if abs(change) < 0.01 else "explain that: it reaches"
    return f"Noise could {verb} about {margin:.0%}, mostly from {cause}."


def _steady_loop(before: Report, after: Report) -> list[str]:
    """Return sentences on the change in the steady loop, which start-up's noise does not touch."""
    counts_samples = before["samples_per_s"] and before["samples_counted_by"] == after["samples_counted_by"]
    unit = "sample" if counts_samples else "step"
    first, second = before[f"{unit}s_per_s"], after[f"{unit}s_per_s"]
    if not (first and second):
        return []
    change = first / second - 1
    if abs(change) < 0.01:
        return [f"In the steady loop, a {unit} takes the same time to within 1%."]
    text = f"In the steady loop, a {unit} takes {abs(change):.0%} {'less' if change < 0 else 'more'} time."
    return [text, _against_noise(before, after, change, whole_run=False)]


def _figures(before: Report, after: Report) -> list[str]:
    lines = [
        _row("wall time", before["wall_s"], after["wall_s"]),
        _row("CPU time", before["cpu_s"], after["cpu_s"]),
        _columns("steps", f"{before['steps']:,}", f"{after['steps']:,}", ""),
    ]
    if before["steps"] and after["steps"]:
        lines.append(_row("median step", before["step_s"]["p50"], after["step_s"]["p50"]))
    for unit in ("steps", "samples"):
        first, second = before[f"{unit}_per_s"], after[f"{unit}_per_s"]
        if first or second:
            lines.append(_row(f"{unit} a second", first, second, rate))
    if before["share_of_peak"] or after["share_of_peak"]:
        shares = (report["share_of_peak"] for report in (before, after))
        first, second = (NOT_MEASURED if share is None else percent(share) for share in shares)
        lines.append(_columns("share of peak", first, second, ""))
    return lines


def _phases(before: Report, after: Report) -> list[str]:
    def spent(report: Report, phase: str) -> float:
        return float(report["phases"].get(phase, 0.0))

    lines = []
    names = before["phases"] | after["phases"]
    for name in sorted(names, key=lambda name: -abs(spent(after, name) - spent(before, name))):
        if any(spent(report, name) >= _LEAST_SHARE * report["wall_s"] for report in (before, after)):
            first, second = (
                spent(report, name) or (None if name in report["not_measured"] else 0.0) for report in (before, after)
            )
            lines.append(_row(f"  {short_phase(name)}", first, second))
    return ["phases", *lines]


def _identity(finding: dict[str, Any]) -> tuple[str, ...]:
    """Return a key that matches a finding across runs. It uses the line's text, since an edit moves lines."""
    general = finding["name"] in ("slow-line", "slow-start", "hot")
    return finding["name"], *(location["source"] for location in finding["locations"][: int(general)])


def _row(name: str, first: float | None, second: float | None, show: Callable[[float], str] = seconds) -> str:
    change = ""
    if first is not None and second is not None:
        change = f"{'+' if second >= first else '-'}{show(abs(second - first))}"
    return _columns(name, *(NOT_MEASURED if value is None else show(value) for value in (first, second)), change)


def _columns(name: str, *cells: str) -> str:
    return f"{name:<18}{''.join(f'{cell:>14}' for cell in cells)}".rstrip()
