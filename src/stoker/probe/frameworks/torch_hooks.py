"""Hooks on PyTorch: forward, backward, optimizers, checkpoints and compilation."""

import functools
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import Any

from stoker.probe import patching
from stoker.probe.frameworks import collective_hooks, torch_facts
from stoker.probe.frameworks.cuda import DeviceTrack
from stoker.probe.patching import FAILED, forget_frame
from stoker.probe.standstill.pulse import Pulse
from stoker.probe.state import Probe, is_milestone
from stoker.probe.timeline import (
    BACKWARD,
    CHECKPOINT,
    COMMUNICATION,
    COMPILE,
    COMPUTE,
    FORWARD,
    FORWARD_EVAL,
    FORWARD_NO_GRAD,
    OPTIMIZER,
    OTHER,
)
from stoker.probe.tracing.events import ENTER, LEAVE
from stoker.probe.tracing.memory import graph_of
from stoker.probe.tracing.steps import StepTracer

_SAVERS = [
    ("safetensors.torch", None, "save_file"),
    ("transformers.trainer", "Trainer", "_save_checkpoint"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
]
# These are modules by class, but they prepare data or keep score.
_NOT_MODELS = "torchvision.transforms", "torchaudio.transforms", "kornia.augmentation", "torchmetrics"
_MOST_MODELS, _COMPARED_PASS, _COMPARED_STRETCHES = 1000, 4, 3


def install(probe: Probe, pulse: Pulse) -> None:
    """Hook each part of PyTorch, and the libraries that save checkpoints, as it is imported."""
    when = probe.patches.when_imported
    when("torch", lambda torch: _Training(probe, pulse, torch))
    when("torch._dynamo", patching.hide_from_dynamo)
    when("torch.serialization", lambda module: probe.timed(module, "save", CHECKPOINT, package="torch"))
    for module, owner, name in _SAVERS:
        when(module, functools.partial(_time_saver, probe, owner, name))


def _time_saver(probe: Probe, owner: str | None, name: str, module: Any) -> None:
    probe.timed(getattr(module, owner) if owner else module, name, CHECKPOINT)


def _time_compiles(probe: Probe, tracer: StepTracer, module: Any) -> None:
    def before(args: Any, kwargs: Any) -> Any:
        if not probe.on_timeline():
            return None
        tracer.before_compiling()
        return args[0] if args else kwargs["code"], perf_counter_ns(), probe.timeline.enter(COMPILE)

    def after(token: Any, _: Any) -> None:
        code, began, previous = token
        probe.timeline.enter(previous)
        reasons = sys.modules["torch._dynamo.utils"].guard_failures.get(code)
        probe.note_site(
            "compile",
            function=code.co_qualname,
            file=code.co_filename,
            line=code.co_firstlineno,
            seconds=(perf_counter_ns() - began) / 1e9,
            reason=str(reasons[-1]).strip().splitlines()[0][:300] if reasons and str(reasons[-1]).strip() else None,
        )

    probe.patches.around(module, "_compile", before, after)


class _Training:
    """Labels the timeline during forward passes, backward passes and optimizer steps, and counts the updates."""

    def __init__(self, probe: Probe, pulse: Pulse, torch: Any) -> None:
        self.probe, self.pulse, self.torch = probe, pulse, torch
        self.trained: set[int] = set()
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.optimizers_seen = self.optimizers_made = self.forwards = 0
        self.stepping: list[tuple[Any, int, FrameType]] = []  # the optimizer, the label before it, its frame
        self.inferences = self.inferences_in_a_row = self.stretches = self.last_inference_at = 0
        self.exchanging = False
        self.exchanger: Callable[[], Any] = lambda: None  # the DDP module, which must not be kept alive
        self.device: DeviceTrack | None = None
        self.tracer = StepTracer(probe, torch, lambda: list(self.optimizers))
        patches = probe.patches
        patches.when_imported("torch._dynamo.convert_frame", functools.partial(_time_compiles, probe, self.tracer))
        patches.replace(patching, "tracing", torch.compiler.is_dynamo_compiling)
        self._wrap_module_calls()
        patches.around(torch.autograd, "backward", self.before_backward, self.after_backward)
        patches.around(torch.autograd, "grad", self.before_grad, self.after_backward)
        patches.around(torch.optim.Optimizer, "__init__", self.count_optimizer, lambda *_: None)
        hooks = sys.modules["torch.optim.optimizer"]
        patches.on_undo(hooks.register_optimizer_step_pre_hook(self.before_step).remove)
        patches.on_undo(hooks.register_optimizer_step_post_hook(self.after_step).remove)
        probe.at_milestone.append(self.look_around)
        probe.before_flush.append(lambda: self.device.poll() if self.device else None)
        probe.after_fork.append(lambda: setattr(self, "device", None))

    def look_around(self) -> None:
        """Record PyTorch's settings, and begin to track the GPU once CUDA is in use."""
        self.probe.note_facts(**torch_facts.of_process(self.torch))
        if self.device is None and self.torch.cuda.is_initialized():
            self.device = DeviceTrack(self.torch.cuda, self.probe.timeline, self.probe.fail)
            self.probe.timeline.on_mark = self.device.record

    def _wrap_module_calls(self) -> None:
        """Patch `Module.__call__`. Module hooks would slow every module down, and break compiled graphs."""
        call, probe, before = self.torch.nn.Module.__call__, self.probe, self.before_forward
        tracing, tracer = self.torch.compiler.is_dynamo_compiling, self.tracer

        @functools.wraps(call)
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if tracing():
                return call(module, *args, **kwargs)
            previous = None
            try:
                if probe.timeline.current <= COMPUTE:
                    previous = before(module, args, kwargs)
                if tracer.trace is not None:
                    tracer.mark(ENTER, module)
                return call(module, *args, **kwargs)
            except BaseException as error:
                forget_frame(error)
                raise
            finally:
                if tracer.trace is not None:
                    tracer.mark(LEAVE)
                if previous is not None:
                    probe.timeline.enter(previous)

        probe.patches.replace(self.torch.nn.Module, "__call__", wrapper)

    def before_forward(self, module: Any, args: Any, kwargs: Any) -> int | None:
        probe = self.probe
        if probe.timeline.owner != get_ident() or type(module).__module__.startswith(_NOT_MODELS):
            return None
        try:
            if self.torch.jit.is_tracing():  # whatever is read off a tensor now would become part of the trace
                return None
            training, learning = getattr(module, "training", True), self.torch.is_grad_enabled()
            label = FORWARD if learning else FORWARD_NO_GRAD
            if training and learning:
                self.forwards += 1
                self.exchanging = vars(module).get("require_backward_grad_sync", self.exchanging)  # DDP's
                if "require_backward_grad_sync" in vars(module):
                    self.exchanger = weakref.ref(module)
                if is_milestone(self.forwards) or (id(module) not in self.trained and len(self.trained) < 8):
                    self._look_at_model(module, args, kwargs)
                if len(self.trained) < _MOST_MODELS:
                    self.trained.add(id(module))
            elif not training and id(module) in self.trained:
                label = FORWARD_EVAL
            if label != FORWARD:
                self._look_at_inference([*args, *kwargs.values()])
            self.tracer.before_forward(label)
            return probe.timeline.enter(label)
        except Exception as error:
            probe.fail(error)
            return None

    def _look_at_inference(self, inputs: list[Any]) -> None:
        """Record the input of some passes without gradients. A test gets the same each time, and an agent does not."""
        if self.last_inference_at != self.probe.backwards:
            self.last_inference_at, self.inferences_in_a_row = self.probe.backwards, 0
        self.inferences += 1
        self.inferences_in_a_row += 1
        if self.inferences_in_a_row == _COMPARED_PASS and self.stretches < _COMPARED_STRETCHES:
            self.stretches += 1
            self.probe.note_site(
                "inference", shape=torch_facts.shape_of(inputs), checksum=torch_facts.checksum(self.torch, inputs)
            )
        elif is_milestone(self.inferences):
            self.probe.note_site("inference", shape=torch_facts.shape_of(inputs))

    def _look_at_model(self, module: Any, args: Any, kwargs: Any) -> None:
        if facts := torch_facts.of_model(self.torch, module, args, kwargs):
            self.probe.note_site("model", **facts)
            self.tracer.model = max(self.tracer.model, facts, key=lambda each: each.get("parameters", 0))

    def before_backward(self, args: Any, kwargs: Any) -> Any:
        probe = self.probe
        if not probe.on_timeline(claim=True) or probe.timeline.current == BACKWARD:
            return None
        self._forget_failed_steps()
        loss = args[0] if args else kwargs.get("tensors")
        loss = loss[0] if isinstance(loss, list | tuple) and loss else loss
        node = getattr(loss, "grad_fn", None)
        if node is not None and is_milestone(probe.backwards + 1):
            probe.writer.add("graph", backward=probe.backwards + 1, nodes=len(graph_of(node)))
        computed: list[tuple[int, bool]] = []
        hook = None

        def note_computed() -> None:
            group = getattr(self.exchanger(), "process_group", None)
            try:
                computed.append((perf_counter_ns(), collective_hooks.enter(self.pulse, "backward", group)))
            except Exception as error:
                probe.fail(error)

        if self.exchanging and node is not None:
            # Callbacks run in order once the graph is done. Ours is queued first; DDP's waits for its peers.
            queue = self.torch.autograd.Variable._execution_engine.queue_callback
            hook = node.register_prehook(lambda _: queue(note_computed))
        previous = probe.timeline.enter(BACKWARD)
        self.tracer.before_backward(node)
        return previous, computed, hook

    def before_grad(self, args: Any, kwargs: Any) -> Any:
        """Treat `autograd.grad` as a backward pass if there is no optimizer. Beside one, it is part of a loss."""
        trains = not self.optimizers_made and self.probe.timeline.current == OTHER
        return self.before_backward(args, kwargs) if trains else None

    def after_backward(self, token: Any, result: Any) -> None:
        previous, computed, hook = token
        if hook is not None:
            hook.remove()
        if computed:
            self.probe.timeline.marks.append((computed[0][0], COMMUNICATION))
            if computed[0][1]:
                collective_hooks.leave(self.pulse, result)
        self.probe.leave(previous)
        if result is not FAILED:
            self.tracer.after_backward()
            self.probe.after_backward(updates_are_seen=self.optimizers_made > 0 or previous == COMPUTE)

    def _forget_failed_steps(self) -> None:
        """Drop optimizer steps that raised. No hook follows those, but their frames have left the stack."""
        while self.stepping:
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and frame is not self.stepping[-1][2]:
                frame = frame.f_back
            if frame is not None:
                return
            self.probe.timeline.enter(self.stepping.pop()[1])

    def count_optimizer(self, args: Any, _: Any) -> None:
        self.tracer.optimizers_made.add(args[0])
        self.optimizers_made += 1

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if patching.tracing() or not self.probe.on_timeline(claim=True):
            return None
        timeline = self.probe.timeline
        try:
            self._forget_failed_steps()
            if timeline.current == OPTIMIZER and self.stepping:  # one optimizer wraps another
                self.stepping.append((None, OPTIMIZER, sys._getframe(1)))
                return None
            if optimizer not in self.optimizers:
                self.optimizers[optimizer] = self.optimizers_seen = self.optimizers_seen + 1
                self.probe.note_facts(optimizer=torch_facts.of_optimizer(optimizer))
            self.probe.before_update(self.optimizers[optimizer])
            previous = timeline.enter(OPTIMIZER)
            self.stepping.append((optimizer, previous, sys._getframe(1)))
            if callable(kwargs.get("closure")):
                return args, {**kwargs, "closure": self._outside_optimizer(kwargs["closure"], previous)}
            if len(args) > 1 and callable(args[1]) and not isinstance(args[1], self.torch.nn.Module):
                return (args[0], self._outside_optimizer(args[1], previous), *args[2:]), kwargs
        except Exception as error:
            self.probe.fail(error)
        return None

    def _outside_optimizer(self, closure: Callable[..., Any], label: int) -> Callable[..., Any]:
        """Wrap a closure so that the passes which it runs do not count as the optimizer's time."""
        timeline = self.probe.timeline

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            previous = timeline.enter(label)
            try:
                result = closure(*args, **kwargs)
            except BaseException as error:
                forget_frame(error)
                raise
            timeline.enter(previous)
            return result

        return wrapper

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if patching.tracing() or not self.probe.on_timeline() or not self.stepping:
            return
        try:
            outermost, previous, _ = self.stepping.pop()
            if outermost is not None:
                self.probe.timeline.enter(previous)
                self.probe.after_update(self.optimizers[outermost], only_optimizer=self.optimizers_made == 1)
                if is_milestone(self.probe.updates) and self.probe.updates >= 16:
                    self.probe.note_facts(subnormal_share=torch_facts.subnormal_share(self.torch, outermost))
        except Exception as error:
            self.probe.fail(error)
