"""Time, CPU time and counts for each stage of a pipeline."""

import threading
from collections.abc import Iterable
from time import perf_counter, thread_time

from stoker.record.types import StageTimes


class Clock:
    """A stopwatch for one task on one thread. Every moment belongs to the next lap that is named."""

    def __init__(self) -> None:
        self.stages: dict[str, StageTimes] = {}
        self._wall, self._cpu = perf_counter(), thread_time()

    def lap(self, stage: str, samples: int) -> None:
        wall, cpu = perf_counter(), thread_time()
        times = self.stages.get(stage)
        if times is None:
            times = self.stages[stage] = StageTimes(stage)
        times.samples += samples
        times.wall_s += wall - self._wall
        times.cpu_s += cpu - self._cpu
        self._wall, self._cpu = wall, cpu

    def absorb(self, stages: Iterable[StageTimes]) -> None:
        """The time since the last lap was spent waiting for a process, which did these."""
        self.stages = {times.name: times for times in stages} | self.stages
        self._wall, self._cpu = perf_counter(), thread_time()


class Ledger:
    """The sum of every finished task's clock."""

    def __init__(self) -> None:
        self._stages: dict[str, StageTimes] = {}
        self.turns_s = 0.0  # in users' code that runs one call at a time
        self._lock = threading.Lock()

    def add(self, clock: Clock) -> None:
        with self._lock:
            for name, times in clock.stages.items():
                total = self._stages.setdefault(name, times)
                if total is not times:
                    total.samples += times.samples
                    total.wall_s += times.wall_s
                    total.cpu_s += times.cpu_s

    def stages(self) -> list[StageTimes]:
        """Takes no lock, since the profiler calls it from a signal handler."""
        return [StageTimes(**vars(times)) for times in list(self._stages.values())]
