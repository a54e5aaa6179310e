"""The steady loop: its rate, and its memory. It leaves out start-up, the first step, compiling and tracing."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import Track
from stoker.diagnose.timing.timeline import Floats, Mask

_NOTABLE_BYTES = 200e6


@dataclass
class SteadyLoop:
    """One rank's training loop, once it has warmed up."""

    track: Track

    @property
    def _skipped(self) -> int:
        return int(self.track.steps > 2)

    @cached_property
    def spans(self) -> Mask:
        timeline = self.track.timeline
        middles = timeline.edges[:-1] + timeline.durations / 2
        inside = (middles >= timeline.step_edges[self._skipped]) & (middles <= timeline.loop_end)
        return np.asarray(inside & ~timeline.in_phase("profiler", "compile", "startup", "shutdown"))

    @cached_property
    def seconds(self) -> float:
        timeline = self.track.timeline
        spent = np.diff(timeline.step_edges) - timeline.per_step("profiler", "compile")
        return max(float(spent[self._skipped :].sum()), 1e-9)

    @cached_property
    def step_seconds(self) -> Floats:
        """The duration of each step that was not traced, or of all if there is no other."""
        timeline = self.track.timeline
        durations = np.diff(timeline.step_edges) - timeline.per_step("profiler")
        traced = [step for trace in self.track.process.of_type("trace") for step in timeline.steps_of(trace)]
        rest = np.delete(durations, traced)
        return rest if len(rest) >= 3 else durations

    @property
    def steps_per_s(self) -> float | None:
        return (self.track.steps - self._skipped) / self.seconds if self.track.steps else None

    @cached_property
    def samples_per_step(self) -> tuple[float, str] | None:
        """This rank's samples in a step and how they were counted, or None if nothing tells."""
        track = self.track
        loaders = [each for each in loaders_of(track) if not each.evaluates and each.site.get("batch_size")]
        loader = max(loaders, key=lambda each: each.totals["batches"], default=None)
        if loader is not None and track.steps and loader.totals["batches"] >= track.steps / 2:
            samples = loader.totals["batches"] * loader.site["batch_size"]
            if loader.site.get("samples"):  # each pass may end in a smaller batch
                samples = min(samples, loader.site["samples"] * max(loader.totals["passes"], 1))
            return samples / track.steps, "the loader's batches"
        inputs = [site for site in track.process.sites("input") if site.get("shape")]
        if (shape := (inputs[-1] if inputs else track.model).get("shape")) and track.steps:
            passes = track.timeline.runs(track.timeline.in_phase("backward", "profiler"), having="backward")
            updates = max(len(track.process.updates) // 3, track.steps)
            return shape[0] * max(1, round(passes / updates)), "the first dimension of the model's input"
        return None

    @property
    def samples_per_s(self) -> float | None:
        """The rate of all ranks together."""
        if self.samples_per_step is None or self.steps_per_s is None:
            return None
        return self.samples_per_step[0] * self.steps_per_s * len(self.track.run.ranks)

    @property
    def peak_bytes(self) -> int | None:
        """The most resident memory that the process had, apart from what tracing added."""
        readings, traces = (self.track.process.of_type(kind) for kind in ("usage", "trace"))
        swollen = [each for each in traces if each.get("used", {}).get("peak_rss", 0) > _NOTABLE_BYTES]
        since = min((each["start"] for each in swollen), default=math.inf)
        sizes = [
            each.get("peak_rss", each["rss"]) if each["at"] < since else each["rss"]
            for each in readings
            if "rss" in each and not any(trace["start"] <= each["at"] <= trace["end"] + 1e5 for trace in swollen)
        ]
        return max(sizes, default=None)

    @cached_property
    def _memory_gains(self) -> list[tuple[float, float]]:
        """The growth in bytes and the steps of each quarter of the loop, after caches and allocators have filled."""
        timeline = self.track.timeline
        readings = [each["at"] / 1e6 for each in self.track.process.of_type("usage")]
        end = max([timeline.loop_start, *(at for at in readings if at <= timeline.loop_end)])  # then much is freed
        times = np.linspace(0.8 * timeline.loop_start + 0.2 * end, end, 5)
        steps = np.diff(np.interp(times, timeline.step_edges, np.arange(self.track.steps + 1))).tolist()
        return [(self.track.used("rss", *span), count) for span, count in zip(pairwise(times), steps, strict=True)]

    @property
    def growth_bytes(self) -> float:
        """How much the memory grew, or 0 unless it did so in every quarter."""
        gains = [gain for gain, _ in self._memory_gains]
        return sum(gains) if min(gains) > 0.08 * sum(gains) > 0 else 0.0

    @property
    def growth_bytes_per_step(self) -> float:
        return self.growth_bytes / max(1, sum(count for _, count in self._memory_gains))

    @property
    def memory_grows(self) -> bool:
        """Whether the memory grows by enough to matter. The probe may have seen that on a GPU."""
        return self.growth_bytes > _NOTABLE_BYTES or bool(
            self.track.process.sites("growth") and (self.growth_bytes or self.track.model.get("device") == "cuda")
        )
