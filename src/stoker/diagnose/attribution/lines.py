"""Attributes any time in the training process that is not the model's to a line, whether its cause is known or not."""

import re
from collections import defaultdict
from collections.abc import Iterator

from stoker.diagnose.attribution import evidence, patterns
from stoker.diagnose.attribution.causes import Cause, known_cause
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import END, LOOP, MODEL, START, Location, seconds
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, hottest_lines, longest, main_callee, total
from stoker.diagnose.timing.timeline import LOADER_KINDS
from stoker.record import labels
from stoker.record.uses import Use

_MODEL_KINDS = (
    labels.FORWARD,
    labels.FORWARD_NO_GRAD,
    labels.FORWARD_EVAL,
    labels.BACKWARD,
    labels.OPTIMIZER,
    labels.COMPUTE,
)
_ELSEWHERE = (
    *LOADER_KINDS,
    labels.THREAD,
    labels.FETCH,
    labels.COMPILE,
    labels.AWAITING_COMPUTE,
    labels.AWAITING_EVALUATION,
    labels.COMMUNICATION,
    labels.CHECKPOINT,
    labels.GC,
)
_FRAMEWORKS = re.compile(
    r"(lightning|pytorch_lightning|lightning_fabric|transformers|accelerate|keras|tensorflow|jax|flax|optax|timm|stoker"
    r"|torchvision\.models|torch\.(distributed|multiprocessing|_dynamo|_inductor|cuda\._lazy_init))\b"
)
# What every step does besides its passes.
_ROUTINE = re.compile(
    r"zero_grad|lr_scheduler|clip_grad|grad_scaler|autocast|grad_mode|Module\.(train|eval)( |$)|torch\.optim\.|"
    r"Tensor\.backward|autograd\.(grad|profiler)|\.(to|cuda)$|utils\.data\.dataloader"
)
_NOT_TENSORS = re.compile(
    r"(^| )(numpy|scipy|pandas|sklearn|PIL|cv2|json|re|hashlib|zlib|math|random|statistics|sorted)\b"
)
_UNKNOWN, _BATCH_MAKING, _HOT = "slow-line", "batch-making", "hot"

# Below these shares of the run, such work is ordinary in a sound script.
_UNKNOWN_SHARE, _BATCH_MAKING_SHARE, _START_SHARE, _NO_STEPS_SHARE = 0.08, 0.3, 0.2, 0.1
_END_SHARE = 0.1
_SPREAD = 2  # times as much, for time that is spread over many lines
_SHORTEST_START_S = 1.0
_UNKNOWN_REMOVABLE = 0.95

Kind = Cause | str
Groups = dict[tuple[Kind, Location], list[Activity]]


def general(track: Track) -> Iterator[Claim]:
    """Yield a claim for each statement or inner loop that takes long, with the smaller costs that lie next to it.

    Functions play no part in the grouping, so moving lines into one changes nothing.
    """
    groups: dict[tuple[Kind, Location, bool], list[Activity]] = defaultdict(list)
    for activity in track.activities:
        is_users = activity.call_site.users and not activity.call_site.importing and activity.phase != "shutdown"
        if is_users and (kind := _suspicion(activity, track)) is not None:
            groups[kind, _place(activity, track), activity.phase == "startup"].append(activity)
    stretches: dict[object, Groups] = defaultdict(dict)
    for (kind, place, _), activities in groups.items():
        stretches[_stretch(longest(activities), track)][kind, place] = activities
    for stretch, own in stretches.items():
        for (kind, _), activities in _merged(own, track, stretch == "startup").items():
            claim = _claim(track, kind, stretch == "startup", activities)
            least_s = (
                _END_SHARE * track.run.wall_s
                if claim.area == END
                else _least_seconds(track, kind, stretch == "startup")
            )
            claim.covers, claim.least_s = activities, least_s * claim.saving_s / max(claim.took_s, 1e-9)
            yield claim


