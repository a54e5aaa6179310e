"""Rules for thread counts that do not fit the cores, and notes on the state of the machine."""

from collections.abc import Iterator

from stoker.diagnose.attribution import patterns
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import MACHINE, Note, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.timeline import MODEL_PHASES

_THREAD_SETTINGS = r"set_num_threads|(OMP|MKL)_NUM_THREADS"
_NOTABLE_SHARE = 0.1


def thread_counts(track: Track) -> Iterator[Claim]:
    """Find PyTorch running far more threads than there are cores, or one thread beside idle cores."""
    run, timeline, threads = track.run, track.timeline, track.facts.get("torch_threads")
    spent = timeline.total(*MODEL_PHASES)
    if not threads or track.model.get("device", "cpu") != "cpu" or spent < 2 * _NOTABLE_SHARE * track.reference_s:
        return
    lines = run.code.find(_THREAD_SETTINGS)
    throttled = track.machine_used_in_loop("throttled_s")
    if threads >= 2 * max(run.cores, 1):
        off_cpu = max(0.0, spent - sum(each.cpu_s for each in track.activities if each.phase in MODEL_PHASES))
        quota = run.machine.get("quota") is not None and throttled > 0
        evidence = [f"The training thread spent {seconds(off_cpu)} of the passes' {seconds(spent)} off the CPU."]
        evidence += [f"The container was throttled for {seconds(throttled)}."] * quota
        if off_cpu > _NOTABLE_SHARE * track.reference_s:
            yield Claim(
                "cpu-quota" if quota else "too-many-threads",
                MACHINE,
                f"PyTorch runs {threads} threads, but {'the CPU quota allows' if quota else 'there are'} "
                f"{run.cores:g} core(s).",
                f"Call torch.set_num_threads({max(1, int(run.cores))}).",
                off_cpu * _waste(threads / max(run.cores, 1)),
                evidence,
                lines or track.lines_of("backward"),
                changes_results=True,
                took_s=spent,
                covers=track.sampled(lambda each: each.phase in MODEL_PHASES),
            )
    # On two or three cores one thread is a fair choice, which leaves a core to the loader.
    elif threads == 1 and run.cores >= 4 and spent / max(track.steps, 1) > 0.02:
        idle = run.cores - track.machine_used_in_loop("cpu_s") / timeline.loop_s / len(run.ranks)
        if idle >= 2.5:
            usable = min(int(idle) + 1, 8)
            by_variable = track.facts.get("environment", {}).get("OMP_NUM_THREADS") == "1"
            origin = ["OMP_NUM_THREADS is 1, as torchrun sets it."] if by_variable else []
            yield Claim(
                "one-thread",
                MACHINE,
                f"PyTorch computes on one thread while {idle:.0f} cores are idle.",
                f"Call torch.set_num_threads({usable}).",
                0.7 * spent * (1 - 1 / usable),
                [*origin, "The saving assumes that 70% of the work divides among threads."],
                lines or track.lines_of("backward"),
                changes_results=True,
                took_s=spent,
            )


def _waste(crowding: float) -> float:
    """Return the share of the time off the CPU in which the other threads did no useful work either."""
    return 1 - 1 / crowding


def worker_thread_pools(track: Track) -> Iterator[Claim]:
    """Find OpenCV thread pools that compete with each other in a loader's workers."""
    for loader in loaders_of(track):
        threads = max((worker.facts.get("opencv_threads", 1) for worker in loader.worker_tracks), default=1)
        queued = sum(worker.used("queued_s", 0, track.run.wall_s) for worker in loader.worker_tracks)
        crowded = threads * loader.workers > 4 * track.run.cores and queued > 0.3 * loader.work_s
        if threads > 1 and crowded and loader.wait_s > _NOTABLE_SHARE * track.reference_s:
            yield Claim(
                "opencv-threads",
                MACHINE,
                f"Each of the {loader.workers} workers runs an OpenCV pool of {threads} threads, "
                f"on {track.run.cores:g} core(s).",
                "Call cv2.setNumThreads(0) in worker_init_fn.",
                loader.saving_from_less_work(0.1),
                [
                    f"The workers queued {seconds(queued)} for a core. "
                    "The saving assumes that a tenth of their work is switching."
                ],
                [*track.run.code.find(r"setNumThreads"), *loader.made_at()],
                took_s=loader.own_s,
            )


