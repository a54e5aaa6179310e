"""A run record, arranged for the rules to read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from stoker.diagnose.code import Code
from stoker.diagnose.findings import Location
from stoker.diagnose.timing.activities import Activity, activities_of
from stoker.diagnose.timing.compiled_calls import with_calls_resolved
from stoker.diagnose.timing.timeline import Timeline, timeline_of
from stoker.diagnose.timing.traces import Traces
from stoker.record import labels
from stoker.record.types import Frame, Process, Record

_LONGEST_COUNTED_START_S = 3.5


@dataclass(eq=False)
class Track:
    """The timeline and activities of one process: a rank, a worker or a script without steps."""

    run: "ProfiledRun"
    process: Process

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.process, self.run.wall_s)

    @cached_property
    def activities(self) -> list[Activity]:
        return activities_of(self.timeline, self.run.code, self.run.loop_functions)

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self.process.facts()

    @property
    def rank(self) -> int:
        return int(self.facts.get("rank", 0))

    @property
    def steps(self) -> int:
        return len(self.timeline.step_ends)

    @cached_property
    def model(self) -> dict[str, Any]:
        """The facts about the largest model that was trained, or an empty dict."""
        return max(self.process.sites("model"), key=lambda site: (site["parameters"], site["at"]), default={})

    @cached_property
    def traces(self) -> Traces:
        return Traces(self.timeline)

    @cached_property
    def framework(self) -> str | None:
        """What drives the training: "lightning", "transformers", "keras", "jax", "tensorflow" or "torch"."""
        stepping = (self.process.stacks.get(site["stack"]) for site in self.process.sites("backward"))
        modules = {frame.module for stack in stepping if stack for frame in stack.frames}
        if any(module.startswith(("lightning.pytorch.", "pytorch_lightning.")) for module in modules):
            return "lightning"
        if "transformers.trainer" in modules:
            return "transformers"
        return "keras" if self.facts.get("keras") else "torch" if modules else self.facts.get("framework")

    @cached_property
    def reference_s(self) -> float:
        """The time against which a cost counts as large or small. A long start-up must not hide the loop's costs."""
        outside_s = self.timeline.total("startup", "shutdown", "profiler") if self.steps else 0.0
        return self.run.wall_s - max(0.0, outside_s - _LONGEST_COUNTED_START_S)

    @cached_property
    def slowdown(self) -> float:
        """How many times as long work on the CPU took because other programs had the cores. 1 on a quiet machine."""
        own_s = self.machine_used_in_loop("cpu_s")
        others_s = self.machine_used_in_loop("busy_s") - own_s
        if others_s < 0.3 * self.timeline.loop_s or own_s <= 0:
            return 1.0
        span = self.timeline.loop_start, self.timeline.loop_end
        queued_s, running_s = (
            sum(each.used(name, *span) for each in self.run.tracks) for name in ("queued_s", "main_cpu_s")
        )
        return 1 + min(others_s / own_s, queued_s / running_s if running_s else 0.0)

    def sampled(self, test: Callable[[Activity], Any]) -> list[Activity]:
        """Return the activities that pass `test`."""
        return [activity for activity in self.activities if test(activity)]

    def users_frames(self, stack: int | None) -> list[Frame]:
        """Return the user's frames in a recorded stack, innermost first."""
        found = self.process.stacks.get(stack or 0)
        return [frame for frame in reversed(found.frames) if frame.is_users] if found else []

    def users_lines(self, stack: int | None) -> list[Location]:
        """Return the user's lines in a recorded stack, innermost first."""
        return [Location(frame.file, frame.line) for frame in self.users_frames(stack)]

    def lines_of(self, *what: str) -> list[Location]:
        """Return the user's lines that do these things, such as "backward" or "model"."""
        sites = (site for name in what for site in reversed(self.process.sites(name)))
        return list(dict.fromkeys(line for site in sites for line in self.users_lines(site["stack"])[:1]))

    @cached_property
    def loop_functions(self) -> dict[tuple[str, str], set[int]]:
        """The user's functions that drive training, each with its lines that lead to a step."""
        loop_functions: dict[tuple[str, str], set[int]] = {}
        for what in ("backward", "update", "step"):
            for site in self.process.sites(what):
                for frame in self.users_frames(site["stack"]):
                    loop_functions.setdefault((frame.file, frame.function), set()).add(frame.line)
        return loop_functions

    @cached_property
    def loop_lines(self) -> dict[str, set[int]]:
        """The same lines, by file."""
        lines: dict[str, set[int]] = {}
        for (file, _), own in self.loop_functions.items():
            lines.setdefault(file, set()).update(own)
        return lines

    def used(self, counter: str, start: float, end: float) -> float:
        """Return how much a cumulative counter of this process grew between two times."""
        return _growth(self.process.of_type("usage"), counter, start, end)

    def used_in_loop(self, counter: str) -> float:
        return self.used(counter, self.timeline.loop_start, self.timeline.loop_end)

    def used_untraced(self, counter: str) -> float:
        """Return a counter's growth over the loop, had the traced steps been like the others."""
        traces = [trace for trace in self.process.of_type("trace") if counter in trace.get("used", ())]
        untraced = self.steps - sum(len(self.timeline.steps_of(trace)) for trace in traces)
        if untraced < 2:
            return self.used_in_loop(counter)
        spent = self.used_in_loop(counter) - sum(float(trace["used"][counter]) for trace in traces)
        return max(0.0, spent) * self.steps / untraced

    def machine_used_in_loop(self, counter: str) -> float:
        """Return how much a cumulative counter of the system monitor grew during this process's training loop."""
        return _growth(self.run.system, counter, self.timeline.loop_start, self.timeline.loop_end)


