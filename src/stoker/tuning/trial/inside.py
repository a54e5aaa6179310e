"""Runs in a trial's processes. The lead one reports steps, saves and the end of the loop, and waits for an answer.

Nothing here ends a process by an exception, since a script may save in a `finally` or at exit.
"""

import functools
import json
import os
import random
import signal
import sys
import threading
import time
from typing import Any, NoReturn

from stoker.probe import patching
from stoker.probe.patching import Patches
from stoker.probe.timeline import PROFILER
from stoker.tuning.trial import diversion
from stoker.tuning.trial.loops import Loops
from stoker.tuning.trial.plan import ANSWERS, EVENTS, FILES, STOP, VARIABLE, Plan

_SAVERS = [
    ("torch", None, "save"),
    ("safetensors.torch", None, "save_file"),
    ("keras", "Model", "save"),
    ("keras", "Model", "save_weights"),
]
_REACHING_OUT = frozenset(
    ["socket.connect", "http.client.send", "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"]
)
_MOST_LOSSES, _LINGER_S = 1000, 30


def start() -> None:
    """Begin a trial in this process, as the environment asks."""
    plan, patches = Plan(*json.loads(os.environ[VARIABLE])), Patches(_report)
    diversion.install(patches, os.path.join(plan.folder, FILES), plan.writable)
    # A script that sets no seed then draws the same in every trial, so its losses can be compared.
    random.seed(0)
    patches.when_imported("numpy.random", lambda module: module.seed(0))
    patches.when_imported("torch", lambda torch: torch.manual_seed(0))
    _Reporter(plan, patches)


def _report(error: Exception) -> None:
    print(f"stoker: the trial's hooks failed: {type(error).__name__}: {error}", file=sys.stderr)


