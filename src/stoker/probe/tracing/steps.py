"""Runs the steps that `schedule.py` chooses under PyTorch's profiler, and records what they show."""

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import get_ident, main_thread
from time import perf_counter_ns
from typing import Any

from stoker.probe import timeline as labels
from stoker.probe.state import Probe, from_a_signal_handler
from stoker.probe.tracing import events, flops, memory, summary
from stoker.probe.tracing.dataflow import Dataflow
from stoker.probe.tracing.lines import LineTracer
from stoker.probe.tracing.module_names import ModuleNames
from stoker.probe.tracing.schedule import DATAFLOW, INFERENCE, MANY_NODES, MOST_NODES, Plan, Schedule
from stoker.probe.tracing.torch_profiler import QuietProfiler

_MOST_INFERENCE_PASSES, _MOST_TEST_PASSES, _LONGEST_PYTHON_NS = 4, 40, 60_000_000
_EVENT_S, _LINE_S = 4e-6, 3e-6  # the most by which each slows the traced step
_RUNS_PYTHON = labels.OTHER, labels.COMPUTE, labels.FORWARD, labels.FORWARD_NO_GRAD, labels.FORWARD_EVAL


@dataclass
class _Trace:
    kind: str
    profiler: QuietProfiler
    on_device: bool
    began_ns: int
    deadline_ns: int
    thread: int = field(default_factory=get_ident)
    marks: list[events.Mark] = field(default_factory=list)
    lines: LineTracer | None = None
    steps: int = 0
    passes: int = 0
    activations: int | None = None
    leaves: list[Any] = field(default_factory=list)
    wanted_steps: int = 1
    first_node: int = 0
    has_backward: bool = False
    is_muted: bool = False
    python_ns: int = 0  # sampled since the last label, outside long operators
    sampled_ns: int = 0
    nodes: int = 0  # how many autograd had made by then