def _suspicion(activity: Activity, track: Track) -> Kind | None:
    """Return an activity's known cause, the name of a kind of unknown one, or None for work that training needs."""
    call_site, call_path = activity.call_site, activity.call_site.call_path
    cause = known_cause(call_path, "start" if activity.phase == "startup" else "loop")
    if activity.kind in _ELSEWHERE:
        return cause if activity.kind == labels.GC and activity.phase != "startup" else None  # it set them off
    first_step = track.steps and activity.times[-1] <= track.timeline.step_ends[0] and activity.phase != "startup"
    in_framework = bool(call_site.beneath and _FRAMEWORKS.match(call_site.beneath[0].module))
    if cause and not (first_step and in_framework):
        # Frameworks copy, read and convert as part of their work; only what a setting controls can be mended.
        return cause if not in_framework or cause.setting or cause.in_frameworks else None
    if not track.steps:
        return _HOT
    if activity.phase == "startup":
        return None if in_framework or re.search(r"torch\.(nn|optim)\.", call_path) else _UNKNOWN
    if in_framework and not (activity.kind == labels.CALLBACKS and call_site.under_library):
        return None
    if activity.kind in _MODEL_KINDS:
        return _suspicion_in_model(activity, track)
    if _ROUTINE.search(call_path):
        return None
    if not track.timeline.total("backward", "compute") and activity.kind != labels.CALLBACKS:
        # Only marks say that this is a step, so arithmetic on arrays may well be the model.
        return _UNKNOWN if _is_python_loop(activity, track) else None
    if _NOT_TENSORS.match(call_path):
        return _UNKNOWN
    operations = evidence.operations_of(activity, track) or []
    if evidence.serves_training(activity, track):
        is_model = any(each.row["builds_graph"] or each.row["weights"] for each in operations)
        begins_step = evidence.neighbours(activity, track)[0] not in _MODEL_KINDS[:4]
        return _BATCH_MAKING if begins_step and activity.phase == "other" and not is_model else None
    is_dead_branch = evidence.main_use(operations) == Use.UNUSED and any(
        each.row["builds_graph"] for each in operations
    )
    return None if is_dead_branch else _UNKNOWN


def _suspicion_in_model(activity: Activity, track: Track) -> str | None:
    """Return the kind of waste in an activity inside the model's passes, or None for tensor work."""
    call_site = activity.call_site
    if activity.kind in (labels.BACKWARD, labels.OPTIMIZER) and not call_site.under_library:
        return None
    if _NOT_TENSORS.match(call_site.call_path):
        return _UNKNOWN
    if call_site.call_path.startswith("torch") or activity.kind == labels.COMPUTE:
        return None
    operations = evidence.operations_of(activity, track)
    runs_no_operator = operations == [] and (bool(call_site.beneath) or not call_site.late)
    return _UNKNOWN if runs_no_operator else None


def _is_python_loop(activity: Activity, track: Track) -> bool:
    site = activity.call_site
    in_loop = evidence.loops_around(site.users, track)
    return bool(in_loop) and not (site.call_path or site.late or "@" in track.run.code.text(site.lines[0]))


def _stretch(activity: Activity, track: Track) -> object:
    """Return a key for the part of a step in which an activity runs, such as between the update and the next batch."""
    if activity.phase == "startup" or not track.steps:
        return activity.phase
    if activity.kind in _MODEL_KINDS:
        return activity.kind, activity.phase
    return activity.phase == "evaluation", evidence.neighbours(activity, track)


def _place(activity: Activity, track: Track) -> Location:
    """Return what one edit would change: the outermost loop or `with` that is not training's, or else the statement."""
    site = activity.call_site
    if track.steps and (loops := evidence.loops_around(site.users, track, with_contexts=True)):
        return loops[0]
    file, line = site.lines[0]
    return Location(file, track.run.code.file(file).statement(line))


def _merged(groups: Groups, track: Track, at_start: bool) -> Groups:
    """Merge the groups of one stretch that belong together.

    A known cause takes in the plain Python at its place. Time that is too
    small to report goes with the largest near it, or is reported as one if it adds up to much.
    """
    merged: Groups = {}
    hosts: dict[object, tuple[Kind, Location]] = {}  # the largest group of each cause, place or kind
    scraps: dict[Kind, list[tuple[Kind, Location]]] = defaultdict(list)
    for key in sorted(groups, key=lambda key: -total(groups[key])):
        (kind, place), spent = key, total(groups[key])
        host = hosts.get(place)
        if host and isinstance(kind, Cause) and total(merged[host]) < 4 * spent:
            host = None
        is_small = spent < _least_seconds(track, kind, at_start)
        # Other calls of one library are parts of one job, as drawing a figure and saving it are.
        is_part = (
            isinstance(kind, Cause) and kind in hosts and main_callee(groups[hosts[kind]]) != main_callee(groups[key])
        )
        host = host or (hosts.get(kind) if is_small or is_part else None)
        if host is None and is_small and not isinstance(kind, Cause):
            scraps[kind].append(key)
        elif host is None:
            merged[key] = list(groups[key])
            hosts.setdefault(place, key)
            hosts.setdefault(kind, key)
        else:
            merged[host] += groups[key]
    for kind, keys in scraps.items():
        pooled = [activity for key in keys for activity in groups[key]]
        if kind != _HOT and total(pooled) >= (_SPREAD if kind == _UNKNOWN else 1) * _least_seconds(
            track, kind, at_start
        ):
            merged[keys[0]] = pooled
    return {key: found for key, found in merged.items() if total(found) >= _least_seconds(track, key[0], at_start)}


