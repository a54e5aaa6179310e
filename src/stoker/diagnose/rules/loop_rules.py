"""Rules for work around the steps that is right in itself, but done too often."""

from collections.abc import Iterator

import numpy as np

from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import LOOP, MODEL, Location, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import hottest_lines, total
from stoker.record import labels

_CHECKPOINT_SHARE, _COLLECTION_SHARE = 0.06, 0.06
_FREQUENT_EVALUATION_SHARE, _ANY_EVALUATION_SHARE = 0.15, 0.4


def _occasions(track: Track, phase: str) -> int:
    """Return in how many of the gaps between steps the phase occurs."""
    timeline = track.timeline
    return len(np.unique(np.searchsorted(timeline.step_ends, timeline.edges[:-1][timeline.in_phase(phase)], "right")))


def _epochs(track: Track) -> int:
    return max((loader.totals["passes"] for loader in loaders_of(track) if not loader.evaluates), default=0)


def frequent_checkpoints(track: Track) -> Iterator[Claim]:
    """Find checkpoints that are saved so often that they take a notable share of the run."""
    spent, count = track.timeline.exposed_total("checkpoint"), _occasions(track, "checkpoint")
    if count < 3 or spent < _CHECKPOINT_SHARE * track.reference_s:
        return
    saving = track.sampled(lambda activity: activity.phase == "checkpoint")
    kept = max(1, count // 20)
    lines = hottest_lines(saving)
    settings = track.run.code.find(r"save_steps|save_strategy|every_n_train_steps|save_freq|ModelCheckpoint\(")
    modules = [each.call_site.beneath[0].module for each in saving if each.call_site.beneath]
    by_framework = any(not module.startswith(("torch", "safet")) for module in modules)
    yield Claim(
        "frequent-checkpoints",
        LOOP,
        "Checkpoints are saved too often.",
        f"Save every {track.steps // kept:,} steps, or every few minutes, "
        f"instead of every {max(1, round(track.steps / count)):,}.{{save_less}}",
        spent * (count - kept) / count,
        [f"{count:,} saves took {seconds(spent / count)} each, {spent / track.run.wall_s:.0%} of the run."],
        [*settings[:2], *lines] if by_framework else lines,
        took_s=spent,
        covers=saving,
    )


def frequent_evaluation(track: Track) -> Iterator[Claim]:
    """Find validation that runs too often, or Keras's `predict` called for every few samples."""
    count, epochs = _occasions(track, "evaluation"), _epochs(track)
    spent = track.timeline.total("evaluation")
    per_sample = [s for s in track.process.sites("keras_call") if s["method"] == "predict" and s["calls"] >= 16]
    within_epochs = count > 2 * epochs + 1 if epochs else track.steps / max(count, 1) < 50
    least_s = (_FREQUENT_EVALUATION_SHARE if within_epochs or per_sample else _ANY_EVALUATION_SHARE) * track.reference_s
    if (count < 4 and not per_sample) or spent < least_s:
        return
    activities = track.sampled(lambda activity: activity.phase == "evaluation")
    # The edit is where the loop calls for evaluation, not where evaluation spends its time.
    calls: dict[Location, float] = {}
    for activity in activities:
        driving = [frame for frame in activity.call_site.users if (frame.file, frame.function) in track.loop_functions][
            -1:
        ]
        for frame in driving:
            calls[Location(frame.file, frame.line)] = calls.get(Location(frame.file, frame.line), 0) + activity.host_s
    callers = sorted(calls, key=calls.__getitem__, reverse=True)[:1]
    conditions = [found for caller in callers for found in track.run.code.condition_of(caller)]
    settings = track.run.code.find(r"val_check_interval|eval_steps|eval_strategy|check_val_every|validation_freq")
    kept = max(1, min(epochs, count // 5) or count // 10)
    if per_sample:
        name, cause = "keras-predict-per-sample", "Keras's predict() sets up a whole pipeline for each small call."
        fix = "Call model(x) or predict_on_batch(x) instead."
    else:
        name, cause, now = "frequent-evaluation", "Validation runs too often.", max(1, round(track.steps / count))
        fix = f"Evaluate every {track.steps // kept:,} steps instead of every {now:,}, or on a subset.{{validate_less}}"
    evidence = [f"{count:,} evaluations took {seconds(spent / count)} each, {spent / track.run.wall_s:.0%} of the run."]
    if per_sample:
        evidence = [f"It was called over {per_sample[-1]['calls']:,} times, and took {seconds(spent)}."]
    lines = (
        hottest_lines(activities) if per_sample else [*settings[:1], *callers, *conditions, *hottest_lines(activities)]
    )
    share = 0.9 if per_sample else (count - kept) / count
    yield Claim(
        name, LOOP, cause, fix, spent * share, evidence, lines, took_s=spent, covers=activities, least_s=least_s * share
    )


def keras_calls(track: Track) -> Iterator[Claim]:
    """Find Keras's `fit` or `predict` called for one batch at a time."""
    calls = {site["method"]: site for site in track.process.sites("keras_call") if site["calls"] >= 16}
    for method, site in calls.items():
        if (method == "predict" and track.steps) or method not in ("fit", "predict") or track.steps > 6 * site["calls"]:
            continue
        lines = track.users_lines(site["stack"])[:1]
        setup = [a for a in track.sampled(lambda a: a.kind != labels.COMPUTE) if [*a.call_site.lines[:1]] == lines]
        yield Claim(
            f"keras-{method}-per-sample",
            LOOP,
            f"Keras's {method}() sets up a whole pipeline for each small call.",
            f"Call {'train' if method == 'fit' else 'predict'}_on_batch() instead.",
            0.95 * total(setup),
            [f"It was called over {site['calls']:,} times, and setting up took {seconds(total(setup))}."],
            lines,
            took_s=total(setup),
            covers=setup,
        )


def automatic_collections(track: Track) -> Iterator[Claim]:
    """Find full garbage collections that the script did not ask for, and that take notable time."""
    collecting = track.sampled(
        lambda a: a.phase == "gc" and not a.call_site.importing and "gc.collect" not in a.call_site.call_path
    )
    spent, count = total(collecting), track.timeline.runs(track.timeline.in_phase("gc"))
    if count < 3 or spent < _COLLECTION_SHARE * track.reference_s:
        return
    at_start = [a for a in track.activities if a.phase == "startup" and not a.call_site.importing]
    built = [a for a in at_start if a.call_site.users and not a.call_site.beneath]
    yield Claim(
        "garbage-collection",
        LOOP,
        "Python's garbage collector keeps walking a large heap of long-lived objects.",
        "Call gc.freeze() once the data is loaded, or keep the data in arrays. Do not turn the collector off.",
        0.9 * spent,
        [f"{count:,} full collections took {seconds(spent / count)} each, {spent / track.run.wall_s:.0%} of the run."],
        [*hottest_lines(collecting)[:1], *hottest_lines(built)[:1], *track.run.code.find(r"gc\.set_threshold")],
        took_s=spent,
        covers=collecting,
    )


def recompiles(track: Track) -> Iterator[Claim]:
    """Find functions that `torch.compile` compiles again and again."""
    by_function: dict[tuple[str, int], list[dict[str, object]]] = {}
    for site in track.process.sites("compile"):
        by_function.setdefault((site["file"], site["line"]), []).append(site)
    for (file, line), sites in by_function.items():
        again = sites[2:]  # a second compilation, for evaluation or for dynamic shapes, is usual
        if len(again) < 2:
            continue
        spent = sum(float(str(site["seconds"])) for site in sites[1:])
        reason = next((site["reason"] for site in reversed(sites) if site["reason"]), None)
        callers = track.users_lines(int(str(sites[-1]["stack"])))[:1]
        own = [Location(name, line) for name in track.process.sources if name.endswith(file.lstrip("."))]
        yield Claim(
            "recompiles",
            MODEL,
            f"torch.compile compiles {sites[0]['function']} again and again.",
            "Pass changing numbers as tensors, and pad to a few shapes or pass dynamic=True.",
            spent,
            [f"It was compiled {len(sites)} times.", *([f"The last guard to fail: {reason}"] if reason else [])],
            [*callers, *track.run.code.find(r"torch\.compile")[:1], *own[:1]],
            took_s=spent,
        )
