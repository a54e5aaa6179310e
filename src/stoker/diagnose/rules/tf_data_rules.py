"""The rule and the notes on waiting for a `tf.data` pipeline."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import DATA, Location, Note, seconds
from stoker.diagnose.loaders import ProfiledLoader, loaders_of
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.activities import hottest_lines
from stoker.record import labels

_WAIT_SHARE, _CLOSING_SHARE = 0.1, 0.05
_HANDOVER_S = 0.0003  # what taking a batch costs even when it is ready
_TINY_ELEMENT_S = 100e-6
_READING = labels.INPUT, labels.FIRST_BATCH
Stage = dict[str, Any]


class _Remedy(NamedTuple):
    fix: str
    removes: float  # this share of the wait
    changes_results: bool = False


def pipeline_waits(track: Track) -> Iterator[Claim]:
    """Find the pipelines that training or evaluation waits for, with the slowest stage and the fix that suits it."""
    for loader in loaders_of(track):
        if loader.site["kind"] == "tf.data" and not loader.site["by_keras"]:
            yield from filter(None, [_Pipeline(loader).claim()])


def pipeline_notes(run: ProfiledRun) -> Iterator[Note]:
    """Yield notes on waits that could not be measured, and on iterators that were slow to close."""
    track = run.lead
    if reads := track.process.sites("graph_input"):
        text = "A tf.data pipeline is read inside a graph. Waiting for it was not measured, and counts as the model's."
        yield Note("input-not-measured", text, track.users_lines(reads[0]["stack"])[:1])
    closing_s = sum(each.waited(labels.LOADER_STOP) for each in loaders_of(track) if each.site["kind"] == "tf.data")
    if closing_s > _CLOSING_SHARE * track.reference_s:
        text = f"Of the time in input, {seconds(closing_s)} went on waiting for tf.data's threads to stop after a pass."
        yield Note("slow-iterator-close", text)


class _Pipeline:
    """A pipeline's stages after its last cache, which are those that run in every pass."""

    def __init__(self, loader: ProfiledLoader) -> None:
        self.loader, self.track, self.waited_s = loader, loader.track, loader.waited(*_READING)
        timed = (e for e in self.track.process.of_type("pipeline_shares") if e["number"] == loader.number)
        self.shares = dict(max(timed, key=lambda event: event["seconds"], default={}).get("shares", ()))
        stages = [stage | {"share": self.shares.get(n)} for n, stage in enumerate(loader.site["stages"])]
        first = max((n + 1 for n, stage in enumerate(stages) if stage["type"] == "Cache"), default=0)
        self.stages, self.is_cached = stages[first:], first > 0
        self.working = [stage for stage in self.stages if stage["function"]]
        # What was not timed is shared equally among the other stages that run a function.
        untimed = [stage for stage in self.working if stage["share"] is None]
        for stage in untimed:
            stage["share"] = (1 - sum(self.shares.values())) / len(untimed)

    def _wait_s(self) -> float:
        """Return the waiting that a fix could remove. Filling a cache is not part of it."""
        timeline, wait_s = self.track.timeline, self.waited_s
        if self.is_cached and self.track.steps > 1:
            spans = timeline.of_kind(*_READING, loader=self.loader.number)
            wait_s = min(wait_s, 2 * timeline.between(spans, timeline.step_edges)[self.track.steps // 2 :].sum())
        return float(wait_s - _HANDOVER_S * self.track.slowdown * self.loader.totals["batches"])

    def claim(self) -> Claim | None:
        track, loader, wait_s = self.track, self.loader, self._wait_s()
        if wait_s < _WAIT_SHARE * track.reference_s or (self.is_cached and not self.working):
            return None
        slowest = max(self.working, key=lambda stage: (stage["share"], stage["python"]), default=None)
        if slowest is not None and slowest["share"] < 0.2:
            slowest = None
        remedy = max(self._remedies(slowest, wait_s), key=lambda each: each.removes)
        fix = remedy.fix
        if not any(stage["type"] == "Prefetch" for stage in self.stages):
            fix += " End the pipeline with .prefetch(tf.data.AUTOTUNE)."
        who, each_s = "Evaluation" if loader.evaluates else "Training", self.waited_s / max(loader.totals["batches"], 1)
        share = self.waited_s / track.run.wall_s
        evidence = [
            f"{who} waited {seconds(self.waited_s)} for batches ({share:.0%} of the run, {seconds(each_s)} each)."
        ]
        cause, lines = f"{who} waits for input: the tf.data pipeline is too slow.", []
        if slowest is not None and (self.shares or len(self.working) == 1):
            cause = f"{who} waits for input: the tf.data pipeline's slowest stage is {self._name(slowest)}."
            evidence += [f"That stage is {slowest['share']:.0%} of the pipeline's work."] * bool(self.shares)
        elif slowest is not None:
            evidence.append("Its stages were not timed one by one.")
        if slowest is not None and slowest["python"]:
            lines = hottest_lines(track.sampled(lambda a: a.kind == labels.THREAD and a.call_site.users))[:1]
        ranked = sorted(self.working, key=lambda stage: stage is not slowest) if slowest else self.stages[::-1]
        lines += [line for stage in ranked for line in self._lines(stage)[:1]]
        return Claim(
            "slow-pipeline",
            DATA,
            cause,
            fix,
            wait_s * remedy.removes / track.slowdown,
            evidence,
            [*lines, *loader.made_at()],
            remedy.changes_results,
            took_s=self.waited_s,
            covers=track.sampled(lambda activity: activity.loader == loader.number),
        )

    def _lines(self, stage: Stage) -> list[Location]:
        return self.track.users_lines(stage["made"])

    def _name(self, stage: Stage) -> str:
        """Return the call by which the user's code added a stage, such as "map()"."""
        stack = self.track.process.stacks.get(stage["made"] or 0)
        frames = stack.frames if stack else ()
        called = max((n + 1 for n, frame in enumerate(frames) if frame.is_users), default=0)
        names = (frame.function.rpartition(".")[2] for frame in frames[called:] if "<locals>" not in frame.function)
        return f"{next(names, stage['type'].lower())}()"

    def _remedies(self, slowest: Stage | None, wait_s: float) -> Iterator[_Remedy]:
        track, totals = self.track, self.loader.totals
        if slowest is None:
            fix = "Keep the data in whole batches, or in fewer and larger records, and shuffle with a smaller buffer."
            yield _Remedy(fix, 0.5, changes_results=True)
            return
        share, place = slowest["share"], next(n for n, stage in enumerate(self.stages) if stage is slowest)
        before, after = self.stages[: place + 1], self.stages[place + 1 :]
        if not any(stage["random"] or stage["type"] == "Repeat" for stage in before) and totals["passes"] > 1:
            fix = "If it gives the same in every epoch, add .cache() after it, and shuffle and augment after that."
            cached = sum(stage["share"] for stage in before if stage["function"])
            reorders = any(stage["type"] == "Shuffle" for stage in before)
            yield _Remedy(fix, cached * (1 - 1 / totals["passes"]), reorders)
        used = track.used_in_loop("cpu_s") / max(track.timeline.loop_s, 1e-9) * track.slowdown
        usable = 1 if slowest["python"] else track.run.cores  # Python that computes holds the GIL
        if slowest["type"] in ("Map", "Interleave") and used < 0.75 * usable:
            fix = "Pass num_parallel_calls=tf.data.AUTOTUNE to it."
            yield _Remedy(fix, share * (1 - used / usable), slowest["random"])
        elements = totals["batches"] * (self.loader.site.get("batch_size") or 1)
        is_unbatched = slowest["type"].endswith("Map") and any(stage["type"].endswith("Batch") for stage in after)
        if is_unbatched and slowest["type"] != "FlatMap" and wait_s < _TINY_ELEMENT_S * elements * track.slowdown:
            yield _Remedy("Call batch() before map(), so that the function runs once for each batch.", 0.8 * share)
        if slowest["python"]:
            fix = "It runs Python, one element at a time. Use TensorFlow's own operations, or prepare the data once."
        elif slowest["random"]:
            fix = (
                "Use cheaper augmentation, or move it into the model if that is on a GPU, and cache() what precedes it."
            )
        else:
            fix = "Do this work once, before training, and store the result."
        yield _Remedy(fix, 0.4 * share, slowest["random"])
