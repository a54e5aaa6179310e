"""What the profile of a short run tells the levers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stoker.diagnose.findings import Location
from stoker.diagnose.loaders import ProfiledLoader, loaders_of
from stoker.diagnose.run import Track
from stoker.diagnose.steady import SteadyLoop


@dataclass
class Evidence:
    """`track` is the first rank's. `total_steps` is the length of a whole run, if that is known or estimated."""

    track: Track
    total_steps: int | None

    @cached_property
    def _loop(self) -> SteadyLoop:
        return SteadyLoop(self.track)

    @property
    def is_torch(self) -> bool:
        return bool(self.track.model)

    @property
    def model(self) -> dict[str, Any]:
        """The facts about the largest model that was trained with PyTorch, or an empty dict."""
        return self.track.model

    @property
    def model_names(self) -> list[str]:
        """The classes of the outermost modules that were trained."""
        return sorted({site["name"] for site in self.track.process.sites("model")})

    @property
    def on_gpu(self) -> bool:
        return self.model.get("device") == "cuda"

    @property
    def cores(self) -> int:
        """The number of cores for each rank."""
        return max(1, int(self.track.run.cores))

    @property
    def threads(self) -> int:
        return int(self.track.facts.get("torch_threads", 1))

    @property
    def step_s(self) -> float:
        return 1 / (self._loop.steps_per_s or 1)

    @cached_property
    def loaders(self) -> list[ProfiledLoader]:
        """The loaders that fed the loop."""
        return [each for each in loaders_of(self.track) if each.totals["batches"] and not each.only_warmed_up]

    def share(self, *phases: str) -> float:
        """Return the share of the steady loop that these phases took."""
        timeline = self.track.timeline
        return float(timeline.durations[self._loop.spans & timeline.in_phase(*phases)].sum() / self._loop.seconds)

    def share_of(self, seconds: float) -> float:
        """Return seconds of the whole loop as a share of it."""
        timeline = self.track.timeline
        return min(1.0, seconds / max(timeline.loop_s - timeline.total("profiler", "compile"), 1e-9))

    def operators_share(self, *words: str) -> float:
        """Return the share of the loop in operators with one of these words in their names.

        If no step could be traced, it is that of the forward and backward passes.
        """
        if not (operators := self.track.traces.operators):
            return self.share("forward", "backward")
        return self.share_of(sum(row["seconds"] for row in operators if any(word in row["name"] for word in words)))

    def line(self, pattern: str) -> Location | None:
        """Return the first of the user's lines that matches."""
        return next(iter(self.track.run.code.find(pattern)), None)

    @property
    def optimizer_line(self) -> Location | None:
        """The line that makes the optimizer, where the model is sure to exist."""
        return self.line(rf"(?<![\w]){self.track.facts.get('optimizer', {}).get('name', 'Optimizer')}\(")