def _growth(readings: list[dict[str, Any]], counter: str, start: float, end: float) -> float:
    points = np.array([(reading["at"] / 1e6, reading[counter]) for reading in readings if counter in reading])
    if len(points) < 2:
        return 0.0
    first, last = np.interp([start, end], points[:, 0], points[:, 1])
    return float(last - first)


class ProfiledRun:
    """A whole run: a `Track` for each process, the user's code, and the machine's counters.

    `ranks` holds the tracks that trained, and `lead` is the first of them.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        monitor = record.monitor or Process({})
        self.machine, self.system = monitor.header, monitor.of_type("system")
        self.exit: dict[str, Any] | None = next(iter(monitor.of_type("exit")), None)
        ends = [process.end for process in record.processes] + [reading["at"] for reading in self.system[-1:]]
        self.wall_s: float = max([*ends, self.exit["at"] if self.exit else 0, 1]) / 1e6
        self.code = Code({name: text for process in record.processes for name, text in process.sources.items()})
        self.tracks = [Track(self, with_calls_resolved(process)) for process in record.processes]
        self.ranks = self._ranks()
        self.lead = self.ranks[0]
        own = self._own_gpus(next((event["uuids"] for event in monitor.of_type("gpus")), []))
        self.system = [each | {"gpus": [g for g in each.get("gpus", ()) if own(g["index"])]} for each in self.system]

    def _own_gpus(self, uuids: list[str | None]) -> Callable[[int], bool]:
        """Return a test of whether a GPU is this job's: one that a rank used, or else one that it could see."""
        used = {f"GPU-{track.facts['gpu_uuid']}" for track in self.ranks if track.facts.get("gpu_uuid")}
        if used & set(uuids):
            return lambda index: uuids[index] in used
        inherited = self.machine.get("visible_gpus")
        settings = [track.facts.get("environment", {}).get("CUDA_VISIBLE_DEVICES", inherited) for track in self.ranks]
        if None in settings:
            return lambda _: True
        # CUDA reads the list up to its first invalid entry.
        lists = ([entry.strip() for entry in setting.split(",")] for setting in settings)
        visible = {
            entry
            for each in lists
            for entry in takewhile(lambda name: name.isdecimal() or name.startswith("GPU-"), each)
        }
        prefixes = tuple(entry for entry in visible if not entry.isdecimal())
        return lambda index: (
            str(index) in visible or any((uuid or "").startswith(prefixes) for uuid in uuids[index : index + 1])
        )

    def _ranks(self) -> list[Track]:
        """Return for each rank the process that trained longest, or else the first that ran the user's code."""
        best: dict[int, Track] = {}
        for track in self.tracks:
            process = track.process
            if len(process.steps) or len(process.updates) or process.sites("backward"):
                rival = best.get(track.rank)
                best[track.rank] = track if rival is None or track.timeline.loop_s > rival.timeline.loop_s else rival
        if best:
            return [best[rank] for rank in sorted(best)]
        scripts = [track for track in self.tracks if track.process.sources] or self.tracks
        return scripts[:1] or [Track(self, Process({"at": 0, "host": "", "pid": 0}, labels={0: labels.OTHER}))]

    @cached_property
    def loop_functions(self) -> set[tuple[str, str]]:
        """The file and name of each function that drives training on any rank."""
        return {function for track in self.ranks for function in track.loop_functions}

    @cached_property
    def cores(self) -> float:
        """The number of cores that each rank can count on."""
        here = sum(track.process.header["host"] == self.lead.process.header["host"] for track in self.ranks)
        return max(float(self.machine.get("cores", 1)) / here, 0.5)

    def workers_of(self, track: Track, loader: int) -> list[Track]:
        """Return the worker processes of one of a process's loaders."""
        pids = {pid for event in track.process.of_type("workers") if event["number"] == loader for pid in event["pids"]}
        host = track.process.header["host"]
        return [
            each for each in self.tracks if each.process.header["pid"] in pids and each.process.header["host"] == host
        ]

    def gpu_readings(self) -> dict[int, list[dict[str, Any]]]:
        """Return each GPU's readings during the training loop."""
        start, end = self.lead.timeline.loop_start * 1e6, self.lead.timeline.loop_end * 1e6
        readings: dict[int, list[dict[str, Any]]] = {}
        for reading in self.system:
            for gpu in reading.get("gpus", ()) if start <= reading["at"] <= end else ():
                readings.setdefault(gpu["index"], []).append(gpu)
        return readings