def _least_seconds(track: Track, kind: Kind, at_start: bool) -> float:
    """Return the time below which this kind of work is ordinary, and so is not reported."""
    whole_s = track.run.wall_s if at_start else track.reference_s
    if isinstance(kind, Cause):
        return kind.least_share * whole_s
    if kind == _HOT:
        return max(_NO_STEPS_SHARE * whole_s, 0.1)
    if at_start:
        return max(_START_SHARE * whole_s, _SHORTEST_START_S)
    return (_BATCH_MAKING_SHARE if kind == _BATCH_MAKING else _UNKNOWN_SHARE) * whole_s


def _claim(track: Track, kind: Kind, at_start: bool, activities: list[Activity]) -> Claim:
    spent, lines = total(activities), hottest_lines(activities)
    pattern, sentence = ("", "") if at_start else patterns.describe(activities, track.timeline)
    said = [f"It took {seconds(spent)}, {spent / track.run.wall_s:.0%} of the run.", *filter(None, [sentence])]
    leader = longest(activities)
    hook = leader.call_site.under_library
    in_callback = leader.kind == labels.CALLBACKS or (hook and leader.kind not in _MODEL_KINDS)
    if in_callback and hook:
        said.append(f"It runs in the callback or hook {hook.function}.")
    if evidence.main_use(evidence.operations_of(leader, track) or []) == Use.UNUSED:
        said.append("In the traced steps, nothing read its result.")
    area = START if at_start else MODEL if leader.kind in _MODEL_KINDS else LOOP
    after_loop = [each for each in activities if each.phase == "other" and each.times[0] > track.timeline.loop_end]
    if track.steps and total(after_loop) > 0.8 * spent:
        cause = f"{_subject(activities)} runs after the last step, and delays the end of the run."
        name, fix = kind.name if isinstance(kind, Cause) else kind, "Do less of it, or leave it to another process."
        return Claim(name, END, cause, fix, spent * _UNKNOWN_REMOVABLE, said, lines, took_s=spent)
    if isinstance(kind, Cause):
        by_framework = leader.call_site.beneath and _FRAMEWORKS.match(leader.call_site.beneath[0].module)
        settings = track.run.code.find(kind.setting) if kind.setting else []
        lines = [*settings[:1], *lines] if by_framework else [*lines[:2], *settings[:1], *lines[2:]]
        cause = kind.cause
        if kind.name == "file-writing" and pattern == "drift":
            cause = "A log file is rewritten whole each time, so writing it gets ever slower."
        elif kind.name == "sleep" and in_callback:
            cause = "A callback sleeps."
        saving = spent * kind.removable
        return Claim(kind.name, area, cause, kind.fix, saving, said, lines, kind.changes_results, took_s=spent)
    subject = _subject(activities)
    if kind == _HOT:
        cause, fix = f"{subject} takes much of the script's time.", "Make it faster, or store its result."
    elif kind == _BATCH_MAKING:
        cause = f"{subject} prepares each batch in the training process, while the model waits."
        fix = "Prepare the data once before training, or {in_background}."
    elif not at_start and track.timeline.in_rollout(leader.times):
        cause = f"{subject} runs in the rollouts, while the model waits for experience."
        fix = "Make it faster, or step several environments at once."
    elif leader.phase == "evaluation" and area == LOOP:
        cause, fix = (
            f"{subject} holds up the evaluation.",
            "Do it on whole arrays, once for all batches, or on a subset.",
        )
    else:
        cause, fix = _unknown_cause(subject, pattern, area)
    return Claim(
        "slow-start" if at_start else kind, area, cause, fix, spent * _UNKNOWN_REMOVABLE, said, lines, took_s=spent
    )


def _subject(activities: list[Activity]) -> str:
    if callee := main_callee(activities):
        return f"The call to {callee}"
    function = re.sub(r"(^|\.<locals>\.)<\w+>.*", "", longest(activities).call_site.users[-1].function)
    return f"Python code in {function}" if function else "Python code"


def _unknown_cause(subject: str, pattern: str, area: str) -> tuple[str, str]:
    """Return the cause and the fix to print for time that matches no known cause."""
    if area == START:
        return f"{subject} delays the first step.", "Do this once and store the result, or do it on whole arrays."
    if area == MODEL:
        cause = f"{subject} runs inside the model, and is not tensor work."
        return cause, "Compute it once, or with tensor operations."
    if pattern == "drift":
        cause = f"{subject} gets slower with every step."
        return cause, "Keep a running result instead of going over all earlier steps."
    when = "stalls some steps" if pattern == "burst" else "runs between the model's steps, and holds them up"
    return f"{subject} {when}.", "Do it less often, once before the loop, on whole arrays, or on another thread."
