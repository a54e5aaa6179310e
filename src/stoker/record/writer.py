"""Append to a run record as the run goes, so that a live or killed run can be read."""

import json
import logging
import os
import platform
import time
from pathlib import Path
from typing import Any

from stoker.record.types import VERSION

_FLUSH_EVERY_NS = 1_000_000_000


class Recorder:
    """One process's file of JSON lines. Every moment belongs to exactly one phase, the last one entered."""

    def __init__(self, run: Path, origin_ns: int, **header: Any) -> None:
        """`origin_ns` is the `perf_counter_ns` at which the run began; until now it was starting up."""
        self.path = run / "record" / f"{platform.node() or 'host'}-{os.getpid()}.jsonl"
        self._origin = self._flushed = origin_ns
        self._phase = "startup"
        self._spans: list[tuple[str, int]] = []
        self._steps: list[int] = []
        self._broken = False
        started = time.time() - (time.perf_counter_ns() - origin_ns) / 1e9
        self.write("process", version=VERSION, pid=os.getpid(), started=started, **header)

    def enter(self, phase: str) -> int:
        """End the current phase and begin another. Returns the time, in `perf_counter_ns`."""
        now = time.perf_counter_ns()
        self._spans.append((self._phase, now))
        self._phase = phase
        return now

    def end_step(self, next_phase: str) -> None:
        now = self.enter(next_phase)
        self._steps.append(now)
        if now - self._flushed > _FLUSH_EVERY_NS:
            self.flush()

    def flush(self) -> None:
        self._flushed = self.enter(self._phase)
        names = list(dict.fromkeys(phase for phase, _ in self._spans))
        self.write(
            "spans",
            names=names,
            phases=[names.index(phase) for phase, _ in self._spans],
            ends=[(end - self._origin) // 1000 for _, end in self._spans],
            steps=[(end - self._origin) // 1000 for end in self._steps],
        )
        self._spans, self._steps = [], []

    def write(self, kind: str, **fields: Any) -> None:
        if self._broken:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="ascii") as file:
                file.write(json.dumps({"type": kind, **fields}, separators=(",", ":")) + "\n")
        except OSError as error:
            self._broken = True
            logging.getLogger("stoker").warning("The run record ends here; %s: %s.", self.path, error.strerror)
