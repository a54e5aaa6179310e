"""Shows a run's status: as one screen for a terminal, and as plain lines for a log."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stoker.diagnose.findings import rate, seconds
from stoker.diagnose.timing.timeline import INPUT_PHASES, MODEL_PHASES
from stoker.report.live.follower import WAITING, RankStatus, Status
from stoker.report.wording import percent, short_phase, visible

_COLOURS = {  # as on the page
    **dict.fromkeys(INPUT_PHASES, "dark_orange"),
    "forward": "sky_blue2",
    "backward": "dodger_blue2",
    "optimizer": "blue",
    "compute": "deep_sky_blue3",
    "communication": "medium_purple",
    "evaluation": "dark_cyan",
    "checkpoint": "gold3",
    "other": "red3",
}
_COLUMNS = {"input": INPUT_PHASES, "model": MODEL_PHASES, "comm.": ("communication",)}
_LEAST_LOOP_S = 2.0  # findings from less would come and go
_MOST_RANKS, _MOST_FINDINGS, _MOST_SENTENCES, _MOST_PHASES, _LEAST_SHARE = 8, 3, 4, 6, 0.01


def screen(status: Status, folder: Path, width: int) -> RenderableType:
    """Return the rate, any standstill, the phases, the ranks and the findings so far."""
    if status.state == WAITING:
        return Text(waiting_line(folder))
    command = shlex.join([Path(word).name for word in status.command[:1]] + status.command[1:])
    parts: list[RenderableType] = [_line(f"{folder}  {command}", "dim"), Text(progress_line(status), "bold")]
    if epoch := epoch_line(status):
        parts.append(_line(epoch))
    if said := standstill_lines(status):
        parts += [Text(), Text(said[0], "bold red"), *map(Text, said[1:])]
    if status.ranks and (shares := _shares(status.ranks[0])):
        legend = (Text.assemble(("■ ", _colour(name)), words) for name, words in _named(shares))
        parts += [Text(), _bar(shares, width), Text("  ").join(legend)]
    if status.ranks:
        parts += [Text(), _table(status.ranks)]
    if findings := finding_lines(status):
        parts += [Text(), Text("Findings so far", "bold")]
        for number, (_, cause, place) in enumerate(findings, 1):
            parts += [
                (Text if number == 1 else _line)(f"{number}. {cause}"),
                *[_line(f"   {place}", "dim")] * bool(place),
            ]
    elif status.ranks and status.ranks[0].steps and not said:
        parts += [Text(), Text("No findings so far.")]
    return Group(*parts)


def waiting_line(folder: Path) -> str:
    return visible(f"Waiting for a run to begin in {folder}.")


def progress_line(status: Status) -> str:
    """Return the run's age, its steps, and its rate over the last ten seconds."""
    minutes, second = divmod(int(status.elapsed_s), 60)
    parts = [f"{minutes // 60}:{minutes % 60:02}:{second:02}"]
    if not status.ranks or not (lead := status.ranks[0]).steps:
        return f"{parts[0]}  no step yet"
    parts.append(f"step {lead.steps:,}")
    if status.standstill is not None:
        parts.append(f"none for {seconds(status.standstill.seconds)}")
    elif lead.steps_per_s and (report := status.report):
        parts.append(f"{rate(lead.steps_per_s)} steps/s")
        if report["samples_per_s"]:
            parts.append(f"{rate(lead.steps_per_s * report['samples_per_s'] / report['steps_per_s'])} samples/s")
    return "  ".join(parts)


def epoch_line(status: Status) -> str:
    """Return the trainer's latest metrics, or an empty string."""
    if not status.epoch:
        return ""
    metrics = status.epoch
    values = (f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float))
    return visible("  ".join([f"epoch {metrics.get('epoch', '')}", *values]))


def standstill_lines(status: Status) -> list[str]:
    """Return who waits for whom, once the run has stood still for too long."""
    if (standstill := status.standstill) is None or not standstill.is_overdue:
        return []
    return [*map(visible, [standstill.headline(is_live=True), *standstill.sentences[:_MOST_SENTENCES]])]


def finding_lines(status: Status) -> list[tuple[str, str, str]]:
    """Return the name of each of the largest findings, its cause with its saving, and its first line."""
    if (report := status.report) is None or report["loop_s"] < _LEAST_LOOP_S:
        return []
    lines = []
    for finding in [each for each in report["findings"] if each["name"] != "standstill"][:_MOST_FINDINGS]:
        place = "".join(f"{at['file']}:{at['line']}  {at['source']}" for at in finding["locations"][:1])
        cause = f"Saves {seconds(finding['saving_s'])}: {finding['cause']}"
        lines.append((finding["name"], visible(cause), visible(place)))
    return lines


def log_lines(status: Status) -> Iterator[str]:
    """Yield the progress with the phases, and a line for each of several ranks."""
    phases = ", ".join(words for _, words in _named(_shares(status.ranks[0]))) if status.ranks else ""
    yield "  ".join(filter(None, [progress_line(status), phases]))
    for rank in _chosen(status.ranks) if len(status.ranks) > 1 and status.ranks[0].steps else ():
        _, host, steps, per_s, *shares, now = _cells(rank)
        parts = ", ".join(f"{name} {share}" for name, share in zip(_COLUMNS, shares, strict=True))
        yield f"  rank {rank.rank} on {host}: step {steps}, {per_s} steps/s, {parts}" + f", now {now}" * bool(now)


def _line(text: str, style: str = "") -> Text:
    return Text(visible(text), style, no_wrap=True, overflow="ellipsis")


def _colour(phase: str) -> str:
    return _COLOURS.get(phase, "grey50")


def _shares(rank: RankStatus) -> dict[str, float]:
    whole = sum(rank.phases.values())
    return {phase: spent / whole for phase, spent in rank.phases.items()} if whole and rank.steps else {}


def _named(shares: dict[str, float]) -> list[tuple[str, str]]:
    largest = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_PHASES]
    return [(phase, f"{short_phase(phase)} {share:.0%}") for phase, share in largest if share >= _LEAST_SHARE]


def _bar(shares: dict[str, float], width: int) -> Text:
    bar, done = Text(no_wrap=True), 0.0
    for phase, share in shares.items():
        done += share
        bar.append("█" * (round(done * width) - len(bar)), _colour(phase))
    return bar


def _chosen(ranks: list[RankStatus]) -> list[RankStatus]:
    """Return as many ranks as fit: those that are furthest behind, and that wait least for the others."""
    return sorted(sorted(ranks, key=lambda each: (each.steps, each.phases.get("communication", 0)))[:_MOST_RANKS])


def _cells(rank: RankStatus) -> list[str]:
    shares = _shares(rank)
    sums = (sum(shares.get(phase, 0) for phase in phases) for phases in _COLUMNS.values())
    per_s = rate(rank.steps_per_s) if rank.steps_per_s else "-"
    cells = [str(rank.rank), rank.host, f"{rank.steps:,}", per_s, *(percent(s) if s else "-" for s in sums), rank.label]
    return [*map(visible, cells)]


def _table(ranks: list[RankStatus]) -> Table:
    more = len(ranks) - _MOST_RANKS
    table = Table(box=None, pad_edge=False, caption=f"and {more} more" if more > 0 else None, caption_justify="left")
    for name in ("rank", "host", "steps", "steps/s", *_COLUMNS, "now"):
        table.add_column(name, justify="left" if name in ("host", "now") else "right", no_wrap=True, max_width=16)
    for rank in _chosen(ranks):
        table.add_row(*map(Text, _cells(rank)))
    return table
