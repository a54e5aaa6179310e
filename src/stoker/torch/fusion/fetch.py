"""The context in which one batch is fetched with fusion, and the decision whether that pays."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import numpy as np
import PIL
import torch

from stoker.data.exec.clock import Clock
from stoker.data.exec.runtime import TaskContext
from stoker.data.output.memory import Pool
from stoker.errors import UsageError
from stoker.record.types import StageTimes
from stoker.torch.fusion import substitutes
from stoker.torch.fusion.checks import check_again
from stoker.torch.fusion.slots import BatchSlots

DECODING, LOADING = "decode JPEG", "load kernels"  # names of stages
LOADING_INDEX = f"{LOADING} for the seek index"
_KERNELS = "stoker.torch.fusion.render"
# CPU seconds of the libraries' work that justify loading the kernels, which takes about as long as the first.
_WORTH_IF_AHEAD_S, _WORTH_IF_SPENT_S = 0.6, 2.0  # the second is higher, since the job may be about to end
_IDLE_BATCHES, _RETRY_BATCHES = 2, 64
_ENDINGS = {None: "", True: ": fused", False: ": as written"}  # of a stage's name
_NOT_FUSED = contextlib.nullcontext()


class _State(threading.local):
    fetch: "FusedFetch | None" = None


_state = _State()
_process_decoding_s = 0.0  # what this process, or the workers that it had, would have gained by the kernels
_kernels: ModuleType | None = None
further_kernels: dict[str, Callable[[], object]] = {}  # what loads those that only some pipelines use, by its stage
further_kernels[LOADING_INDEX] = lambda: importlib.import_module(_KERNELS).warm_up_seeking()
_workers_loaded: set[str] = set()  # the stages of those that workers had to load, and that this process has not yet


def obstacle() -> str:
    """Return why nothing may be fused in this process, or an empty string."""
    if (value := os.environ.get("STOKER_FUSE", "").lower()) not in ("", "on", "off"):
        raise UsageError(f"STOKER_FUSE must be on or off, not {value!r}.")
    if value == "off":
        return "STOKER_FUSE is off"
    # Pillow-SIMD puts an older version in Pillow's place, without pip's knowing.
    return "this Pillow is older than version 11" if int(PIL.__version__.partition(".")[0]) < 11 else ""


def current() -> "FusedFetch | None":
    """Return the fetch that this thread is in. Code that `torch.compile` is tracing is in none."""
    return None if torch.compiler.is_compiling() else _state.fetch


def _leave_in_child() -> None:
    """A process that the dataset forks never reaches the fetch's end, where deferred images are made."""
    _state.fetch = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A context in which this thread's calls go to the libraries' own code."""
    outer, _state.fetch = _state.fetch, None
    try:
        yield
    finally:
        _state.fetch = outer


def kernels() -> Any:
    """The module `render`, or None until it is worth loading and its kernels are compiled. Results are the same."""
    return _kernels


def is_worth_kernels(ahead_s: float = 0.0, spent_s: float = 0.0) -> bool:
    """Whether the work that this epoch has left, or all decoding so far and `spent_s`, justifies loading the kernels.

    Any work does, in a process that uses other kernels of ours already.
    """
    spent_s += _process_decoding_s
    is_long = ahead_s >= _WORTH_IF_AHEAD_S or spent_s >= _WORTH_IF_SPENT_S
    return is_long or (spent_s > 0 and "stoker.kernels.jit" in sys.modules)


def try_loading(load: Callable[[], None]) -> bool:
    """Call a function that loads kernels, or return False while another process compiles one of them.

    The libraries go on with the work meanwhile.
    """
    from stoker.kernels.compiler.background import run_if_compiled

    with paused():
        return run_if_compiled(load)


def _load_kernels() -> None:
    global _kernels
    if _kernels is None:
        module = importlib.import_module(_KERNELS)
        if try_loading(module.warm_up):
            _kernels = module


def _due_loads(expected_s: float) -> list[Callable[[], object]]:
    """Return the functions that load what workers have had to load, and the kernels if they are worth it by now."""
    stages = list(_workers_loaded)
    _workers_loaded.difference_update(stages)
    is_due = _kernels is None and is_worth_kernels(expected_s)
    return [further_kernels[stage] for stage in stages] + [_load_kernels] * is_due


def load_kernels_if_worth_it(expected_s: float = 0.0) -> None:
    """Load the kernels once enough decoding has been done or is expected, and those that workers have had to load."""
    for load in _due_loads(expected_s):
        load()


def note_workers_stages(stages: list[StageTimes]) -> None:
    """Learn what worker processes have decoded, so that the next ones can be forked with the kernels loaded."""
    global _process_decoding_s
    gains = (_WORTH_IF_SPENT_S if each.name == LOADING else each.cpu_s * (each.name == DECODING) for each in stages)
    _process_decoding_s = max(_process_decoding_s, sum(gains))
    _workers_loaded.update(each.name for each in stages if each.name in further_kernels)


class Fusion:
    """One loader's fusion, from batch to batch.

    `dataset` is the name and the length under which its seek index is kept.
    """

    def __init__(self, dataset: tuple[str, int] = ("", 0)) -> None:
        self.dataset, self.obstacle, self.pool = dataset, obstacle(), Pool()
        check_again()
        self.uses_slots = True  # until a batch has had no use for them
        self._idle_batches, self._last_decoding_s = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.dataset,)

    def begin(
        self, context: TaskContext, stacked: int = 0, builds_index: bool = False, batches_left: float = 0
    ) -> "contextlib.AbstractContextManager[FusedFetch | None]":
        """The context for the next batch. It does nothing, to spare its cost, if the last ones have held no images.

        `stacked` is the number of samples, if the default collation will stack them. `batches_left` is how many more
        this process expects to fetch in this epoch.
        """
        self._idle_batches += 1
        if self.obstacle or (self._idle_batches > _IDLE_BATCHES and self._idle_batches % _RETRY_BATCHES):
            return _NOT_FUSED
        if loads := _due_loads(self._last_decoding_s * batches_left):
            with context.runtime.setting_up():
                for load in loads:
                    load()
            context.clock.lap(LOADING, 0)
        slots = BatchSlots(context.runtime.pool, stacked) if stacked and self.uses_slots else None
        return FusedFetch(self, context, slots, builds_index)

    def note_use(self, decoding_s: float) -> None:
        """Note that a batch has held images, and how long the library took to decode them, or longer to resize them."""
        global _process_decoding_s
        self._idle_batches, self._last_decoding_s = 0, decoding_s
        _process_decoding_s += decoding_s


class Stage:
    """A context whose time goes to a row of `explain`. The row says whether it was fused, unless that is None."""

    __slots__ = "_clock", "_name", "_outer", "is_fused", "samples"

    def __init__(self, clock: Clock, name: str, is_fused: bool | None = None) -> None:
        self._clock, self._name, self.is_fused, self.samples = clock, name, is_fused, 1

    def __enter__(self) -> Self:
        self._outer = self._clock.interrupt()
        return self

    def __exit__(self, *_: object) -> None:
        self._clock.resume(self._outer, self._name + _ENDINGS[self.is_fused], self.samples)


class FusedFetch:
    """While it is entered, this thread's calls of the libraries are fused. On leaving, all deferred work is done."""

    def __init__(self, fusion: Fusion, context: TaskContext, slots: BatchSlots | None, builds_index: bool) -> None:
        self.slots, self.dataset, self.builds_index = slots, fusion.dataset, builds_index
        self._fusion, self.runtime, self.clock, self.pool = fusion, context.runtime, context.clock, fusion.pool
        self.is_used = False  # a substitute has met an image
        self.fallbacks = 0  # counts the times that a library has had to work on pixels itself
        self.shortcuts = 0  # counts the times that a substitute has done the work on an array or a tensor
        self.resizing_s = 0.0  # the CPU time that Pillow has spent on resizes, while the kernels were not loaded
        self.cache: dict[Any, Any] = {}  # for what substitutes work out once in a batch
        self._cleanups: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        substitutes.install()
        self._outer, _state.fetch = _state.fetch, self
        return self

    def __exit__(self, *_: object) -> None:
        try:
            while self._cleanups:
                self._cleanups.pop()()
        finally:
            _state.fetch = self._outer
            substitutes.uninstall()
        if self.slots is not None:
            self._fusion.uses_slots, self.slots = self.slots.close(), None
        if self.is_used:
            self._fusion.note_use(max(self.clock.stages.get(DECODING, StageTimes(DECODING)).cpu_s, self.resizing_s))

    def empty(self, shape: tuple[int, ...], is_sample: bool) -> Any:
        """An array of float32. `is_sample` says that it may be whole samples, in the layout of their batch."""
        slot = self.slots.take(shape) if self.slots and is_sample else None
        return self.pool.empty(shape, np.float32) if slot is None else slot

    def at_end(self, cleanup: Callable[[], None]) -> None:
        """Have a function called while the substitutes are still in place, once the batch is made."""
        self._cleanups.append(cleanup)

    def timed(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the function, and give its time to this stage."""
        with Stage(self.clock, stage):
            return function(*arguments)

    def step(self, name: str) -> Stage:
        """Return the context for a step on an image. The step counts as written until `is_fused` is set."""
        self.is_used = True
        return Stage(self.clock, name, False)
