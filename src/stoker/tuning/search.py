"""Measures each proposal, then the winners together, and decides what to keep."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from stoker.tuning import losses
from stoker.tuning.evidence import Evidence
from stoker.tuning.first_run import FirstRun
from stoker.tuning.lever import Proposal, Settings, Skip, lever, lever_names
from stoker.tuning.pairs import WARM_UP_SHARE, BaselineFailed, Length, Pair, TooLong, time_pair
from stoker.tuning.speedup import Speedup, speedup_of, spread_between_runs
from stoker.tuning.trial.process import Launcher, OutOfTime, TrialFailed

LEAST_GAIN = 1.05
_MOST_PAIRS, _CONFIRMING_PAIRS = 3, 2
_SCREENING_S, _CONFIRMING_S, _BLOCK_S, _FEWEST_BLOCKS = 2.5, 6.0, 0.25, 6  # of the baseline's steady steps
_MUCH_FASTER, _MOST_STRETCH, _NOTABLE_ONE_OFF_S = 2.5, 10, 1.0


@dataclass(eq=False)
class Measurement:
    """What some levers did. `status` is "measured", "crashed", "hung", "ended" or "unfinished"."""

    settings: Settings
    status: str = "unfinished"
    pairs: list[Pair] = field(default_factory=list)
    speedup: Speedup | None = None
    results: str = losses.UNCHECKED
    problem: str = ""
    log: str | None = None
    seconds: float = _SCREENING_S
    stretch: float = 1.0  # its runs' steps, against the baseline's
    first_one_off_s: float = 0.0  # later starts may find a cache
    kept: bool = False

    @property
    def gain(self) -> float:
        return self.speedup.value if self.speedup else 0.0

    @property
    def one_off_s(self) -> float:
        spent = min((pair.one_off_s for pair in self.pairs), default=0.0)
        return spent if spent > _NOTABLE_ONE_OFF_S else 0.0

    def updates_to_repay(self, one_off_s: float) -> float | None:
        """Return after how many updates a cost is made up for, or None if never."""
        if self.gain <= 1:
            return None
        return one_off_s / (fmean(fmean(pair.baseline) for pair in self.pairs) * (1 - 1 / self.gain))


@dataclass
class Search:
    """Its `measurements`, `skipped` and `chosen` are valid at any moment, so an interrupted search has a result."""

    launcher: Launcher
    first: FirstRun
    evidence: Evidence
    in_turns: bool
    may_change_results: bool
    before_pair: Callable[[Measurement], None]
    after_measuring: Callable[[Measurement], None]
    measurements: list[Measurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by lever
    chosen: Measurement | None = None
    stopped_by: str = ""
    _pairs: list[Pair] = field(default_factory=list)
    _pair_s: float = 0.0
    _most_steps: float = float("inf")  # that a trial can make before the script saves or ends

    @property
    def updates_per_step(self) -> float:
        return self.first.steps / max(self.evidence.track.steps, 1)

    def run(self, names: list[str] | None = None) -> None:
        """Try these levers, or all."""
        self._pair_s = 2 * (self.first.startup_s + self.first.loop_s)
        winners: list[Measurement] = []
        waiting = self._proposals(names or lever_names())
        try:
            for name in list(waiting):
                winners += self._try_lever(name, waiting[name], len(winners))
                del waiting[name]
            if winners:
                self._choose(sorted(winners, key=lambda each: -each.gain))
        except (OutOfTime, KeyboardInterrupt, BaselineFailed) as reason:
            self.stopped_by = {OutOfTime: "The budget ran out.", KeyboardInterrupt: "It was interrupted."}.get(
                type(reason), f"The script failed without any lever. {reason}"
            )
            tried = {name for each in self.measurements for name in each.settings}
            self.skipped |= {name: "the search stopped first" for name in waiting if name not in tried}
            if self.chosen is None and (good := list(filter(self._is_good, self.measurements))):
                self._keep(max(good, key=lambda each: each.speedup.low if each.speedup else 0))

    def _proposals(self, names: list[str]) -> dict[str, list[Proposal]]:
        found = {}
        for name in names:
            try:
                if proposals := list(lever(name).propose(self.evidence)):
                    if lever(name).changes_results and not self.may_change_results:
                        raise Skip("it changes results, which --change-results allows")
                    found[name] = proposals
            except Skip as reason:
                self.skipped[name] = str(reason)
        return dict(sorted(found.items(), key=lambda item: -item[1][0].share))

    def _try_lever(self, name: str, proposals: list[Proposal], winners: int) -> list[Measurement]:
        """Return the lever's best measurement, if any is good. Time is left for confirming the winners."""
        tried: list[Measurement] = []
        deadline = self.launcher.deadline
        for proposal in proposals:
            has_winner = winners or any(map(self._is_good, tried))
            last_moment = deadline - _CONFIRMING_PAIRS * (self._pair_s + _CONFIRMING_S) * bool(has_winner)
            if has_winner and time.monotonic() + self._pair_s > last_moment:
                self.skipped |= {} if tried else {name: "the budget was too short"}
                break
            tried.append(measurement := Measurement({name: proposal.value, **proposal.along_with}))
            self.launcher.deadline = last_moment
            try:
                self._measure(measurement, 1, tried[-2] if proposal.repeats_losses else None)
            except OutOfTime:
                if not has_winner:
                    raise
            finally:
                self.launcher.deadline = deadline
            if measurement.status != "measured" or not self._is_allowed(measurement):
                break
        good = list(filter(self._is_good, tried))
        # A later proposal changes more, so it has to be clearly better.
        best = max(good, key=lambda each: each.gain / LEAST_GAIN ** good.index(each), default=None)
        return [best] if best else []

    def _choose(self, winners: list[Measurement]) -> None:
        """Measure the winners again, together. What was picked for its figure needs a new one."""
        settings = {name: value for each in reversed(winners) for name, value in each.settings.items()}
        together = Measurement(settings, seconds=_CONFIRMING_S, stretch=max(each.stretch for each in winners))
        if any(each.results == losses.CHANGED for each in winners):
            together.results = losses.CHANGED
        best = winners[0]
        try:
            self._measure(together, _CONFIRMING_PAIRS)
        finally:
            if settings == best.settings:  # one row for both
                together.first_one_off_s = best.first_one_off_s
                self.measurements.remove(together if together.status == "unfinished" else best)
        gains_less = best.speedup is not None and together.gain < best.speedup.low
        if settings != best.settings and (gains_less or not self._is_good(together)):
            # They get in each other's way, so try without the least of them.
            self._choose(winners[:-1])
            if not self._is_good(together) or (self.chosen and self.chosen.gain >= together.gain):
                return
        if self._is_good(together):
            self._keep(together)

    def _keep(self, chosen: Measurement) -> None:
        self.chosen = chosen
        for each in self.measurements:
            each.kept = self._is_good(each) and each.settings.items() <= chosen.settings.items()

    def _is_allowed(self, measurement: Measurement) -> bool:
        is_wanted = measurement.results != losses.CHANGED or self.may_change_results
        return is_wanted and measurement.results != losses.NOT_FINITE

    def _is_good(self, measurement: Measurement) -> bool:
        return not self.objection_to(measurement)

    def objection_to(self, measurement: Measurement) -> str:
        """Return why it cannot be kept, or nothing."""
        if measurement.status != "measured" or measurement.speedup is None:
            return measurement.status
        if not self._is_allowed(measurement):
            return "changes results"
        if measurement.speedup.high < 1:
            return "slower"
        if measurement.speedup.low <= 1:
            return "within noise"
        if measurement.gain < LEAST_GAIN:
            return "gains under 5%"
        repaid, total = measurement.updates_to_repay(measurement.one_off_s), self.evidence.total_steps
        return "the run is too short to repay it" if total and repaid and repaid > total * self.updates_per_step else ""

    def _measure(self, measurement: Measurement, fewest_pairs: int, repeats: Measurement | None = None) -> None:
        """Add pairs of runs until it is clear whether the levers gain."""
        self.measurements.append(measurement)
        try:
            while len(measurement.pairs) < fewest_pairs or self._is_unclear(measurement, fewest_pairs):
                self.before_pair(measurement)
                self._add_pair(measurement, repeats)
        except TrialFailed as failure:
            measurement.status, measurement.speedup, measurement.log = failure.status, None, str(failure.trial.log)
            hints = (lever(name).if_it_crashes for name in measurement.settings if failure.status == "crashed")
            measurement.problem = " ".join(filter(None, [str(failure), *hints]))
        finally:
            self.after_measuring(measurement)

    def _is_unclear(self, measurement: Measurement, fewest_pairs: int) -> bool:
        if measurement.speedup is None or len(measurement.pairs) >= _MOST_PAIRS + fewest_pairs - 1:
            return False
        name = next(iter(measurement.settings))
        rivals = [each.gain for each in self.measurements[:-1] if name in each.settings and self._is_good(each)]
        to_beat = LEAST_GAIN * (max(rivals, default=1) if fewest_pairs == 1 else 1)
        return self._is_allowed(measurement) and measurement.gain >= to_beat and measurement.speedup.low < 1.02

    def _add_pair(self, measurement: Measurement, repeats: Measurement | None) -> None:
        began, length = time.monotonic(), self._length(measurement)
        try:
            pair = self._time_pair(measurement, length)
        except TooLong as limit:
            self._most_steps = min(limit.args[0], length.trial - 1)
            return
        self._pair_s = min(self._pair_s, time.monotonic() - began) if self._pairs else time.monotonic() - began
        self._pairs.append(pair)
        measurement.first_one_off_s = max(measurement.first_one_off_s, pair.one_off_s)
        results = losses.compare_losses(pair.losses, pair.baseline_losses, self.first.losses, measurement.settings)
        is_reproducible = losses.are_identical(pair.baseline_losses, self.first.losses)
        if repeats and is_reproducible and not losses.are_identical(pair.losses, repeats.pairs[0].losses):
            results = losses.CHANGED
            measurement.problem = "Its losses differ from those of the row above, so the dataset keeps some state."
        if measurement.results not in (losses.CHANGED, losses.NOT_FINITE) or results == losses.NOT_FINITE:
            measurement.results = results
        gain = sum(pair.baseline) / sum(pair.trial)
        works_ahead = any(lever(name).works_ahead for name in measurement.settings)
        if works_ahead and gain > _MUCH_FASTER and measurement.stretch == 1:
            # Over few steps, a much faster trial would live on the batches that were loaded in its warm-up.
            measurement.stretch = min(gain, _MOST_STRETCH)
            if self._length(measurement).trial > 1.5 * length.trial and self._is_allowed(measurement):
                return
        measurement.pairs.append(pair)
        measurement.status = "measured"
        measurement.speedup = speedup_of(measurement.pairs, spread_between_runs(self.in_turns, self._pairs))

    def _length(self, measurement: Measurement) -> Length:
        """Return the steps that take the measurement's time, as far as the script may have them."""
        first, update_s = self.first, self.evidence.step_s / self.updates_per_step
        most = min(self._most_steps, (self.evidence.total_steps or float("inf")) * self.updates_per_step - 1)
        most = max(most, first.steps) if first.ended_by == "time" else first.steps
        steps = min(max(first.steps, measurement.seconds / update_s / (1 - WARM_UP_SHARE)), most)
        blocks = max(_FEWEST_BLOCKS, round(steps * (1 - WARM_UP_SHARE) * update_s / _BLOCK_S))
        return Length(int(steps), int(min(steps * measurement.stretch, most)), blocks)

    def _time_pair(self, measurement: Measurement, length: Length) -> Pair:
        arguments = self.launcher, self.first, measurement.settings, length
        if not self.in_turns:
            return time_pair(*arguments, in_turns=False)
        try:
            return time_pair(*arguments, in_turns=True)
        except (TrialFailed, BaselineFailed) as failure:
            if self._pairs and isinstance(failure, TrialFailed):
                raise
        # Two copies of the script may want the same port, lock or memory.
        pair = time_pair(*arguments, in_turns=False)
        self.in_turns = False
        return pair
