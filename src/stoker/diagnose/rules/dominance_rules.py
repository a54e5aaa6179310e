"""Rules for one operation, layer or call that takes much of the run, where nothing more is known of the cause."""

from collections import defaultdict
from collections.abc import Iterator

from stoker.diagnose.attribution import evidence
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import EVALUATION, MODEL, Location, seconds
from stoker.diagnose.rules.operation_rules import backward_samples, describe
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, hottest_lines, longest, main_callee, total
from stoker.diagnose.timing.traces import Operation, module_seconds, seconds_of, slowest_lines
from stoker.record import labels

# Of the loop. A layer among a few takes a large share in any model.
_LINE_SHARE, _MODULE_SHARE, _LAYER_SHARE, _EVALUATION_SHARE = 0.4, 0.55, 0.3, 0.35
_MANY_LAYERS, _STANDS_OUT, _LEAST_SHARE = 5, 3, 0.07
_LAYER_OPERATORS = "embedding", "scaled_dot_product", "lstm", "gru", "rnn_"
_HALVED = "The saving is for half of its time."


def _loop_s(track: Track) -> float:
    return track.timeline.loop_s - track.timeline.total("profiler", "compile")


def _is_a_layers(operation: Operation) -> bool:
    """Return whether an operation is the arithmetic that a layer exists to do."""
    row, name = operation.row, operation.name
    has_weights = row["weights"] or (row.get("in_layer") and name.startswith(("conv", "linear")))
    return bool((has_weights and row["flops"]) or row.get("sparse") or name.startswith(_LAYER_OPERATORS))


def dominant_operation(track: Track) -> Iterator[Claim]:
    """Find a line, or a module's own code, that takes much of each step without multiplying by any weights."""
    by_line: dict[object, list[Operation]] = defaultdict(list)
    by_module: dict[object, list[Operation]] = defaultdict(list)
    types = {module["name"]: module["type"] for module in track.traces.modules}
    for each in track.traces.operations:
        if each.frames and not _is_a_layers(each):
            by_line[each.lines[0], types.get(each.row["module"])].append(each)
            by_module[types.get(each.row["module"])].append(each)
    for groups, share in ((by_line, _LINE_SHARE), (by_module, _MODULE_SHARE)):
        operations = max(groups.values(), key=seconds_of, default=[])
        # Waiting for a core stretches each operator alike, which makes the cheap ones look dear.
        if (spent := seconds_of(operations)) <= min(share * track.slowdown, 0.75) * max(_loop_s(track), 0):
            continue
        made, calls = (sum(each.row[name] for each in operations) for name in ("bytes", "calls"))
        backward_s = sum(each.backward_s for each in operations)
        said = f"It took {seconds(spent)}, {spent / _loop_s(track):.0%} of the loop, most of it {describe(operations)}."
        yield Claim(
            "dominant-operation" if backward_s else "work-without-gradients",
            MODEL,
            "One operation takes much of each step, and it is not a layer's own arithmetic."
            if backward_s
            else "Much of each step goes on arithmetic that no gradient flows through.",
            "Look for a form with smaller tensors or fewer operations, or for a built-in operator that does it all."
            if backward_s
            else "If it is the same in every step, compute it once; if not, look for a cheaper form.",
            0.8 * spent,
            [
                said,
                f"Its {calls:,} call(s) make {made / 1e6:,.1f} MB of tensors in a step.",
                "The saving assumes a form five times as fast.",
            ],
            slowest_lines(operations),
            changes_results=True,
            took_s=spent,
            covers=evidence.samples_of(operations, track) + (backward_samples(track) if backward_s else []),
            least_s=_LEAST_SHARE * track.reference_s,
        )
        return


