"""Chooses the few steps to trace with PyTorch's profiler, within a budget of time.

A timing trace is one step with little overhead. The dataflow trace is two steps, with lines and allocations too.
An inference trace is a few passes without gradients, of a kind that no traced step had.
"""

import os
from time import perf_counter_ns
from typing import NamedTuple

SWITCH = "STOKER_TRACE"
TIMING, DATAFLOW, INFERENCE = "timing", "dataflow", "inference"
MANY_NODES, MOST_NODES = 1500, 6000  # of autograd's in a step, each of which costs about 0.4 ms to trace
_FIRST_DATAFLOW_STEP, _SECOND_TIMING_STEP = 3, 7
_MOST_TIMINGS, _MOST_CUT_SHORT, _LONGEST_CYCLE = 5, 4, 12
# What tracing may cost: a fixed time, and a share of the run so far. Further timing traces add the least.
_ALLOWANCE_S, _TIMING_ALLOWANCE_S, _ALLOWANCE_SHARE = 2.0, 0.35, 0.005
_DATAFLOW_COST = 3  # in timing traces


class Plan(NamedTuple):
    """A trace that is due."""

    kind: str
    longest_s: float
    steps: int = 1


class Schedule:
    """Counts the steps and what tracing has cost, and says which trace comes next."""

    def __init__(self, origin_ns: int) -> None:
        self.is_on = os.environ.get(SWITCH) != "off"
        self.wants_dataflow, self.has_traced = True, False
        self.steps = self.timings = 0
        self.spent_s = self.timing_cost_s = 0.0
        self.covered: set[int] = set()  # the labels that a trace has seen
        self._origin_ns = origin_ns
        self._next_timing = 1
        self._cut_short = self._passes_without_grad = self._updates = 0
        self._stepped: set[int] = set()

    def ends_step(self, optimizer: int, optimizers: int) -> bool:
        """Count an update, and return whether it ends a step. Optimizers that take turns share one."""
        self._stepped.add(optimizer)
        self._updates += 1
        if optimizer and len(self._stepped) < optimizers and self._updates < _LONGEST_CYCLE:
            return False
        self._stepped, self._updates, self.steps = set(), 0, self.steps + 1
        return True

    def after_step(self, step_s: float, nodes: int) -> Plan | None:
        """Return the trace to begin after a step that took this long and made this many of autograd's nodes."""
        if self.wants_dataflow and not self.timings and nodes > MANY_NODES:
            # Each trace is dear, so one step must do for all.
            return Plan(DATAFLOW, 2 + 10 * step_s) if self.steps > 1 else None
        if nodes > MOST_NODES and self.has_traced:
            return None
        if self.wants_dataflow and self.timings and self.steps >= _FIRST_DATAFLOW_STEP:
            affordable = self._can_afford(_DATAFLOW_COST * self.timing_cost_s, _ALLOWANCE_S)
            return Plan(DATAFLOW, 1 + 10 * step_s, steps=2) if affordable else None
        is_due = self.steps >= self._next_timing and self.timings < _MOST_TIMINGS
        if is_due and (not self.timings or self._can_afford(self.timing_cost_s, _TIMING_ALLOWANCE_S)):
            return Plan(TIMING, 1 + 4 * step_s)
        return None

    def before_inference(self, label: int) -> Plan | None:
        """Return the trace to begin as a model is called without gradients, under this label."""
        if label in self.covered or not self.timings:
            return None
        self._passes_without_grad += 1
        if self._passes_without_grad < 2 or not self._can_afford(self.timing_cost_s, _ALLOWANCE_S / 2):
            return None
        self.covered.add(label)
        return Plan(INFERENCE, 2.0)

    def count_timing(self) -> None:
        self.timings += 1
        self._next_timing = max(_SECOND_TIMING_STEP, 2 * self.steps)

    def count_cut_short(self) -> None:
        self._cut_short += 1
        self.is_on &= self._cut_short < _MOST_CUT_SHORT

    def _can_afford(self, cost_s: float, allowance_s: float) -> bool:
        elapsed_s = (perf_counter_ns() - self._origin_ns) / 1e9
        return self.spent_s + cost_s < allowance_s + _ALLOWANCE_SHARE * elapsed_s
