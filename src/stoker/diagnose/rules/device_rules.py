"""Rules for a GPU that has less work than it could do."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.attribution.evidence import operations_of
from stoker.diagnose.findings import DATA, MACHINE, MODEL, Note, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.activities import Activity, hottest_lines, total
from stoker.diagnose.timing.timeline import INPUT_PHASES, MODEL_PHASES

_SYNCS = re.compile(
    r"\.(item|cpu|tolist|numpy|synchronize)( |$)|(^| )(float|int|bool|print)$|Tensor\.__(format|repr)__"
)
_COPIES = re.compile(r"\.(to|cuda)$")
_NOTABLE_SHARE = 0.05
_REMOVABLE_OF_COPIES = 0.7  # a copy from pinned memory takes the GPU's time too


def _mean_busy(readings: list[dict[str, Any]]) -> float:
    return float(np.mean([each["busy"] for each in readings]))


def _busy_share(run: ProfiledRun) -> float | None:
    """Return the share of the loop for which the busiest GPU was busy, or None without readings."""
    return max(map(_mean_busy, run.gpu_readings().values()), default=None)


def syncs(track: Track) -> Iterator[Claim]:
    """Find reads of GPU values that let the GPU run dry.

    Waiting for a busy device costs nothing. The cost is the host's work afterwards, which the device then waits for.
    """
    if not len(track.process.lags):
        return
    waiting = track.sampled(
        lambda each: _SYNCS.search(each.call_site.call_path) and each.phase not in ("startup", "evaluation")
    )
    drained = sum(each.host_s - each.seconds for each in waiting)
    timeline = track.timeline
    between = timeline.in_phase("other", "callbacks", *INPUT_PHASES) & (timeline.edges[1:] <= timeline.loop_end)
    idle = float(timeline.exposed[between].sum())
    if min(drained, idle) > _NOTABLE_SHARE * track.reference_s:
        yield Claim(
            "device-syncs",
            MODEL,
            "Reading a value from the GPU makes the host wait, so the GPU runs dry before the next step is queued.",
            "Keep sums on the GPU, and read them every 50 or 100 steps.",
            min(drained, idle),
            [f"The host waited {seconds(drained)} for the GPU, and the GPU then {seconds(idle)} for the host."],
            hottest_lines(waiting),
            took_s=idle,
        )


def blocking_copies(track: Track) -> Iterator[Claim]:
    """Find copies to the GPU that hold it up. Only their time after it has run out of earlier work counts."""
    if not len(track.process.lags) or track.steps < 5:
        return
    copying = track.sampled(
        lambda each: (
            each.phase in ("other", "callbacks")
            and _COPIES.search(each.call_site.call_path)
            and _may_copy_to_device(each, track)
            and each.times[-1] > track.timeline.step_ends[0]
        )
    )
    if total(copying) > 2 * _NOTABLE_SHARE * track.reference_s:
        yield Claim(
            "blocking-copies",
            DATA,
            "The GPU waits while each batch is copied to it.",
            "Pin the batches (pin_memory=True) and copy with non_blocking=True; send images as uint8.",
            _REMOVABLE_OF_COPIES * total(copying),
            [f"The GPU had no other work for {seconds(total(copying))} of these copies."],
            hottest_lines(copying),
            took_s=total(copying),
            covers=copying,
        )


def _may_copy_to_device(activity: Activity, track: Track) -> bool:
    operations = operations_of(activity, track)
    return operations is None or any(each.row["to_device"] for each in operations)


def host_bound(track: Track) -> Iterator[Claim]:
    """Find a loop in which the GPU finishes each operation before Python has launched the next."""
    timeline, run = track.timeline, track.run
    if not len(track.process.lags) or track.steps < 5:
        return
    passes = timeline.in_phase(*MODEL_PHASES)
    spent = timeline.total(*MODEL_PHASES)
    covers = track.sampled(lambda each: each.phase in MODEL_PHASES)
    queued = float(np.median(timeline.lags[1:][timeline.in_phase("backward", "compute")[:-1]])) if passes.any() else 0.0
    busy = _busy_share(run)
    idle_s = 0.5 * spent if busy is None else spent - busy * timeline.loop_s
    if queued > 0.05 * spent / track.steps or spent < 0.4 * timeline.loop_s or idle_s < 0.35 * spent:
        return
    evidence = [
        f"When a backward pass had been launched, the GPU had only {seconds(queued)} of it left.",
        "Its use was not readable, so the saving assumes half."
        if busy is None
        else f"It was busy {busy:.0%} of the time.",
    ]
    if track.facts.get("environment", {}).get("CUDA_LAUNCH_BLOCKING") == "1":
        cause = "CUDA_LAUNCH_BLOCKING is set, so the host waits for every kernel."
        lines = run.code.find("CUDA_LAUNCH_BLOCKING")
        yield Claim(
            "launch-blocking",
            MODEL,
            cause,
            "Unset it.",
            min(idle_s, spent - idle_s),
            evidence,
            lines,
            took_s=spent,
            covers=covers,
        )
        return
    readings = [each for of_gpu in run.gpu_readings().values() for each in of_gpu]
    used = max((each["used"] / each["total"] for each in readings), default=None)
    roomy = used is not None and used < 0.5
    sized = [line for loader in loaders_of(track) if not loader.evaluates for line in loader.made_at("batch_size")[:1]]
    yield Claim(
        "small-batches" if roomy else "host-bound",
        MODEL,
        "The GPU is underused: it finishes each operation before Python has launched the next.",
        "Raise the batch size, or use torch.compile(mode='reduce-overhead')."
        if roomy
        else "Use torch.compile(mode='reduce-overhead').",
        0.8 * idle_s,
        evidence + [f"Only {used:.0%} of its memory is in use."] * roomy if used is not None else evidence,
        [*(sized if roomy else []), *track.lines_of("model", "backward")],
        changes_results=True,
        took_s=spent,
        covers=covers,
    )


def unused_gpu(track: Track) -> Iterator[Claim]:
    """Find a model that trains on the CPU while a GPU is idle."""
    spent, busy = track.timeline.total(*MODEL_PHASES), _busy_share(track.run)
    is_idle = busy is not None and busy < 0.05
    if track.model.get("device") == "cpu" and is_idle and spent > 0.02 * track.steps:
        yield Claim(
            "unused-gpu",
            MACHINE,
            "The model is on the CPU, while a GPU is idle.",
            "Move the model and each batch there with .to('cuda').",
            0.8 * spent,
            [f"The passes took {seconds(spent)}. The saving assumes that the GPU is five times as fast."],
            track.lines_of("model"),
            changes_results=True,
            took_s=spent,
        )


def device_notes(run: ProfiledRun) -> Iterator[Note]:
    """Yield notes on slow CUDA settings, unevenly loaded GPUs, and GPU memory that grows."""
    facts, model = run.lead.facts, run.lead.model
    if model.get("device") != "cuda":
        return
    has_fixed_shapes = all(each.totals["shapes"] <= 2 for each in loaders_of(run.lead))
    if facts.get("deterministic"):
        text = "Deterministic kernels are on, and can be much slower."
        yield Note("deterministic", text, run.code.find("deterministic")[:3])
    elif model["convolutions"] and not facts.get("cudnn_benchmark") and has_fixed_shapes:
        text = "Input shapes are fixed, so torch.backends.cudnn.benchmark = True may speed up convolutions."
        yield Note("cudnn-benchmark-off", text)
    if facts.get("cuda_capability", 0) >= 8 and model["dtype"] == "float32" and not facts.get("tf32"):
        text = "Matrix products are in full float32. TF32 or bfloat16 autocast is often faster, and changes results."
        yield Note("tf32-off", text)
    used = {gpu: readings for gpu, readings in run.gpu_readings().items() if any(r["busy"] > 0.05 for r in readings)}
    busy = list(map(_mean_busy, used.values()))
    if len(busy) > 1 and max(busy) - min(busy) > 0.3:
        yield Note("gpu-imbalance", f"The GPUs are unevenly loaded: from {min(busy):.0%} to {max(busy):.0%} busy.")
    for number, readings in used.items():
        shares = [each["used"] / each["total"] for each in readings]
        quarters = [part.mean() for part in np.array_split(shares, 4) if len(part)]
        if len(readings) >= 8 and min(np.diff(quarters)) > 0.01 and quarters[-1] - quarters[1] > 0.05:
            text = f"GPU {number}'s memory grew steadily, from {quarters[0]:.0%} to {quarters[-1]:.0%} full."
            yield Note("gpu-memory-growth", text)
