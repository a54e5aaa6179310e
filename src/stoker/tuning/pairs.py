"""Times a trial and the baseline on the same steps."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stoker.tuning.first_run import FirstRun
from stoker.tuning.lever import Settings, lever
from stoker.tuning.trial.process import Launcher, Trial, TrialFailed

WARM_UP_SHARE, _FEWEST_BLOCKS = 0.2, 2
_HOPELESS = 1.25  # times the baseline's time
_STARTUP_PATIENCE_S, _PATIENCE_S = 20.0, 10.0


class Block(NamedTuple):
    """Some consecutive steps."""

    steps: int
    seconds: float
    compiled: bool


class Pair(NamedTuple):
    """The seconds of a step in each steady block, the seconds beyond those that the levers cost, and the losses."""

    baseline: list[float]
    trial: list[float]
    one_off_s: float
    baseline_losses: list[float]
    losses: list[float]


class BaselineFailed(Exception):
    """The script failed without any lever."""


class TooLong(Exception):
    """The script saves or ends too soon for this length. The argument is the most steps that a run can have."""


@dataclass
class _Side:
    """One of a pair's two runs. `marks` are the steps that end its first step, its warm-up and each block."""

    settings: Settings
    marks: list[int]
    first: FirstRun
    blocks: list[Block] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    has_ended: bool = False

    def start(self, launcher: Launcher, stack: contextlib.ExitStack) -> None:
        self._trial = stack.enter_context(Trial(launcher, self.settings))
        self._step = self._graphs = 0

    def advance(self) -> None:
        """Run to the next mark. It has ended instead if the script would save or finish first."""
        mark, trial = self.marks[len(self.blocks)], self._trial
        setup_s = sum(lever(name).setup_s for name in self.settings)
        usual_s = max(self.first.slowest_s, (mark - self._step) * self.first.loop_s / self.first.steps)
        patience_s = _PATIENCE_S + 5 * usual_s if self._step else _STARTUP_PATIENCE_S + 3 * self.first.startup_s
        began = time.monotonic()
        try:
            while True:
                if trial.awaits_answer:
                    trial.go_on(mark)
                event = trial.next_event(patience_s + setup_s)
                if event["event"] == "step" and event["step"] >= mark:
                    break
                is_expected = event["step"] < self.first.steps and event["event"] != "reaching out"
                if not (is_expected or (event["event"] == "save" and self.first.first_save is not None)):
                    raise TrialFailed(trial, "ended", f"It ended after {event['step']} steps.")
        except TrialFailed as failure:
            if failure.status != "ended" or len(self.blocks) < 2 + _FEWEST_BLOCKS:
                is_too_long = trial.step >= self.first.steps and (failure.status == "ended" or not self.settings)
                if is_too_long and self.marks[-1] > self.first.steps:
                    raise TooLong(max(self.first.steps, trial.step - 1)) from None
                raise failure if self.settings else BaselineFailed(f"{failure} See {trial.log}.") from None
            self.has_ended = True
            return
        # By our clock, since its workers go on until we hold them. Both sides start at once, though.
        seconds = time.monotonic() - began if self._step else event["seconds"]
        self.blocks.append(Block(mark - self._step, seconds, event.get("graphs", 0) != self._graphs))
        self._step, self._graphs = mark, event.get("graphs", 0)
        self.losses += event["losses"]
        self.has_ended = len(self.blocks) == len(self.marks)

    def freeze(self) -> None:
        self._trial.freeze()


def _marks(steps: int, blocks: int) -> list[int]:
    warm_up = max(2, round(WARM_UP_SHARE * steps))
    return [1, *np.unique(np.linspace(warm_up, steps, blocks + 1).round().astype(int)).tolist()]


class Length(NamedTuple):
    """The steps of the baseline and of the trial, and the blocks into which each is cut after its warm-up."""

    baseline: int
    trial: int
    blocks: int


def time_pair(launcher: Launcher, first: FirstRun, settings: Settings, length: Length, in_turns: bool) -> Pair:
    """Time the baseline and the levers.

    With `in_turns`, both are alive, and alternate block by block, so a drift in the machine's speed hits them alike.
    Otherwise they run one after the other.
    """
    baseline = _Side({}, _marks(length.baseline, length.blocks), first)
    trial = _Side(settings, _marks(length.trial, length.blocks), first)
    sides = [baseline, trial] if launcher.started % 4 < 2 else [trial, baseline]
    for alive in [sides] if in_turns else [[side] for side in sides]:
        with contextlib.ExitStack() as stack:
            for side in alive:
                side.start(launcher, stack)
            while not any(side.has_ended for side in alive) and not _is_hopeless(baseline, trial):
                for side in alive:
                    side.advance()
                    if in_turns:
                        side.freeze()
        time.sleep(0.05)  # the killed processes' memory is still being freed
    return _pair(baseline, trial)


def _steady(baseline: _Side, trial: _Side) -> list[tuple[Block, Block]]:
    """Return the blocks after the warm-up, without those in which something was compiled, unless most are such."""
    blocks = list(zip(baseline.blocks[2:], trial.blocks[2:], strict=False))
    steady = [pair for pair in blocks if not any(block.compiled for block in pair)]
    return steady if len(steady) >= max(_FEWEST_BLOCKS, len(blocks) // 3) or not trial.has_ended else blocks


def _is_hopeless(baseline: _Side, trial: _Side) -> bool:
    blocks = _steady(baseline, trial)
    return len(blocks) >= 4 and all(
        new.seconds / new.steps > _HOPELESS * old.seconds / old.steps for old, new in blocks
    )


def _pair(baseline: _Side, trial: _Side) -> Pair:
    blocks = _steady(baseline, trial) or list(zip(baseline.blocks[2:], trial.blocks[2:], strict=False))
    old, new = ([block.seconds / block.steps for block in side] for side in zip(*blocks, strict=True))

    def one_off_s(side: _Side, step_s: list[float]) -> float:
        return sum(block.seconds - block.steps * float(np.mean(step_s)) for block in side.blocks)

    return Pair(old, new, max(0.0, one_off_s(trial, new) - one_off_s(baseline, old)), baseline.losses, trial.losses)