class _Reporter:
    def __init__(self, plan: Plan, patches: Patches) -> None:
        self._plan, self._patches = plan, patches
        self._steps, self._next_report, self._resumed = 0, 1, time.perf_counter()
        self._losses: list[Any] = []
        self._losses_seen = 0
        self._by_optimizer = self._talking = self._has_left = False
        self._stepper: tuple[int, int] | None = None  # the process and the thread
        self._loops: Loops | None = None
        self._fifos: tuple[int, int] | None = None
        self._session: Any = sys.modules.get("stoker.probe.session")
        patches.when_imported("torch", self._hook_torch)
        for module, owner, name in _SAVERS:
            patches.when_imported(module, functools.partial(self._hook_saver, owner, name))
        if self._session is not None and (probe := self._session.current) is not None:
            probe.after_step.append(self._after_probes_step)
            if plan.is_profile:
                probe.at_sample.append(lambda _: self._check_loop("left"))
            else:
                probe.sampler.stop()
        sys.addaudithook(lambda event, _: self._check_loop("reaching out") if event in _REACHING_OUT else None)

    def _hook_torch(self, torch: Any) -> None:
        self._patches.around(torch.autograd, "backward", self._keep_loss, lambda *_: None)
        self._patches.replace(patching, "tracing", torch.compiler.is_dynamo_compiling)
        if self._plan.counts_updates:
            hooks = sys.modules["torch.optim.optimizer"]
            hooks.register_optimizer_step_post_hook(lambda *_: None if patching.tracing() else self._after_step())

    def _hook_saver(self, owner: str | None, name: str, module: Any) -> None:
        self._patches.around(getattr(module, owner) if owner else module, name, self._before_save, lambda *_: None)

    def _keep_loss(self, args: Any, kwargs: Any) -> None:
        if self._losses_seen < _MOST_LOSSES and args and getattr(args[0], "is_floating_point", bool)():
            self._losses_seen += 1
            loss = args[0].detach().mean()
            self._losses.append(float(loss) if loss.is_cpu else loss)  # small tensors would fragment the heap

    def _after_probes_step(self, optimizer: int) -> None:
        self._by_optimizer = bool(optimizer and self._session.current.backwards and self._losses_seen)
        previous = self._session.enter(PROFILER)
        self._after_step()
        self._session.enter(previous)

    def _after_step(self) -> None:
        self._steps += 1
        if self._steps == 1:
            self._stepper, self._loops = (os.getpid(), threading.get_ident()), Loops()
            self._fifos = self._open_fifos() if _rank() == 0 else None
        elif self._loops and (self._has_left or not self._steps & (self._steps - 1)) and self._loops.have_ended():
            self._has_left, self._loops = False, Loops()  # the earlier loop was only a warm-up
        if self._steps == self._next_report and self._fifos and self._is_stepper():
            self._report_step()

    def _open_fifos(self) -> tuple[int, int] | None:
        """Take the lead, unless another process has."""
        events, answers, lead = (os.path.join(self._plan.folder, name) for name in (EVENTS, ANSWERS, "lead"))
        try:
            os.mkdir(lead)
            fifos = os.open(events, os.O_WRONLY | os.O_NONBLOCK), os.open(answers, os.O_RDONLY | os.O_NONBLOCK)
        except FileExistsError:
            return None
        except OSError:  # `stoker tune` is gone
            _die()
        for fifo in fifos:
            os.set_blocking(fifo, True)
        return fifos

    def _is_stepper(self) -> bool:
        return self._stepper == (os.getpid(), threading.get_ident()) and not self._talking

    def _report_step(self) -> None:
        torch, fields = sys.modules.get("torch"), dict[str, Any]()
        if torch and torch.cuda.is_initialized() and not self._plan.is_profile:
            torch.cuda.synchronize()
        fields["seconds"] = time.perf_counter() - self._resumed
        # Reading them waits for the GPU, which a profile would show.
        if not self._plan.is_profile:
            fields["losses"] = self._take_losses()
        if dynamo := sys.modules.get("torch._dynamo.utils"):
            fields["graphs"] = dynamo.counters["stats"]["unique_graphs"]
        if self._steps == 1 and self._loops is not None and self._plan.is_profile:
            fields["iterations"] = self._loops.iterations()
        self._ask("step", **fields)
        self._resumed = time.perf_counter()

    def _take_losses(self) -> list[float]:
        losses, self._losses = [float(each) for each in self._losses], []
        return losses

    def _before_save(self, *_: Any) -> None:
        self._check_loop("reaching out")
        if self._fifos and self._is_stepper():
            self._ask("save")

    def _check_loop(self, event: str) -> None:
        """Report if the loop has ended. A process that is not the lead stops if it would reach out."""
        if self._loops is None or not self._is_stepper() or (event == "left" and (self._has_left or not self._fifos)):
            return
        if self._loops.have_ended():
            if self._fifos is None:
                self._stop()
            self._ask(event)
            self._has_left = True

    def _ask(self, event: str, **fields: Any) -> None:
        self._talking = True
        self._send(event, **fields)
        assert self._fifos is not None
        if not (answer := os.read(self._fifos[1], 64)):
            _die()
        if int(answer) == STOP:
            self._stop()
        self._next_report, self._talking = int(answer), False

    def _send(self, event: str, **fields: Any) -> None:
        try:
            if self._fifos is not None:
                os.write(self._fifos[0], json.dumps({"event": event, "step": self._steps, **fields}).encode() + b"\n")
        except OSError:
            _die()

    def _stop(self) -> NoReturn:
        self._talking = True
        if self._session is not None:
            self._session.stop()
        self._send("stopped", losses=self._take_losses(), by_optimizer=self._by_optimizer)
        time.sleep(_LINGER_S)
        _die()


def _rank() -> int:
    from stoker.host.launcher import launched_rank

    group = sys.modules.get("torch.distributed")
    return int(group.get_rank() if group and group.is_available() and group.is_initialized() else launched_rank()[0])


def _die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
