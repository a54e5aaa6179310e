"""Rules for JAX and TensorFlow: work that is not compiled, and work that is compiled again and again."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stoker.diagnose.attribution.causes import known_cause
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import LOOP, MODEL, Location, Note, seconds
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.activities import Activity, hottest_lines, total
from stoker.diagnose.timing.timeline import MODEL_PHASES
from stoker.record import labels

_EAGER_SHARE, _RECOMPILING_SHARE = 0.1, 0.05
_REMOVABLE = 0.85
_FEWEST_COMPILES, _FEWEST_NEW_FUNCTIONS = 4, 8
_PASSES = labels.COMPUTE, labels.FORWARD, labels.BACKWARD, labels.OPTIMIZER
# What cannot be compiled, and the bookkeeping around calls that are.
_NOT_OPERATIONS = re.compile(
    r"nnx\.transforms\.compilation|\.pmap\.|device_(put|get)|python\.data\.|summary|checkpoint|saving|saved_model|"
    r"trainer\.|callbacks|ArrayImpl\.(_value|__array__)|block_until_ready|EagerTensorBase\._?numpy"
)


class _Words(NamedTuple):
    compiler: str
    packages: str  # a pattern for those whose calls it can compile
    missing: str
    again: str
    fixes: dict[str, str]  # by the reason for compiling again


_WORDS = {
    "jax": _Words(
        "jax.jit",
        r"(jax|flax|optax|equinox|haiku|keras)\.",
        "missing-jit",
        "recompiles",
        {
            "shape": "Pad the inputs to one shape, or to a few.",
            "value": "Pass it as an ordinary argument, not a static one.",
            "new": "Define and jit the function once, before the loop, and pass what changes as arguments.",
            "other": "Keep static arguments equal, and the types and structure of the others fixed, between calls.",
            "operation": "Use NumPy for this, or pad the arrays to one shape.",
        },
    ),
    "tensorflow": _Words(
        "tf.function",
        r"(tensorflow|keras|tf_keras)\.",
        "missing-tf-function",
        "retracing",
        {
            "shape": "Pass reduce_retracing=True, or an input_signature with None for the sizes that vary.",
            "value": "Pass a tensor instead, such as tf.constant(value).",
            "new": "Make the tf.function once, before the loop, and pass what changes as tensors.",
            "other": "Pass tensors of one type instead of Python objects, or give it an input_signature.",
        },
    ),
}


def _dispatching(track: Track, words: _Words, *kinds: str) -> list[Activity]:
    """Return the loop's samples in the framework's Python and its tiny operations. Arithmetic makes a sample late."""

    def is_overhead(activity: Activity) -> bool:
        site = activity.call_site
        if activity.kind not in kinds or activity.phase not in ("other", *MODEL_PHASES) or site.late or site.importing:
            return False
        in_loop = track.timeline.step_ends[0] < activity.times[-1] and activity.times[0] < track.timeline.loop_end
        is_operation = re.match(words.packages, site.call_path) and not _NOT_OPERATIONS.search(site.call_path)
        return bool(site.users and in_loop and is_operation and not known_cause(site.call_path, "loop"))

    found = track.sampled(is_overhead)
    # An operator or a native function leaves no frame, so its samples go with the others on their line.
    framed: dict[tuple[Location, ...], list[Activity]] = defaultdict(list)
    bare: dict[tuple[Location, ...], list[Activity]] = defaultdict(list)
    for activity in found:
        framed[activity.call_site.lines[:1]].append(activity)
    for activity in set(track.sampled(lambda a: a.kind in kinds and a.phase != "startup")).difference(found):
        site = activity.call_site
        if not (site.beneath or site.late or site.native.startswith("numpy") or known_cause(site.call_path, "loop")):
            bare[site.lines[:1]].append(activity)
    return found + [each for line, own in bare.items() if total(own) < total(framed[line]) for each in own]


def _saving(track: Track, overhead: list[Activity]) -> float:
    """Return what compiling would save. JAX computes on other threads meanwhile, and that work remains."""
    saving = _REMOVABLE * min(total(overhead), track.used_in_loop("main_cpu_s") or total(overhead))
    if track.framework != "jax":
        return saving
    compiling_s = track.timeline.total("compile")
    computing_s = max(0.0, track.used_in_loop("cpu_s") - track.used_in_loop("main_cpu_s") - compiling_s)
    return min(saving, track.timeline.loop_s - compiling_s - computing_s / track.run.cores)


def eager_work(track: Track) -> Iterator[Claim]:
    """Find a training step that is not compiled, or many small operations beside one that is."""
    words = _WORDS.get(track.framework or "")
    if words is None or track.steps < 3:
        return
    gradients = track.process.sites("eager_gradient")
    is_eager = bool(gradients) and 4 * gradients[-1]["count"] > track.steps
    overhead = _dispatching(track, words, labels.OTHER, *(_PASSES if is_eager else ()))
    if not overhead:
        return
    spent = total(overhead)
    evidence = [f"Python and tiny operations took {seconds(spent)}, {seconds(spent / track.steps)} a step."]
    if is_eager:
        name, area, lines = words.missing, MODEL, track.users_lines(gradients[-1]["stack"])[:2]
        cause = f"The training step runs one operation at a time from Python, without {words.compiler}."
        fix = f"Put the gradient and the update in one function, and decorate it with @{words.compiler}."
        if switches := track.run.code.find(r"disable_jit|run_functions_eagerly\(True"):
            fix, lines = "Remove the setting that turns compilation off.", [*switches[:1], *lines]
    else:
        name, area, lines = "eager-operations", LOOP, []
        cause = f"Small array operations run one at a time between the steps, outside {words.compiler}."
        fix = "Move them into the compiled step, or do them less often."
    yield Claim(
        name,
        area,
        cause,
        fix,
        _saving(track, overhead),
        evidence,
        [*lines, *hottest_lines(overhead)],
        changes_results=True,  # by rounding
        took_s=spent,
        covers=overhead,
        least_s=_EAGER_SHARE * track.reference_s / track.slowdown,
    )


def repeated_compiles(track: Track) -> Iterator[Claim]:
    """Find functions, and lines of eager operations, that are traced and compiled again and again."""
    groups: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for site in track.process.sites("traced"):
        if site["why"]:
            groups[site["label"] or tuple(track.users_lines(site["stack"])[:1])].append(site)
    for sites in groups.values():
        why = Counter(site["why"] for site in sites).most_common(1)[0][0]
        if len(sites) + 1 >= _FEWEST_COMPILES and (why not in ("new", "operation") or _goes_on(track, sites)):
            yield _compiled_again(track, sites, why)


def _goes_on(track: Track, sites: list[dict[str, Any]]) -> bool:
    """Return whether compiling goes on through the run, as it does not for the members of an ensemble."""
    steps = np.unique(np.searchsorted(track.timeline.step_ends, [site["at"] / 1e6 for site in sites]))
    return not track.steps or bool(len(steps) >= _FEWEST_NEW_FUNCTIONS and steps[-1] > track.steps / 2)


def _compiled_again(track: Track, sites: list[dict[str, Any]], why: str) -> Claim:
    last = next(site for site in reversed(sites) if site["why"] == why)
    words, spent = _WORDS[last["framework"]], sum(site["seconds"] for site in sites)
    verb = "compiles" if last["framework"] == "jax" else "traces"
    argument = last.get("argument")
    argument = f"argument {argument + 1 if isinstance(argument, int) else argument}"
    reason = {
        "shape": f"the shape of {argument} keeps changing",
        "value": f"it treats each value of {argument} as a constant",
        "new": "the function is made anew each time",
        "other": "its arguments differ in something other than their values",
    }.get(why)
    cause = f"{words.compiler} {verb} {last.get('function')} again and again: {reason}."
    evidence = [f"That was repeated {len(sites):,} times, at {seconds(spent / len(sites))} each."]
    if reason is None:
        cause = "JAX compiles operations outside jax.jit again and again, as their shapes keep changing."
    if last.get("change"):
        evidence.append(f"The last change was {last['change']}.")
    places = filter(None, [last.get("made"), last.get("defined")])
    own = [Location(name, line) for file, line in places for name in track.process.sources if name.endswith(file)]
    callers = track.users_lines(last["stack"])
    lines = [*own[:1], *callers] if why == "new" else [*callers[:1], *own[:1], *callers[1:]]
    least_s = _RECOMPILING_SHARE * track.reference_s
    return Claim(words.again, MODEL, cause, words.fixes[why], spent, evidence, lines, took_s=spent, least_s=least_s)


def compilation_notes(run: ProfiledRun) -> Iterator[Note]:
    """Yield a note if the steps run inside compiled code, where the probe cannot count them."""
    track = run.lead
    loops = [site for site in track.process.sites("function") if site["loops"]]
    if loops and not len(track.process.steps):
        text = "Gradients are taken inside a compiled loop, so each call of that loop counts as one step."
        yield Note("compiled-loop", text, track.users_lines(loops[-1]["stack"])[:1])
