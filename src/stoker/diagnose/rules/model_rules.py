"""Rules for settings and habits that make the model's own passes slower than they need be."""

import re
from collections.abc import Iterator

import numpy as np

from stoker.diagnose.attribution import patterns
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import MODEL, ranges, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, CallSite, hottest_lines, total
from stoker.diagnose.timing.timeline import MODEL_PHASES

_NOTABLE_SHARE = 0.1


def _passes_s(track: Track) -> float:
    return track.timeline.total("forward", "backward", "compute")


def _passes(track: Track) -> list[Activity]:
    return track.sampled(lambda activity: activity.phase in ("forward", "backward", "compute"))


def anomaly_mode(track: Track) -> Iterator[Claim]:
    """Find autograd's anomaly detection left on."""
    tracing = track.sampled(
        lambda a: (
            re.search(r"(^| )(traceback|linecache)\.|fx\.traceback", a.call_site.call_path) and a.phase != "startup"
        )
    )
    if not any(event["facts"].get("anomaly_mode") for event in track.process.of_type("facts")):
        return
    # Each node's output is also checked for NaN, which for small tensors costs about as much as computing it.
    checks = min(0.7 * track.timeline.total("backward"), total(tracing))
    yield Claim(
        "anomaly-mode",
        MODEL,
        "Autograd's anomaly detection is on: it records a traceback for every operation and checks every gradient.",
        "Turn it off once the bug is found.",
        total(tracing) + checks,
        [f"Recording tracebacks took {seconds(total(tracing))}, and the checks about {seconds(checks)}."],
        track.run.code.find(r"detect_anomaly") or track.lines_of("backward"),
        took_s=total(tracing) + checks,
        covers=tracing + _passes(track),
    )


def _is_tracing(site: CallSite, function: str) -> bool:
    in_debugger = re.search(r"(^| )(bdb|pdb|_?pydev|debugpy|coverage|trace)\.", site.call_path)
    return bool(in_debugger) or any(frame.function.endswith(function) for frame in site.users)


def tracer(track: Track) -> Iterator[Claim]:
    """Find a debugger or coverage tool that traces every line."""
    if name := track.facts.get("tracer"):
        own = name.rpartition(".")[2]
        running = track.sampled(lambda a: a.phase != "startup")
        inside = [a for a in running if _is_tracing(a.call_site, own)]
        python_s = total(
            a for a in track.activities if a.phase != "startup" and not a.call_site.late and a not in inside
        )
        yield Claim(
            "tracer",
            MODEL,
            "A debugger or coverage tool is tracing every line of Python.",
            "Run without it.",
            total(inside) + 0.3 * python_s,
            [f"The trace function is {name}. The saving is a rough estimate."],
            [*track.run.code.find(r"settrace|set_trace|debugpy|coverage"), *hottest_lines(inside)],
            took_s=total(inside) + python_s,
            covers=inside,
        )


def slow_bfloat16(track: Track) -> Iterator[Claim]:
    """Find half precision on a CPU that must emulate it."""
    model = track.model
    is_half_on_cpu = model.get("device") == "cpu" and model["dtype"] in ("bfloat16", "float16")
    if is_half_on_cpu and track.run.machine.get("bf16") is False:
        yield Claim(
            "emulated-half-precision",
            MODEL,
            f"The model runs in {model['dtype']} on a CPU that has no instructions for it.",
            "Use float32 on this machine: turn autocast off.",
            0.85 * _passes_s(track),
            [
                f"The passes took {seconds(_passes_s(track))}. Emulation is usually many times slower; "
                "the saving is a rough estimate."
            ],
            track.run.code.find(r"autocast|bfloat16|float16|bf16|\.half\(") or track.lines_of("model"),
            changes_results=True,
            took_s=_passes_s(track),
            covers=_passes(track),
        )


