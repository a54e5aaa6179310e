"""What a loader did during a run, and estimates of what changing it would save."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from stoker.diagnose.findings import Location
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity
from stoker.diagnose.timing.timeline import LOADER_KINDS
from stoker.record import labels

# Measured with forked workers and small batches; spawned ones cost far more.
_WORKER_START_S, _HANDOVER_S = 0.02, 0.0004
_MOST_WAITING_WORKERS = 16
_DIVISIBLE = 0.75  # of a large operator's time, among threads
_IDLE = "ThreadExecutor._work", "Workers._work"  # the latter in stored records


class Workers(NamedTuple):
    """A number of workers to advise."""

    number: int
    saving_s: float
    threads: int | None = None  # to which PyTorch's must be cut, to leave them cores


@dataclass
class ProfiledLoader:
    """One loader of a profiled process. `site` is the record's line about it."""

    track: Track
    site: dict[str, Any]

    @property
    def is_torch(self) -> bool:
        return bool(self.site["kind"] == "torch")

    @property
    def number(self) -> int:
        return int(self.site["number"])

    @property
    def workers(self) -> int:
        """The number of workers. For Stoker's own loaders, it is the number that the tuner ended with."""
        return int(self._times.get("workers", self.site.get("workers")) or 0)

    @property
    def only_warmed_up(self) -> bool:
        """Whether it gave only one batch, before training began."""
        return self.totals["batches"] == 1 and not self.waited(*LOADER_KINDS) and self.track.steps > 0

    @property
    def is_tuned(self) -> bool:
        return bool(self._times.get("decisions"))

    @cached_property
    def _times(self) -> dict[str, Any]:
        return dict(self.latest("loader_stages").get("times", {}))

    def latest(self, kind: str) -> dict[str, Any]:
        """Return this loader's last event of a type, or an empty dict."""
        return next((e for e in reversed(self.track.process.of_type(kind)) if e["number"] == self.number), {})

    @cached_property
    def totals(self) -> dict[str, Any]:
        """Its final counts of passes, batches and distinct shapes, and its CPU time."""
        zeros = {"passes": 0, "batches": 0, "shapes": 0, "cpu_s": 0.0, "process_cpu_s": 0.0}
        return zeros | self.latest("loader_totals")

    def waited(self, *kinds: str) -> float:
        """Return how long the device was idle under these labels of this loader. Start-up is not counted."""
        timeline = self.track.timeline
        spans = timeline.of_kind(*kinds, loader=self.number) & ~timeline.in_phase("startup")
        return float(timeline.exposed[spans].sum())

    @cached_property
    def evaluates(self) -> bool:
        """Whether its batches are for evaluation instead of training."""
        timeline = self.track.timeline
        return bool((timeline.of_kind(*LOADER_KINDS, loader=self.number) & timeline.in_phase("evaluation")).any())

    @cached_property
    def worker_tracks(self) -> list[Track]:
        return self.track.run.workers_of(self.track, self.number)

    @cached_property
    def work(self) -> list[Activity]:
        """The activities that made its batches, wherever they ran."""
        # A worker of ours that is in its loop and nothing deeper is waiting for a task.
        return [
            a for a in self._activities() if not a.call_site.importing and not a.call_site.call_path.endswith(_IDLE)
        ]

    def _activities(self) -> list[Activity]:
        if not self.is_torch and self.workers and self._times.get("kind") != "processes":
            threads = [each for each in self.track.activities if each.kind == labels.THREAD and each.phase != "startup"]
            return [each for each in threads if each.phase != "first_batch"] or threads  # that one also sets up
        if self.workers:
            return [each for worker in self.worker_tracks for each in worker.activities if each.kind == labels.FETCH]
        return [each for each in self.track.activities if each.loader == self.number and each.phase != "startup"]

    @cached_property
    def work_s(self) -> float:
        """The time that making its batches took, summed over its workers."""
        if not self.workers:
            return self.waited(*LOADER_KINDS)
        if self.site["kind"] == "stoker":
            return float(sum(stage["wall_s"] for stage in self.stages))
        if self.site["kind"] == "keras":
            return float(self.totals.get("work_s", 0.0))
        return sum(float(w.timeline.durations[w.timeline.of_kind(labels.FETCH)].sum()) for w in self.worker_tracks)

    @property
    def stages(self) -> list[dict[str, Any]]:
        return list(self._times.get("stages", []))

    @cached_property
    def work_cpu_s(self) -> float:
        """The part of `work_s` that was on the CPU."""
        if self.site["kind"] == "stoker":
            return float(sum(stage["cpu_s"] for stage in self.stages))
        if self.workers and self.is_torch:
            return min(self.work_s, sum(activity.cpu_s for activity in self.work))
        return min(self.work_s, float(self.totals["cpu_s"]))

    @cached_property
    def blocked_s(self) -> float:
        """The part of `work_s` that waited for something other than a core, or 0 if the system does not tell."""
        readings = [each.process.of_type("usage")[-1:] for each in self.worker_tracks or [self.track]]
        last = [reading for found in readings for reading in found if "queued_s" in reading]
        if not last:
            return 0.0
        if self.worker_tracks:
            queued_s = sum(reading["queued_s"] for reading in last)
        else:  # it queued as the training thread did. Work that has just woken up queues longer.
            running_s = self.track.used_in_loop("main_cpu_s") or self.track.used_in_loop("cpu_s")
            queued_s = 1.5 * self.work_cpu_s * self.track.used_in_loop("queued_s") / max(running_s, 1e-9)
        return max(0.0, self.work_s - self.work_cpu_s - queued_s - self.track.machine_used_in_loop("throttled_s"))

    @property
    def own_s(self) -> float:
        """The time that making its batches would have taken with a core at hand."""
        return self.work_cpu_s + self.blocked_s

    @property
    def least_s(self) -> float:
        """The time that its workers need for all its batches, with the cores to themselves."""
        workers = max(self.workers, 1)
        blocked_s = self.blocked_s if self.is_torch else 0.0  # the others add threads as needed
        return self.work_cpu_s / min(workers, self.track.run.cores) + blocked_s / workers

    @property
    def by_trainer(self) -> bool:
        """Whether Hugging Face's Trainer made it, whose arguments have other names."""
        made = self.track.process.stacks.get(self.site.get("made") or 0)
        beneath = takewhile(lambda frame: not frame.is_users, reversed(made.frames)) if made else ()
        return any(frame.module == "transformers.trainer" for frame in beneath)

    def argument(self, name: str) -> str:
        """Return what the user's code calls an argument of the DataLoader."""
        return f"dataloader_{name}" if self.by_trainer else name

    @cached_property
    def wait_s(self) -> float:
        """The time for which the loop waited for its batches."""
        return self.waited(labels.INPUT, labels.FIRST_BATCH) if self.workers else self.work_s

    @cached_property
    def consumer_s(self) -> float:
        """The loop's time apart from that waiting, during which workers could be making the next batches."""
        timeline = self.track.timeline
        span = (
            timeline.total("evaluation")
            if self.evaluates
            else timeline.loop_s - timeline.total("evaluation", "profiler")
        )
        return max(0.0, span - self.waited(*LOADER_KINDS))

    def saving_from_less_work(self, share: float) -> float:
        """Return the seconds saved if this share of the work were gone. What workers already hide saves nothing."""
        if not self.workers:
            return share * min(self.work_s, self.own_s)
        producing = (1 - share) * max(self.work_s / self.workers, min(self.wait_s, self.work_s))
        first = self.waited(labels.FIRST_BATCH)
        steady = min(self.wait_s - first, max(0.0, self.consumer_s + self.wait_s - max(self.consumer_s, producing)))
        handover = min(steady, _HANDOVER_S * self.totals["batches"])
        # Busy workers also keep the training process off its core.
        crowding = self.track.used_in_loop("queued_s") * self.consumer_s / max(self.consumer_s + self.wait_s, 1e-9)
        crowding = min(crowding, self.work_cpu_s / self.track.run.cores) * (self.track.slowdown < 1.1)
        most = self.least_s if self.is_torch else self.own_s
        return min(share * (first + crowding) + steady - handover, share * most)

    def best_workers(self) -> Workers:
        """Return the best number of workers, and its saving. Workers can overlap waiting, but cannot add cores."""
        cores, timeline = self.track.run.cores, self.track.timeline
        busy = self.work_cpu_s / max(self.own_s, 1e-9)
        wanted = math.ceil(self.work_s / max(self.consumer_s, 1e-3))
        most = _MOST_WAITING_WORKERS if busy < 0.5 else 256
        count = max(1, min(max(wanted, 2), most, round(cores / max(busy, 0.05))))
        if count <= self.workers:
            return Workers(self.workers, 0.0)
        own_cpu_s = max(
            0.0, self.track.used_in_loop("cpu_s") - self.totals["process_cpu_s"] - timeline.total("profiler")
        )
        own_cpu_s *= min(1.0, self.consumer_s / max(timeline.loop_s - timeline.total("profiler") - self.wait_s, 1e-9))
        handover = 0 if self.workers else _HANDOVER_S * self.totals["batches"]
        cpu_s = own_cpu_s + self.work_cpu_s + 2 * handover
        after = max(self.consumer_s + handover, self.track.slowdown * cpu_s / cores, self.work_s / count)
        threads, left = self.track.facts.get("torch_threads", 1), None
        parallel_s = self.track.traces.parallel_s if self.track.model.get("device") == "cpu" else 0.0
        if busy > 0.5 and 1 < threads > cores - count and parallel_s > max(self.consumer_s, self.work_s) / 5:
            # An operator waits for each of its threads, so a worker on one's core stalls all. Each needs its own.
            def time_with(workers: int) -> float:
                slower_s = _DIVISIBLE * parallel_s * max(0.0, threads / (cores - workers) - 1)
                return max(self.consumer_s + slower_s, self.work_s / workers) + handover

            count = min(range(1, math.ceil(cores)), key=time_with, default=0)
            if count <= self.workers:
                return Workers(self.workers, 0.0)
            after, left = time_with(count), max(1, int(cores - count))
        # Every pass begins with nothing prefetched.
        after += self.totals["passes"] * (_WORKER_START_S + self.work_s / max(self.totals["batches"], 1))
        saving_s = max(0.0, min(self.wait_s, self.own_s, self.consumer_s + self.wait_s - after))
        return Workers(count, saving_s, left if left is not None and left < threads else None)

    def made_at(self, setting: str = "num_workers") -> list[Location]:
        """Return the lines at which to change a setting of this loader."""
        code = self.track.run.code
        frames = self.track.users_frames(self.site.get("made"))
        here = [*code.find_in(frames[0], setting), Location(frames[0].file, frames[0].line)] if frames else []
        if not self.by_trainer:
            return here
        return [
            *(code.find(f"dataloader_({setting})|train_({setting})") or code.find(r"TrainingArguments\("))[:1],
            *here,
        ]

    def iterated_at(self) -> list[Location]:
        """Return the user's lines that began its latest recorded pass."""
        sites = [site for site in self.track.process.sites("pass") if site["number"] == self.number] or [self.site]
        return self.track.users_lines(sites[-1]["stack"])[:2]


def loaders_of(track: Track) -> list[ProfiledLoader]:
    """Return the loaders that a process used."""
    return [ProfiledLoader(track, site) for site in track.process.sites("loader")]
