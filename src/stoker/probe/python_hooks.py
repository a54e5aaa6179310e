"""Hooks on Python itself: garbage collection, the ways a process ends, and the process's own counters."""

import gc
import os
import signal
import sys
import time
from threading import get_ident
from typing import Any

from stoker.probe.standstill import dumps
from stoker.probe.state import Probe
from stoker.probe.timeline import GC
from stoker.probe.tracing.lines import LineTracer

if sys.platform == "linux":
    import resource

_ALLOWED_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "KERAS_BACKEND",
)


def install(probe: Probe) -> None:
    """Time full garbage collections, flush the record before a hard exit, and record the process's counters."""
    _time_collections(probe)

    def flush(*_: Any) -> None:
        probe.flush_at_last()

    # Forked workers leave by os._exit, and exec replaces the process; neither runs `atexit`.
    for name in ("_exit", "execv", "execve"):
        probe.patches.around(os, name, flush, flush)

    def unblock(mask: Any, _: Any) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def block(*_: Any) -> Any:
        return signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG, *[dumps.SIGNAL] * (sys.platform == "linux")])

    probe.patches.around(signal, "pause", block, unblock)  # it would return at the probe's next signal
    probe.at_milestone.append(lambda: _note_setup(probe))
    probe.at_milestone.append(lambda: _note_usage(probe))
    probe.before_flush.append(lambda: _note_usage(probe))


def _time_collections(probe: Probe) -> None:
    interrupted: list[int] = []

    def on_collection(phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2 and probe.timeline.owner == get_ident():
            if phase == "start":
                interrupted.append(probe.timeline.enter(GC))
            elif interrupted:
                probe.timeline.enter(interrupted.pop())

    gc.callbacks.append(on_collection)
    probe.patches.on_undo(lambda: gc.callbacks.remove(on_collection) if on_collection in gc.callbacks else None)


def _note_setup(probe: Probe) -> None:
    from stoker.host.launcher import launched_rank

    rank, world_size = launched_rank()
    tracer = sys.gettrace()
    if isinstance(getattr(tracer, "__self__", None), LineTracer):
        tracer = None
    probe.note_facts(
        rank=rank,
        world_size=world_size,
        environment={name: os.environ[name] for name in _ALLOWED_VARIABLES if name in os.environ},
        tracer=None if tracer is None else getattr(tracer, "__qualname__", type(tracer).__name__),
    )


def _note_usage(probe: Probe) -> None:
    """Record the cumulative counters of this process. The run-queue delay is its main thread's."""
    usage = {"at": probe.timeline.microseconds(time.perf_counter_ns()), "cpu_s": round(time.process_time(), 4)}
    if sys.platform == "linux":
        probe.note_facts(affinity=len(os.sched_getaffinity(0)))
        try:
            with open("/proc/self/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            usage |= {"minor_faults": int(fields[7]), "major_faults": int(fields[9]), "threads": int(fields[17])}
            usage["system_s"] = int(fields[12]) / os.sysconf("SC_CLK_TCK")
            usage["peak_rss"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            usage["rss"] = int(fields[21]) * os.sysconf("SC_PAGESIZE")
            with open("/proc/self/schedstat", "rb") as file:
                running, queued, _ = file.read().split()
            usage |= {"main_cpu_s": round(int(running) / 1e9, 4), "queued_s": round(int(queued) / 1e9, 4)}
        except OSError:  # some sandboxes lack these files
            pass
    probe.writer.add("usage", **usage)