def double_precision(track: Track) -> Iterator[Claim]:
    """Find a model in float64 whose time goes on arithmetic."""
    if track.model.get("dtype") == "float64":
        spent = sum(each.seconds for each in track.traces.operations if each.row["seconds"] > 1e-4 * each.row["calls"])
        yield Claim(
            "double-precision",
            MODEL,
            "The model runs in float64, which takes twice as long as float32, or more.",
            "Unless it needs the precision, convert the data with .float(), and leave the model in float32.",
            spent / 2,
            [f"Its large operators took {seconds(spent)}."],
            track.run.code.find(r"\.double\(|torch\.(float64|double|DoubleTensor)") or track.lines_of("model"),
            changes_results=True,
            took_s=spent,
            covers=_passes(track),
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def keras_eager(track: Track) -> Iterator[Claim]:
    """Find a Keras model that runs eagerly on a back end that could compile it."""
    if track.facts.get("keras_eager") and track.facts.get("keras") != "torch":
        python = [
            a for a in track.activities if a.phase == "compute" and not a.call_site.late and not a.call_site.importing
        ]
        yield Claim(
            "keras-eager",
            MODEL,
            "Keras runs eagerly, one operation at a time from Python.",
            "Remove run_eagerly=True.",
            0.9 * total(python),
            [f"{seconds(total(python))} of the steps' {seconds(_passes_s(track))} went on Python and tiny operations."],
            track.run.code.find(r"run_eagerly|run_functions_eagerly") or track.lines_of("step"),
            took_s=total(python),
            covers=python,
        )


def slow_optimizer(track: Track) -> Iterator[Claim]:
    """Find updates that are slow because of a dense embedding table, or an unfused optimizer."""
    spent, model, optimizer = track.timeline.total("optimizer"), track.model, track.facts.get("optimizer", {})
    if spent < 2 * _NOTABLE_SHARE * track.reference_s or not model:
        return
    evidence = [f"Updates took {seconds(spent)}, {spent / track.run.wall_s:.0%} of the run."]
    table = model["dense_embedding"]
    if table > max(1e6, 0.8 * model["parameters"]) and spent > 3 * track.timeline.total("forward"):
        wasted_backward = max(0.0, track.timeline.total("backward") - 3 * track.timeline.total("forward"))
        yield Claim(
            "dense-embedding",
            MODEL,
            "The optimizer updates a whole embedding table in every step, though a batch touches few rows.",
            "Pass sparse=True to the embedding, and update it with SparseAdam, Adagrad or SGD.",
            0.95 * (spent + wasted_backward),
            [*evidence, f"The tables hold {table:,} of the {model['parameters']:,} parameters."],
            [
                *track.run.code.find(r"Embedding(Bag)?\(")[:1],
                *track.lines_of("update"),
                *track.run.code.find(r"optim\.\w+\("),
            ],
            changes_results=True,
            took_s=spent + wasted_backward,
            covers=track.sampled(lambda activity: activity.phase in ("backward", "optimizer")),
        )
    elif optimizer.get("foreach") is False and optimizer.get("fused", False) is None:
        yield Claim(
            "unfused-optimizer",
            MODEL,
            f"{optimizer['name']} updates one tensor at a time, in several passes over each.",
            "Replace foreach=False with fused=True.",
            0.65 * spent,
            evidence,
            [*track.run.code.find(r"foreach\s*="), *track.lines_of("update")],
            changes_results=True,
            took_s=spent,
        )


def padding(track: Track) -> Iterator[Claim]:
    """Find sequences that are padded to a fixed length far beyond their own."""
    seen = [site["padding"] for what in ("batch", "model") for site in track.process.sites(what) if site.get("padding")]
    looks_up_tokens = any(site["dense_embedding"] for site in track.process.sites("model"))
    if not looks_up_tokens or len(seen) < 3 or len({each["width"] for each in seen}) > 1:
        return
    width, longest = seen[0]["width"], float(np.mean([each["longest"] for each in seen]))
    if longest < 0.6 * width:
        setting = track.run.code.find(rf"max_length|(?i:pad\w*\W.*\b(max_?\w*|{width})\b)|\b{width}\b")
        made = [line for loader in loaders_of(track) for line in loader.made_at("collate_fn")[:1]]
        yield Claim(
            "padding",
            MODEL,
            "Sequences are padded to a fixed length, so the model mostly computes on padding.",
            "Pad each batch only to its longest sequence, in collate_fn. Stoker's bucket(max_tokens) and "
            "pack(length) leave almost no padding.",
            _passes_s(track) * (1 - longest / width),
            [f"Batches are {width} tokens wide, and their longest sequence has about {longest:.0f}."],
            [*setting[:2], *made, *track.lines_of("model")],
            changes_results=True,
            took_s=_passes_s(track),
            covers=_passes(track),
        )


def tiny_batches(track: Track) -> Iterator[Claim]:
    """Find batches so small that a step on the CPU is nearly all overhead."""
    size = next(iter(track.model.get("shape") or [0]))
    passes = track.timeline.runs(track.timeline.in_phase("backward"))
    spent = track.timeline.total(*MODEL_PHASES, "input")
    if track.model.get("device") != "cpu" or not 0 < size <= 4 or passes < 500 or spent / passes > 0.003:
        return
    matching = [
        loader for loader in loaders_of(track) if loader.site.get("batch_size") == size and not loader.evaluates
    ]
    if spent > 3 * _NOTABLE_SHARE * track.reference_s and matching:
        yield Claim(
            "small-batches",
            MODEL,
            f"The batch size is {size}, so each step is nearly all overhead.",
            "Raise the batch size to 32 or more, and retune the learning rate.",
            (1 - size / 32) * 0.95 * (track.timeline.loop_s - track.timeline.total("evaluation", "checkpoint")),
            [f"{passes:,} batches took {seconds(spent / passes)} each."],
            matching[0].made_at("batch_size"),
            changes_results=True,
            took_s=track.timeline.loop_s,
            covers=_passes(track),
        )


def slowing_passes(track: Track) -> Iterator[Claim]:
    """Find passes that take ever longer: by a retained graph, subnormal floats or an unknown cause."""
    timeline = track.timeline
    costs = timeline.per_step(*MODEL_PHASES)
    graphs = [graph["nodes"] for graph in track.process.of_type("graph")]
    retained = len(graphs) >= 4 and graphs[-1] > 1.5 * graphs[-2] > 2 * graphs[-3] and graphs[-1] > 4 * graphs[0]
    subnormal = track.facts.get("subnormal_share", 0) > 0.05
    if not patterns.grows(costs, 1.3 if retained or subnormal else 2.5):
        return
    early, _, late = patterns.thirds(costs)
    base = float(np.median(costs[1 : max(4, len(costs) // 50)]))
    saving = float(costs[1:].sum() - min(base, early) * (len(costs) - 1))
    evidence = [f"The passes grew from {seconds(early)} a step to {seconds(late)}."]
    middle = timeline.loop_start + 0.55 * timeline.loop_s
    lately = [a for a in track.activities if a.phase in MODEL_PHASES and a.times @ a.weights > middle * a.seconds]
    spent = float(costs.sum())
    if retained:
        yield Claim(
            "retained-graph",
            MODEL,
            "The autograd graph is kept from step to step, so every backward pass goes back to the first.",
            "Detach the state that is carried over (state = state.detach()), and drop retain_graph=True.",
            saving,
            [*evidence, f"The graph grew from {graphs[0]:,} nodes to {graphs[-1]:,}."],
            [*track.run.code.find(r"retain_graph"), *track.lines_of("backward", "model")],
            changes_results=True,
            took_s=spent,
            covers=lately,
        )
    elif subnormal:
        yield Claim(
            "subnormal-floats",
            MODEL,
            "Weights or optimizer state have decayed to subnormal floats, on which the CPU is slow.",
            "Call torch.set_flush_denormal(True) at the start.",
            saving,
            [*evidence, f"{track.facts['subnormal_share']:.0%} of one tensor's values are subnormal."],
            track.lines_of("update", "backward"),
            changes_results=True,
            took_s=spent,
            covers=lately,
        )
    elif saving > 2 * _NOTABLE_SHARE * track.reference_s and _had_the_cpu(track) and _same_shapes(track):
        yield Claim(
            "slowing-steps",
            MODEL,
            "The model's passes get slower as the run goes on, though its input keeps its size.",
            "Look for a tensor, list or hook that grows with every step.",
            saving,
            evidence,
            hottest_lines(lately) or track.lines_of("model"),
            took_s=spent,
            covers=lately,
        )


def outlier_steps(track: Track) -> Iterator[Claim]:
    """Find a few steps in which the passes take far longer than in the rest."""
    if track.steps < 20:
        return
    timeline = track.timeline
    costs = timeline.per_step(*MODEL_PHASES)
    usual = float(np.median(costs))
    slow = np.flatnonzero(costs > max(5 * usual, usual + 0.05))
    slow = slow[slow > 1]  # the first steps warm up
    saving = float((costs[slow] - usual).sum())
    is_notable = 3 <= len(slow) < 0.3 * track.steps and saving >= 1.5 * _NOTABLE_SHARE * track.reference_s
    if not is_notable or not _had_the_cpu(track):
        return
    during = track.sampled(
        lambda a: a.phase in MODEL_PHASES and np.isin(np.searchsorted(timeline.step_ends, a.times), slow).mean() > 0.5
    )
    spent = float(costs[slow].sum())
    tuning = track.facts.get("cudnn_benchmark") and track.model.get("device") == "cuda" and not _same_shapes(track)
    took = f"{len(slow):,} steps took {seconds(float(costs[slow].mean()))} where {seconds(usual)} is usual"
    evidence, lines = [f"{took}: {ranges((slow + 1).tolist())}."], hottest_lines(during)
    if tuning:
        cause = "cuDNN searches for its fastest kernels again for every new input shape."
        fix = "Set torch.backends.cudnn.benchmark = False, or pad to a few shapes."
        lines = [*track.run.code.find(r"cudnn\.benchmark"), *lines]
        yield Claim(
            "cudnn-autotuning",
            MODEL,
            cause,
            fix,
            saving,
            evidence,
            lines,
            changes_results=True,
            took_s=spent,
            covers=during,
        )
    else:
        cause = "In a few steps, the model takes many times longer than usual."
        fix = "See what these lines do in those steps: an outsized batch, or work that runs now and then."
        yield Claim("step-outliers", MODEL, cause, fix, saving, evidence, lines, took_s=spent, covers=during)


def _had_the_cpu(track: Track) -> bool:
    """Return whether the process seldom queued for a core. If it did, other programs may have slowed its steps."""
    return track.used_in_loop("queued_s") < 0.1 * track.timeline.loop_s


def _same_shapes(track: Track) -> bool:
    sites = [site for site in track.process.sites("model") if site["name"] == track.model["name"]]
    shapes = {tuple(site["shape"][1:]) for site in sites if site["shape"]}
    return len(shapes) <= 1 and all(loader.totals["shapes"] <= 2 for loader in loaders_of(track))
