"""Records the counters of the machine and of a tree of processes over time."""

import contextlib
import math
import os
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import psutil

from stoker.host.cores import available_cores, control_groups, cpu_quota
from stoker.host.processes import family
from stoker.probe.config import ProbeConfig
from stoker.probe.standstill.threads import MONITOR
from stoker.record.writer import Writer

_INTERVAL_S, _READINGS_AT_FULL_RATE = 0.5, 2000
_ALIVE_S = 2  # the longest silence, by which `stoker watch` knows that a run was killed


class Lookout(Protocol):
    """Looks at the whole run from the monitor's thread, and adds what it sees to the monitor's file."""

    def look(self, writer: Writer, at: int) -> None:
        """Called about twice a second, with the microseconds since the run began. It must not raise."""

    def finish(self, writer: Writer) -> None:
        """Called once the run has ended."""


class SystemMonitor:
    """Writes the record's `monitor` file from a thread: the command, a reading now and then, and the end."""

    def __init__(self, config: ProbeConfig, command: list[str], lookout: Lookout) -> None:
        self._began, self._lookout = config.began, lookout
        header = {
            "role": "monitor",
            "host": "",
            "pid": psutil.Process().pid,
            "at": 0,
            "began": config.began,
            "command": command,
            "folder": str(Path.cwd()),
            "cores": available_cores(),
            "host_cores": psutil.cpu_count(),
            "quota": cpu_quota(),
            "memory": psutil.virtual_memory().total,
            "bf16": _has_bf16(),
            "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        self._writer = Writer(config.run, "monitor", header)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._cpu: dict[int, float] = {}
        self._gpus: tuple[Any, list[Any]] | None = None
        self._write()

    def watch(self, pid: int) -> None:
        """Start taking readings of this process and its descendants."""
        self._thread = threading.Thread(target=self._read_loop, args=[pid], name=MONITOR, daemon=True)
        self._thread.start()

    def finish(self, **outcome: Any) -> None:
        """Record how the run ended, and stop."""
        at = self._now()
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()
        self._lookout.finish(self._writer)
        self._writer.add("exit", at=at, **outcome)
        self._write()

    def _now(self) -> int:
        return int((time.time() - self._began) * 1e6)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the probe says so, once
            self._writer.flush()

    def _read_loop(self, pid: int) -> None:
        read_at = written_at = -math.inf
        while not self._stopping.wait(_INTERVAL_S):
            at, now = self._now(), time.monotonic()
            if now - read_at >= at / 1e6 / _READINGS_AT_FULL_RATE:
                read_at = written_at = now
                with contextlib.suppress(psutil.Error, OSError):
                    self._writer.add("system", at=at, **self._tree(pid), **_machine(), gpus=self._gpu_readings())
            elif now - written_at >= _ALIVE_S:
                written_at = now
                self._writer.add("alive", at=at)
            self._lookout.look(self._writer, at)
            self._write()

    def _tree(self, pid: int) -> dict[str, Any]:
        private = largest_shared = 0
        for member in family(pid):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(member)
                self._cpu[process.pid] = sum(process.cpu_times()[:2])
                memory = process.memory_info()
                shared = getattr(memory, "shared", 0)
                private, largest_shared = private + memory.rss - shared, max(largest_shared, shared)
        return {"cpu_s": round(sum(self._cpu.values()), 3), "rss": private + largest_shared}

    def _gpu_readings(self) -> list[dict[str, Any]]:
        if self._gpus is None:
            self._gpus = _open_gpus()
            self._writer.add("gpus", uuids=[_uuid(self._gpus[0], handle) for handle in self._gpus[1]])
        nvml, handles = self._gpus
        readings = []
        for number, handle in enumerate(handles):
            with contextlib.suppress(nvml.NVMLError):
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                readings.append({"index": number, "busy": busy, "used": memory.used, "total": memory.total})
        return readings


def _open_gpus() -> tuple[Any, list[Any]]:
    try:
        import pynvml

        pynvml.nvmlInit()
        return pynvml, [pynvml.nvmlDeviceGetHandleByIndex(number) for number in range(pynvml.nvmlDeviceGetCount())]
    except Exception:  # no package, no driver or no permission
        return None, []


def _uuid(nvml: Any, handle: Any) -> str | None:
    try:
        return str(nvml.nvmlDeviceGetUUID(handle))
    except Exception:  # not every driver or container tells
        return None


def _machine() -> dict[str, Any]:
    """Return the cumulative counters of the whole machine or container."""
    times, disk = psutil.cpu_times(), psutil.disk_io_counters()
    waiting = getattr(times, "iowait", 0.0)
    return {
        "busy_s": round(sum(times) - times.idle - waiting - getattr(times, "guest", 0.0), 3),
        "iowait_s": round(waiting, 3),
        **({"read_bytes": disk.read_bytes, "written_bytes": disk.write_bytes} if disk else {}),
        "throttled_s": throttled_seconds(),
    }


def throttled_seconds(root: Path = Path("/")) -> float:
    """Return how long the container's quota has held its processes back."""
    longest = 0.0
    for group in control_groups("cpu", root):
        with contextlib.suppress(OSError, ValueError):
            stats = dict(line.split() for line in (group / "cpu.stat").read_text().splitlines())
            longest = max(longest, int(stats.get("throttled_usec", 0)) / 1e6, int(stats.get("throttled_time", 0)) / 1e9)
    return longest


def _has_bf16() -> bool | None:
    """Return whether the CPU has bfloat16 instructions, or None where that cannot be read."""
    try:
        with open("/proc/cpuinfo") as file:
            return "bf16" in file.read(16384)
    except OSError:
        return None