class StepTracer:
    """Traces steps within a budget of time. If tracing fails, or the script profiles itself, there is no more of it."""

    def __init__(self, probe: Probe, torch: Any, optimizers: Callable[[], list[Any]]) -> None:
        self.trace: _Trace | None = None
        self.model: dict[str, Any] = {}  # the facts of the largest that was trained
        self._step_nodes = 0  # that autograd made in the last step
        self._ranges: set[int] = set()  # the ids of those that were opened in a trace, and are still open
        self.optimizers_made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._probe, self._torch, self._optimizers = probe, torch, optimizers
        self._nodes = self._nodes_made()
        self._names = ModuleNames(probe, torch)
        self._schedule = Schedule(probe.timeline.origin_ns)
        self._starting = self._busy = False
        self._step_ended_ns = 0
        self._stand_back_for_others()
        probe.after_step.append(self._after_step)
        probe.at_sample.append(self._keep_small)
        probe.at_exit.append(self._at_exit)
        probe.after_fork.append(lambda: self._give_up(None))
        probe.patches.on_undo(self.interrupt)
        if hasattr(os, "register_at_fork"):  # a child would inherit the running profiler, and fill its memory
            os.register_at_fork(before=self.interrupt)

    def _stand_back_for_others(self) -> None:
        """Make way for the script's own profiler, of which only one can run, and for the capture of a CUDA graph."""

        def before_profiler(*_: Any) -> None:
            if not self._starting:
                self._give_up("the script runs PyTorch's profiler itself")

        torch, around = self._torch, self._probe.patches.around
        profiler = torch.autograd.profiler
        around(profiler.profile, "_prepare_trace", before_profiler, self._probe.leave)
        for owner in (profiler.emit_nvtx, profiler.emit_itt, torch.autograd.profiler_legacy.profile):
            around(owner, "__enter__", before_profiler, self._probe.leave)
        around(profiler.record_function, "__enter__", self._open_range, self._probe.leave)
        around(
            profiler.record_function, "__exit__", lambda args, _: self._ranges.discard(id(args[0])), self._probe.leave
        )
        around(torch.cuda.CUDAGraph, "capture_begin", lambda *_: self.interrupt(), self._probe.leave)

    def _open_range(self, args: Any, _: Any) -> None:
        if self.trace is not None:
            self._ranges.add(id(args[0]))

    def _nodes_made(self) -> int:
        return int(self._torch.autograd._get_sequence_nr())

    def mark(self, kind: int, value: Any = None) -> None:
        """Put a mark among the profiler's events, if this is the thread that is being traced."""
        if (trace := self.trace) is not None and trace.thread == get_ident():
            trace.marks.append((kind, value))
            with self._torch._C._profiler._RecordFunctionFast(f"{events.MARK}{len(trace.marks) - 1}"):
                pass

    def before_forward(self, label: int) -> None:
        """Begin or end an inference trace, as a model is called under this label."""
        self._step_ended_ns = self._step_ended_ns or perf_counter_ns()  # where the first step begins
        if (trace := self.trace) is not None and trace.kind == INFERENCE:
            trace.passes += 1
            if label == labels.FORWARD or trace.passes >= _MOST_INFERENCE_PASSES:
                self.interrupt()
        elif trace is not None and label != labels.FORWARD:
            trace.passes += 1
            if trace.passes > _MOST_TEST_PASSES:  # such as sampling from a language model: try another step
                self.interrupt()
        elif trace is None and label != labels.FORWARD:
            self._begin(self._schedule.before_inference(label))

    def before_backward(self, node: Any) -> None:
        """Find the weights, and in the first trace measure the activations."""
        if (trace := self.trace) is not None and node is not None and not trace.steps:
            with self._own_time():
                if not self._schedule.timings:
                    saved = sum(memory.saved_for_backward(self._torch, node).values())
                    trace.activations = max(saved, trace.activations or 0)
                if not self._schedule.timings or trace.kind == DATAFLOW:
                    trace.leaves += memory.leaves(node)

    def after_backward(self) -> None:
        """End the trace of a step that has many passes, once it has seen enough of them."""
        if (trace := self.trace) is not None:
            trace.has_backward = True
            if self._step_nodes > MOST_NODES and self._nodes_made() - trace.first_node > MANY_NODES:
                self.interrupt()

    def before_compiling(self) -> None:
        """Stop tracing for now. A compiled kernel reads tensors unseen, so there will be no dataflow trace."""
        if self._schedule.wants_dataflow:
            self._probe.note_facts(not_traced="what became of each result, since torch.compile hides that")
        self._schedule.wants_dataflow = False
        self.interrupt()

    def _after_step(self, optimizer: int) -> None:
        optimizers = len(self._optimizers() if self._schedule.steps else self.optimizers_made)
        if not self._schedule.ends_step(optimizer, optimizers):
            return
        self._step_nodes, self._nodes = self._nodes_made() - self._nodes, self._nodes_made()
        if (trace := self.trace) is not None:
            trace.steps += trace.kind != INFERENCE
            self.mark(events.STEP)
            if trace.kind != INFERENCE and trace.steps < trace.wanted_steps:
                return
            self.interrupt()
        now = perf_counter_ns()
        step_s, self._step_ended_ns = (now - (self._step_ended_ns or now)) / 1e9, now
        if self._schedule.is_on and trace is None and self._probe.backwards:
            self._begin(self._schedule.after_step(step_s, self._step_nodes))

    @contextlib.contextmanager
    def _own_time(self) -> Iterator[None]:
        """Put the block's time under the profiler's own label. An error in it ends the tracing, and nothing else."""
        began, previous = perf_counter_ns(), self._probe.timeline.enter(labels.PROFILER)
        self._busy, collects = True, gc.isenabled()
        gc.disable()  # the events are many and short-lived, and would set off a full collection
        try:
            yield
        except Exception as error:
            if from_a_signal_handler(error):
                raise
            self._busy = False
            self._give_up(f"it failed with {type(error).__name__}: {error}")
        finally:
            self._busy = False
            if collects:
                gc.enable()
            self._probe.timeline.enter(previous)
            self._schedule.spent_s += (perf_counter_ns() - began) / 1e9

    def _begin(self, plan: Plan | None) -> None:
        # PyTorch writes to freed memory if a range is closed under a later profiler, or a thread ends under one.
        if plan is None or not self._schedule.is_on or self._ranges or self._torch.autograd._profiler_enabled():
            return
        kind, longest_s, steps = plan
        if get_ident() != main_thread().ident:
            self._give_up("training runs outside the main thread")
            return
        with self._own_time():
            on_device, now = self.model.get("device") == "cuda", perf_counter_ns()
            if on_device and self.model["device_index"] != self._torch.cuda.current_device():
                self._give_up("the model is not on the current GPU, which torch.cuda.set_device() chooses")
                return
            if on_device and self._torch.cuda.is_current_stream_capturing():
                return
            profiler = QuietProfiler(self._torch, on_device, with_memory=kind == DATAFLOW)
            self._starting = True
            try:
                profiler.start()
            finally:
                self._starting = False
            self.trace = _Trace(
                kind,
                profiler,
                on_device,
                now,
                now + int(longest_s * 1e9),
                wanted_steps=steps,
                first_node=self._nodes_made(),
            )
            if kind == DATAFLOW:
                self.trace.lines = LineTracer(self._probe.stacks, self._on_line)
            self._probe.timeline.on_label = self._on_label

    def _on_line(self, stack: int) -> None:
        self.mark(events.LINE, stack)

    def _on_label(self, label: int) -> None:
        if (trace := self.trace) is None or trace.thread != get_ident():
            return
        if trace.is_muted:
            self._mute(False)
        self.mark(events.LABEL, label)
        trace.python_ns = 0
        if trace.lines is not None:
            trace.lines.resume() if label in _RUNS_PYTHON else trace.lines.pause()
        if label > labels.PROFILER:  # a loader's, whose operators are many, and none of the model's
            self._mute(True)

    def _mute(self, is_muted: bool) -> None:
        if self.trace is not None:
            self.trace.is_muted = is_muted
            self._torch.autograd._enable_record_function(not is_muted)

    def _keep_small(self, now: int) -> None:
        """Look away from a long stretch of tiny operators between the passes, and end a trace that has overrun."""
        if (trace := self.trace) is None or trace.thread != get_ident():
            return
        label, since, trace.sampled_ns = self._probe.timeline.current, now - trace.sampled_ns, now
        if label == labels.OTHER and not trace.is_muted and not self._probe.sampler.was_late:
            trace.python_ns += min(since, _LONGEST_PYTHON_NS // 4)
            if trace.nodes != (nodes := self._nodes_made()):  # it is part of the model
                trace.nodes, trace.python_ns = nodes, 0
            if trace.python_ns > _LONGEST_PYTHON_NS:
                if trace.lines is not None:
                    trace.lines.pause()
                self.mark(events.GAP)
                self._mute(True)
        is_large = self._nodes_made() - trace.first_node > trace.wanted_steps * MOST_NODES * 1.2
        if (now > trace.deadline_ns or is_large) and label not in (labels.BACKWARD, labels.GC):
            self.interrupt()

    def _give_up(self, reason: str | None) -> None:
        if self._schedule.is_on and reason:
            self._probe.note_facts(not_traced=f"modules, operators and memory, since {reason}")
        self._schedule.is_on = False
        self.interrupt()

    def interrupt(self) -> None:
        """End the trace that is running, if any, and record it."""
        if (trace := self.trace) is None or trace.thread != get_ident() or self._busy:
            return
        timeline, began = self._probe.timeline, perf_counter_ns()
        with self._own_time():
            self.trace, timeline.on_label, results = None, None, trace.profiler.stop()
            line: dict[str, Any] = {"kind": trace.kind, "steps": trace.steps, "used": trace.profiler.used}
            line |= {"start": timeline.microseconds(trace.began_ns), "end": timeline.microseconds(began)}
            if not trace.steps and (nodes := self._nodes_made() - trace.first_node) > MANY_NODES:
                line["part"] = min(1.0, nodes / max(self._step_nodes, 1))  # of a step
            if self._probe.active and (trace.steps or trace.kind == INFERENCE or "part" in line):
                self._schedule.has_traced = True
                line |= self._tables(trace, results)
            else:
                self._schedule.count_cut_short()
            self._probe.writer.add("trace", **line)
        if trace.kind != INFERENCE and trace.wanted_steps == 1:
            self._schedule.timing_cost_s = (perf_counter_ns() - began) / 1e9

    def _tables(self, trace: _Trace, results: Any) -> dict[str, Any]:
        torch = self._torch
        traced = events.TracedSteps(torch, results, trace.marks, trace.on_device, has_lines=trace.lines is not None)
        called = {id(module): module for kind, module in trace.marks if kind == events.ENTER}
        models = self._names.models_of(list(called.values()))
        described, held = self._names.describe(models), memory.by_kind(torch, models, self._optimizers(), trace.leaves)
        tables: dict[str, Any] = {"on_device": trace.on_device, "labels": summary.labels(traced)}
        tables["overhead_s"] = len(traced.details) * _EVENT_S + trace.profiler.used.get("system_s", 0)
        if trace.lines is not None:
            self._schedule.wants_dataflow = False
            optimised = memory.optimised(torch, list(self.optimizers_made))
            with_gradients = memory.with_gradients(torch, models) if optimised else set()
            flows = Dataflow(torch, traced, set(held["weights"]) | optimised, optimised, with_gradients).flows
            tables["operations"] = summary.operations(traced, flows, described)
            tables["hits"] = [
                [stack, count / max(trace.steps, 1)] for stack, count in trace.lines.hits.most_common(500)
            ]
            tables["overhead_s"] += len(traced.details) * _EVENT_S + trace.lines.events * _LINE_S
        if trace.wanted_steps > 1:
            return tables
        if trace.kind != INFERENCE and not (trace.steps or trace.has_backward):
            self._probe.note_facts(not_traced="modules, operators and memory, since a pass has too many operations")
            return tables
        self._schedule.covered |= {label for _, label in traced.module_s}
        if trace.kind != INFERENCE:
            if not self._schedule.timings:
                sizes = {kind: sum(storages.values()) for kind, storages in held.items()}
                sizes["weights"] += sizes.pop("buffers")
                tables["memory"] = sizes | {"activations": trace.activations or None}
            self._schedule.count_timing()
        return tables | {"modules": summary.modules(traced, described), "operators": summary.operators(traced)}

    def _at_exit(self) -> None:
        """Measure the device's peak, now that nothing of the script's can be disturbed."""
        self.interrupt()
        if self._schedule.timings and self._schedule.is_on:
            with self._own_time():
                device, dtype = self.model.get("device", "cpu"), self.model.get("dtype", "float32")
                if device == "cuda":
                    self._probe.note_facts(device_peak_bytes=self._torch.cuda.max_memory_allocated())
                self._probe.note_facts(peak_flops=flops.peak_per_second(self._torch, device, dtype))
