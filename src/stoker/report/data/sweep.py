"""The results of `stoker bench`, as text and as a page."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.diagnose.findings import seconds
from stoker.record.types import StageTimes
from stoker.report.page import render

_WIDTH, _HEIGHT = 760, 260
_NOT_WORK = "waiting for a turn"


@dataclass
class Point:
    """The measurement of one batch size with one number of workers."""

    batch_size: int
    kind: str  # "auto" where the tuner chose
    workers: int | None
    rate: float = 0.0  # samples a second
    samples: int = 0
    setting: str = ""
    stages: list[StageTimes] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"tuned: {self.setting}" if self.workers is None else self.setting


class StageRate(NamedTuple):
    """A loader stage's time for each sample, its share of the work, and the part of it that is on the CPU."""

    name: str
    each_s: float
    share: float
    on_cpu: float


def stages_of(points: list[Point]) -> list[StageRate]:
    """Return the stages as measured with the fewest workers, where none waits for another's core or lock."""
    size = best_of(points).batch_size
    point = min(
        (each for each in points if each.batch_size == size), key=lambda p: math.inf if p.workers is None else p.workers
    )
    stages = [stage for stage in point.stages if stage.name != _NOT_WORK and stage.wall_s > 0]
    total = sum(stage.wall_s for stage in stages)
    return [StageRate(s.name, s.wall_s / point.samples, s.wall_s / total, min(1, s.cpu_s / s.wall_s)) for s in stages]


def best_of(points: list[Point]) -> Point:
    """Return the measurement with the highest throughput."""
    return max(points, key=lambda point: point.rate)


def verdict(points: list[Point]) -> list[str]:
    """Return the sentences that give the best throughput and the limiting stage."""
    best, slowest = best_of(points), max(stages_of(points), key=lambda stage: stage.share)
    step = seconds(best.batch_size / best.rate)
    return [
        f"This data can feed {best.rate:,.0f} samples a second: a batch of {best.batch_size} every {step}.",
        f"A model with a slower step need not wait. That is with {best.setting}, and the cores to themselves.",
        f"The limiting stage is {slowest.name}, with {slowest.share:.0%} of the work, "
        f"{slowest.on_cpu:.0%} of it on the CPU.",
    ]


def text_of(points: list[Point]) -> str:
    """Return the table of stages and the verdict, as text for the terminal."""
    stages = stages_of(points)
    width = max(len("stage"), *(len(stage.name) for stage in stages))
    lines = [f"{'stage':<{width}}  {'per sample':>10}  {'samples/s on one worker':>23}  share"]
    lines += [
        f"{s.name:<{width}}  {_format_duration(s.each_s):>10}  {1 / s.each_s:>23,.0f}  {s.share:>5.0%}" for s in stages
    ]
    return "\n".join([*lines, "", *verdict(points)])


def _format_duration(duration: float) -> str:
    return f"{duration * 1e6:,.1f} us" if duration < 1e-3 else f"{duration * 1e3:,.2f} ms"


def page_of(subject: str, points: list[Point]) -> str:
    """Return an HTML page that plots throughput against the number of workers."""
    counts = sorted({point.workers for point in points if point.workers is not None})
    tick = next(t for t in (m * 10.0**e for e in range(-3, 12) for m in (1, 2, 5)) if 5 * t >= best_of(points).rate)
    ticks = [tick * n for n in range(math.ceil(best_of(points).rate / tick) + 1)]
    x_of = {count: (n + 0.5) * _WIDTH / (len(counts) + 1) for n, count in enumerate([*counts, None])}

    def y_of(rate: float) -> float:
        return _HEIGHT * (1 - rate / ticks[-1])

    sizes = sorted({point.batch_size for point in points})
    series: dict[tuple[int, str], list[Any]] = {}
    for point in points:
        series.setdefault((point.batch_size, point.kind), []).append((x_of[point.workers], y_of(point.rate), point))
    return render(
        "sweep.html",
        subject=subject,
        verdict=verdict(points),
        stages=stages_of(points),
        points=points,
        sizes=sizes,
        series=series,
        columns={"tuned" if count is None else count: x for count, x in x_of.items()},
        rows={rate: y_of(rate) for rate in ticks},
        width=_WIDTH,
        height=_HEIGHT,
        brief=_format_duration,
    )
