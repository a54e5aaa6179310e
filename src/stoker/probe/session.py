"""Starts and stops the probe in this process, and passes it on to the processes that this one starts."""

import atexit
import json
import os
import sys

from stoker.probe import patching, python_hooks
from stoker.probe.config import VARIABLE, ProbeConfig
from stoker.probe.frameworks import (
    collective_hooks,
    jax_hooks,
    keras_hooks,
    loader_hooks,
    tensorflow_hooks,
    torch_hooks,
)
from stoker.probe.standstill.pulse import Pulse
from stoker.probe.state import Probe
from stoker.probe.tracing.growth import GrowthSearch

# Helpers that libraries start, which do none of the script's work.
_BYSTANDERS = "multiprocessing.resource_tracker", "compile_worker", "loky.backend.resource_tracker"
current: Probe | None = None


def start_from_environment() -> None:
    """Start the probe as the launcher's variable asks, unless this process is only a library's helper."""
    if not any(name in " ".join(sys.orig_argv[1:4]) for name in _BYSTANDERS):
        start(ProbeConfig(*json.loads(os.environ[VARIABLE])))


def start(config: ProbeConfig) -> Probe:
    global current
    probe = current = Probe(config)
    python_hooks.install(probe)
    pulse = Pulse(probe)
    GrowthSearch(probe)
    collective_hooks.install(probe, pulse)
    torch_hooks.install(probe, pulse)
    loaders = loader_hooks.install(probe)
    keras_hooks.install(probe, loaders)
    jax_hooks.install(probe)
    tensorflow_hooks.install(probe, loaders)
    return probe


def stop() -> None:
    """Stop the probe, if one is running, and record that the process finished."""
    global current
    probe, current = current, None
    if probe is not None:
        probe.note_facts(finished=True)
        probe.stop()


def step() -> None:
    """Mark the end of one training step, for loops that the profiler does not recognise.

    Steps of PyTorch, Keras, JAX and TensorFlow are found without it. Once it has been called, only these marks count as
    steps. It does nothing when no profiler is running, so it can stay in the script.

    Example:
        ```python
        for batch in batches:
            state = train_step(state, batch)
            stoker.step()
        ```
    """
    if current is not None and not patching.tracing() and current.on_timeline(claim=True):
        try:
            current.mark_step()
        except Exception as error:
            current.fail(error)


def enter(label: int | None) -> int | None:
    """Put this thread's time under a label from now on. Returns the label to go back to; None without a probe."""
    if label is None or current is None or not current.on_timeline():
        return None
    return current.timeline.enter(label)


def _after_fork() -> None:
    if current is not None:
        try:
            current.begin_in_child()
        except Exception as error:
            current.fail(error)


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