def dominant_layer(track: Track) -> Iterator[Claim]:
    """Find one layer among many that takes much of the loop, in training or evaluation."""
    modules = track.traces.modules
    layers = sorted((row for row in modules if row["flops_per_step"]), key=module_seconds, reverse=True)
    if len(layers) < _MANY_LAYERS or (spent := module_seconds(module := layers[0])) < _STANDS_OUT * module_seconds(
        layers[1]
    ):
        return
    operations = [each for each in track.traces.operations if each.row["module"] == module["name"]]
    if spent < _LAYER_SHARE * _loop_s(track) or (operations and not any(each.row["weights"] for each in operations)):
        return
    said = [f"It took {seconds(spent)}, {spent / _loop_s(track):.0%} of the loop, among {len(modules):,} modules."]
    if operations:
        said.append(f"Most of it is {describe(operations).partition(', in ')[0]}.")
    if module["flops_per_step"] and (peak := track.facts.get("peak_flops")):
        rate = module["flops_per_step"] * track.steps / max(spent - module["evaluation_s"], 1e-9)
        said.append(f"Its arithmetic runs at {min(rate / peak, 1):.0%} of this device's peak.")
    made, called = track.users_lines(module["made"])[:1], slowest_lines(operations) or track.lines_of("model")
    yield Claim(
        "dominant-layer",
        MODEL,
        f"One layer, {module['name']} ({module['type']}), takes much of the loop.",
        "Make that layer or its input smaller, or use a cheaper kind of layer there.",
        spent / 2,
        [*said, _HALVED],
        [*made, *called],
        changes_results=True,
        took_s=spent,
        covers=evidence.samples_of(operations, track) + backward_samples(track),
        least_s=_LEAST_SHARE * track.reference_s,
    )


def dominant_in_evaluation(track: Track) -> Iterator[Claim]:
    """Find evaluation that takes much of the run in one library call, or in passes over a few samples each."""
    timeline = track.timeline
    evaluating = [each for each in track.activities if each.phase == "evaluation" and each.call_site.lines]
    if timeline.total("evaluation") < _EVALUATION_SHARE * track.reference_s or not evaluating:
        return
    by_line: dict[Location, list[Activity]] = defaultdict(list)
    for activity in evaluating:
        by_line[activity.call_site.lines[0]].append(activity)
    (file, line), activities = max(by_line.items(), key=lambda item: total(item[1]))
    spent, callee, beneath = total(activities), main_callee(activities), longest(activities).call_site.beneath
    calls_library = (
        beneath and not beneath[0].module.startswith("torch.") and line not in track.loop_lines.get(file, ())
    )
    passing = timeline.of_kind(labels.FORWARD_EVAL, labels.FORWARD_NO_GRAD) & timeline.in_phase("evaluation")
    passes, shapes = (
        timeline.runs(passing),
        [site["shape"] for site in track.process.sites("inference") if site["shape"]],
    )
    if callee and calls_library and spent > timeline.total("evaluation") / 2:
        yield Claim(
            "dominant-call",
            EVALUATION,
            f"One call, {callee}, takes most of the evaluation, and evaluation much of the run.",
            "Give it larger batches or fewer samples, or look in its options for a cache or a cheaper method.",
            spent / 2,
            [f"It took {seconds(spent)}" + f", and ran the model {passes:,} times" * (passes > 1) + ".", _HALVED],
            hottest_lines(activities),
            changes_results=True,
            took_s=spent,
            covers=activities,
        )
    elif passes >= 200 and shapes and shapes[-1][0] <= 4 and (track.model.get("shape") or [0])[0] > 4:
        spent, calling = timeline.total("evaluation"), track.lines_of("inference")
        yield Claim(
            "small-evaluation-batches",
            EVALUATION,
            f"Evaluation runs the model on {shapes[-1][0]} sample(s) at a time.",
            "Evaluate in batches as large as the training ones, or larger.",
            spent - min(spent, passes * shapes[-1][0] * _forward_s_of_a_sample(track)),
            [
                f"{passes:,} passes took {seconds(spent / passes)} each.",
                "The saving assumes the rate of training's passes.",
            ],
            [*calling[:1], *hottest_lines(evaluating)],
            took_s=spent,
            covers=evaluating,
            least_s=_LEAST_SHARE * track.reference_s,
        )


def _forward_s_of_a_sample(track: Track) -> float:
    timeline = track.timeline
    passes = timeline.runs(timeline.in_phase("backward", "profiler"), having="backward")
    return timeline.total("forward") / max(passes * track.model["shape"][0], 1)