def _spinning_s(track: Track) -> float:
    """Return the CPU time of PyTorch's other threads beyond what the operators could have given them to do."""
    threads, operations = track.facts.get("torch_threads", 1), track.traces.operations
    has_other_threads = track.framework == "keras" or any(not each.is_torch for each in loaders_of(track))
    if threads < 2 or not operations or has_other_threads or track.model.get("device", "cpu") != "cpu":
        return 0.0
    if patterns.grows(track.timeline.per_step(*MODEL_PHASES), 1.5):  # the traced steps are not typical
        return 0.0
    in_process = sum(each.work_s for each in loaders_of(track) if not each.workers)
    usable_s = (
        track.traces.parallel_s
        + track.timeline.total("optimizer", "evaluation", "communication", "profiler")
        + in_process / 2
    )
    running_s = track.used_in_loop("main_cpu_s")
    return max(0.0, track.used_in_loop("cpu_s") - running_s - (threads - 1) * usable_s) if running_s else 0.0


def spinning_threads(track: Track) -> Iterator[Claim]:
    """Find PyTorch's idle threads spinning on cores that the loader's workers are queued for."""
    spinning_s = _spinning_s(track)
    loaders = [each for each in loaders_of(track) if each.worker_tracks]
    queued_s = sum(each.work_s - each.own_s for each in loaders)
    if spinning_s and track.slowdown < 1.1:
        yield Claim(
            "spinning-threads",
            MACHINE,
            "PyTorch's threads spin between operators, on cores that the loader's workers need.",
            "Run with OMP_WAIT_POLICY=PASSIVE, or call torch.set_num_threads() with fewer.",
            min(min(spinning_s, queued_s) / track.run.cores, sum(each.wait_s for each in loaders)),
            [
                f"They used {seconds(spinning_s)} of CPU time with nothing to do.",
                f"The workers queued {seconds(queued_s)}.",
            ],
            track.run.code.find(_THREAD_SETTINGS) or track.lines_of("backward"),
            took_s=spinning_s,
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def machine_notes(run: ProfiledRun) -> Iterator[Note]:
    """Yield notes on other programs that take the cores, threads that spin, and throttling."""
    track, timeline = run.lead, run.lead.timeline
    if timeline.loop_s < 1:
        return
    queued = track.used_in_loop("queued_s")
    others = track.machine_used_in_loop("busy_s") - track.machine_used_in_loop("cpu_s")
    if queued > 0.2 * timeline.loop_s and others > 0.4 * timeline.loop_s:
        text = (
            f"Other programs used {others / timeline.loop_s:.1f} cores, "
            f"and training queued {seconds(queued)} for one. Times are inflated."
        )
        if track.facts.get("torch_threads", 1) > 1 and track.model.get("device") == "cpu":
            text += " PyTorch's threads spin while one of them is queued, so try OMP_NUM_THREADS=1 here."
        yield Note("busy-machine", text)
    elif (spinning_s := _spinning_s(track)) > 0.25 * track.used_in_loop("cpu_s"):
        text = (
            f"PyTorch's other threads used at least {seconds(spinning_s)} of CPU time with nothing to do. "
            "OMP_NUM_THREADS=1 or OMP_WAIT_POLICY=PASSIVE would free those cores."
        )
        yield Note("spinning-threads", text)
    workers_s = sum(each.work_cpu_s for each in loaders_of(track) if each.workers)
    on_cpu = track.model.get("device") == "cpu"
    if on_cpu and track.slowdown < 1.1 and min(queued, workers_s) > 0.2 * timeline.loop_s:
        text = (
            f"The loader's workers used {seconds(workers_s)} of CPU time, and training queued {seconds(queued)} for a "
            "core. More cores, or cheaper loading, would speed the model up."
        )
        yield Note("crowded-cores", text)
    throttled = track.machine_used_in_loop("throttled_s")
    if throttled > _NOTABLE_SHARE * timeline.loop_s:
        held_back = f"The container's CPU quota held the run back for {seconds(throttled)}."
        yield Note("throttled", f"{held_back} Raise it, or use fewer workers.")
