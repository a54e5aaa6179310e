"""Rules for runs on several ranks, in which each step takes as long as its slowest rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import RANKS, START, Finding, Location, seconds
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.activities import hottest_lines
from stoker.diagnose.timing.timeline import Floats

_NOTABLE_SHARE = 0.08


def own_times(run: ProfiledRun) -> Floats:
    """Return an array of ranks x steps: each step's time, less that spent on or waiting for communication."""
    steps = min(track.steps for track in run.ranks)
    rows = []
    for track in run.ranks:
        timeline = track.timeline
        own = np.diff(timeline.step_edges) - timeline.per_step("communication", "profiler")
        if len(track.process.lags):  # the waiting is on the GPU, and the host's own time is what the GPU waits for
            idle = np.concatenate([[0], np.cumsum(timeline.exposed * ~timeline.in_phase("communication"))])
            own = np.diff(np.interp(timeline.step_edges, timeline.edges, idle))
        rows.append(own[1:steps])  # ranks reach their first step at different times
    return np.array(rows)


def combine(run: ProfiledRun, by_rank: list[list[Finding]]) -> list[Finding]:
    """Merge the ranks' findings, and name stragglers. Mending a rank saves time only until another is the slowest."""
    own = own_times(run)
    totals = own.sum(axis=1)
    # With a different rank late in each step, the run is longer than any one rank's own time.
    critical = float(own.max(axis=0).sum()) if own.size else 0.0
    savings: dict[tuple[str, tuple[Location, ...]], dict[int, Finding]] = {}
    for number, findings in enumerate(by_rank):
        for finding in findings:
            savings.setdefault((finding.name, tuple(finding.locations[:1])), {})[number] = finding
    combined, on_some_ranks = [], 0.0
    for found in savings.values():
        worst = max(found.values(), key=lambda finding: finding.saving_s)
        removed = np.array([found[number].saving_s if number in found else 0.0 for number in range(len(by_rank))])
        saving = worst.saving_s
        if removed.min() < 0.6 * removed.max():
            saving = saving if worst.area == START else min(saving, critical - float((totals - removed).max()))
            slow = ", ".join(str(run.ranks[number].rank) for number in np.flatnonzero(removed >= 0.6 * removed.max()))
            cause = f"Rank {slow} is a straggler, and the others wait for it. {worst.cause}"
            worst, on_some_ranks = replace(worst, cause=cause, area=RANKS), on_some_ranks + saving
        combined.append(replace(worst, saving_s=saving))
    return [*combined, *_uneven_work(run, own, on_some_ranks)]


def _uneven_work(run: ProfiledRun, own: Floats, explained_s: float) -> Iterator[Claim]:
    """Find ranks that have more work than others, beyond the seconds that other findings explain."""
    if not own.size:
        return
    # Single steps always differ by chance, so only differences that last, or that are large, count.
    totals = own.sum(axis=1)
    lasting = float(totals.max() - totals.mean()) if totals.max() > 1.4 * totals.min() else 0.0
    gaps = own.max(axis=0) - own.mean(axis=0)
    waited = max(lasting, float(gaps.sum()) if np.median(gaps / own.mean(axis=0).clip(1e-9)) > 0.25 else 0.0)
    if waited - explained_s < _NOTABLE_SHARE * run.wall_s:
        return
    slow, fast = run.ranks[int(totals.argmax())], run.ranks[int(totals.argmin())]
    always = lasting > 0.6 * waited
    extra = _seconds_by_line(slow) - (_seconds_by_line(fast) if always else Counter())
    busiest = [line for line, _ in extra.most_common(3)]
    shapes = [track.model.get("shape") for track in (slow, fast)]
    if always:
        evidence = [f"Its own work took {seconds(totals.max())}, and rank {fast.rank}'s {seconds(totals.min())}."]
    else:
        evidence = [f"In each step, the slowest rank took {seconds(float(gaps.mean()))} longer than the mean."]
    evidence += [f"Inputs of shape {shapes[0]} and {shapes[1]} were seen."] * (all(shapes) and shapes[0] != shapes[1])
    branches = [found for line in busiest[:1] for found in run.code.condition_of(line)]
    yield Claim(
        "straggler",
        RANKS,
        f"Rank {slow.rank} is a straggler: it has more work than the others, which wait for it."
        if always
        else "The ranks have uneven work in each step, and all wait for the slowest.",
        "Give every rank the same amount of work: equal batch sizes, and sequences of like length in each step.",
        waited - explained_s,
        evidence,
        [*busiest[:2], *branches[:1], *busiest[2:]],
        changes_results=True,
        took_s=float(own.max(axis=0).sum()),
    )


def _seconds_by_line(track: Track) -> Counter[Location]:
    spent: Counter[Location] = Counter()
    for activity in track.activities:
        if activity.phase not in ("startup", "communication", "shutdown"):
            for line in hottest_lines([activity])[:1]:
                spent[line] += activity.host_s  # type: ignore[assignment]
    return spent


def needless_gradient_syncs(track: Track) -> Iterator[Claim]:
    """Find gradients that are synchronised after every micro-batch, instead of once for each update."""
    timeline = track.timeline
    exchanges = timeline.in_phase("backward")[:-1] & timeline.in_phase("communication")[1:]
    # One backward pass may exchange several buckets, so count those that have a forward pass between them.
    synced = len(np.unique(np.cumsum(timeline.in_phase("forward", "compute"))[:-1][exchanges]))
    each = synced / max(len(track.process.updates) // 3, track.steps, 1)
    if each < 1.9:
        return
    # The rank that waits least shows the cost of the exchange itself.
    spent = min(rank.timeline.total("communication") for rank in track.run.ranks)
    yield Claim(
        "gradient-syncs",
        RANKS,
        "Gradients are exchanged after every micro-batch, though only the last before an update needs it.",
        "Run all but the last micro-batch under `with model.no_sync():`.",
        spent * (1 - 1 / each),
        [f"There were {each:.0f} exchanges for each update, which took {seconds(spent)}."],
        track.lines_of("backward", "model"),
        took_s=spent,
    )
