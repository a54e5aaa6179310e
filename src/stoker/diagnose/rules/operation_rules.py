"""Rules on the traced operations: work that is not needed, or that is done in a costly way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from stoker.diagnose.attribution import evidence
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import MODEL, Location, ranges, seconds
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, total
from stoker.diagnose.timing.traces import Operation, seconds_of, slowest_lines
from stoker.record import labels
from stoker.record.uses import Use

_UNUSED_SHARE, _NOTABLE_SHARE, _BACKWARD_SHARE = 0.05, 0.08, 0.12  # of the run
_MANY_CALLS, _TINY_S = 16, 100e-6
_USUAL_BACKWARD, _DEAR_BACKWARD = 2, 8  # times the forward pass
_PRODUCTS = "linear", "matmul", "mm", "addmm", "bmm", "einsum"
# By the start of the name of the backward node.
_CHEAPER_BACKWARD = {
    ("SelectBackward", "SliceBackward", "NarrowBackward"): (
        "Each slice's gradient is a tensor of the whole's size.",
        "Take all the pieces at once, with unbind() or split(), before the loop.",
    ),
    ("CopySlices",): (
        "Each assignment to a slice copies the gradient of the whole tensor.",
        "Collect the pieces in a list, and join them once with torch.stack() or torch.cat().",
    ),
    ("IndexBackward", "IndexPutBackward"): (
        "The gradient of indexing with a tensor is added up one index at a time, into a tensor of the whole's size.",
        "Use index_select(), gather() or an nn.Embedding, once for all indices.",
    ),
    ("EmbeddingBackward", "EmbeddingBagBackward"): (
        "Each lookup's gradient is a tensor of the whole table's size.",
        "Look all indices up in one call, or pass sparse=True.",
    ),
    ("ConvolutionBackward",): (
        "The kernel for its gradient is slow for this shape.",
        "Try memory_format=torch.channels_last, or another kernel size, dilation or number of groups.",
    ),
}


def describe(operations: Sequence[Operation]) -> str:
    """Return the name of the slowest of these operations, with its shapes and its module."""
    slowest = max(operations, key=lambda each: each.seconds)
    shapes = " and ".join(" x ".join(map(str, shape)) for shape in slowest.row["shapes"][:2])
    module = slowest.row["module"]
    return slowest.name + f" on {shapes}" * bool(shapes) + f", in module {module}" * bool(module)


def backward_samples(track: Track) -> list[Activity]:
    return [activity for activity in track.activities if activity.kind == labels.BACKWARD]


def _took(operations: Sequence[Operation], track: Track) -> tuple[float, list[Activity]]:
    """Return the operations' seconds and samples. The samples show if they ran in the traced steps and seldom else."""
    samples = evidence.samples_of(operations, track)
    forward_s = sum(each.forward_s for each in operations)
    if track.model.get("device") != "cuda":
        forward_s = min(forward_s, 1.1 * total(samples))
    return forward_s + sum(each.backward_s for each in operations), samples


def _own_lines(operations: Sequence[Operation], track: Track) -> list[Location]:
    """Return the lines that ran the slowest of these operations and little else: the innermost, then the outermost."""
    among, lines = set(operations), slowest_lines(operations)
    slowest = max((each for each in operations if each.lines[:1] == lines[:1]), key=lambda each: each.seconds)

    def is_own(line: Location) -> bool:
        others = [each for each in track.traces.beneath(line) if each not in among]
        is_small = seconds_of(others) <= 0.2 * seconds_of(track.traces.beneath(line))
        return is_small and not any(each.row["weights"] and each.row["flops"] for each in others)

    own = list(filter(is_own, slowest.lines))
    return [*own[:1], *own[-1:], *lines]


def _traced(track: Track) -> str:
    return f"steps {ranges(track.traces.followed_steps)}"


def unused_results(track: Track) -> Iterator[Claim]:
    """Find operations whose results were freed without anything having read them."""
    unused = [each for each in track.traces.operations if each.use == Use.UNUSED and each.frames]
    if unused:
        spent, samples = _took(unused, track)
        yield Claim(
            "unused-result",
            MODEL,
            "Each step computes something that nothing uses.",
            "Leave it out, or compute it only in the steps that need it.",
            spent,
            [
                f"It took {seconds(spent)}, most of it {describe(unused)}.",
                f"In {_traced(track)}, no loss, metric or stored value depended on its result.",
            ],
            _own_lines(unused, track),
            changes_results=any(each.row["random"] for each in unused),
            took_s=spent,
            covers=samples,
            least_s=_UNUSED_SHARE * track.reference_s,
        )


def partly_used_results(track: Track) -> Iterator[Claim]:
    """Find matrix products of which only a small part is read, such as logits for every position."""
    wasted = [
        each
        for each in track.traces.operations
        if each.name in _PRODUCTS and each.use > Use.KEPT and 0 < each.row["read_share"] < 0.3 and each.frames
    ]
    if wasted:
        spent, samples = _took(wasted, track)
        share = sum(each.seconds * each.row["read_share"] for each in wasted) / max(seconds_of(wasted), 1e-9)
        yield Claim(
            "partly-used-result",
            MODEL,
            "A matrix product is computed whole, though only a small part of its result is used.",
            "Select the rows or positions that are needed first, and multiply only those.",
            spent * (1 - share),
            [f"It took {seconds(spent)}: {describe(wasted)}. In {_traced(track)}, {share:.1%} of its result was read."],
            slowest_lines(wasted),
            changes_results=True,
            took_s=spent,
            covers=samples,
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def unused_gradients(track: Track) -> Iterator[Claim]:
    """Find backward passes through weights that nothing updates."""
    idle = [each for each in track.traces.operations if each.row.get("idle_backward") and each.frames]
    if idle:
        spent = sum(each.backward_s for each in idle)
        yield Claim(
            "unused-gradients",
            MODEL,
            "Gradients are computed for weights that no optimizer has, and that never change.",
            "Call requires_grad_(False) on that part of the model, or run it under torch.no_grad().",
            sum(each.backward_s * each.row["idle_backward"] for each in idle),
            [f"Its backward pass took {seconds(spent)}, most of it for {describe(idle)}."],
            _own_lines(idle, track),
            took_s=spent,
            covers=backward_samples(track),
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def repeated_work(track: Track) -> Iterator[Claim]:
    """Find operations that do the same to the same tensors in every step."""
    repeated = [
        each for each in track.traces.operations if each.row["repeated"] and each.use > Use.KEPT and each.frames
    ]
    if repeated:
        spent, samples = _took(repeated, track)
        yield Claim(
            "repeated-work",
            MODEL,
            "The same result is computed again in every step.",
            "Compute it once before training, and keep it.",
            spent,
            [
                f"It took {seconds(spent)}, most of it {describe(repeated)}.",
                f"Its inputs were the same in {_traced(track)}.",
            ],
            _own_lines(repeated, track),
            took_s=spent,
            covers=samples,
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def dear_backward(track: Track) -> Iterator[Claim]:
    """Find an operator whose backward pass costs many times its forward pass."""
    by_node: dict[str, list[Operation]] = defaultdict(list)
    fewest_calls = _MANY_CALLS if track.slowdown > 1.2 else 1  # a single call that lost its core looks dear
    for each in track.traces.operations:
        factor = _DEAR_BACKWARD * (2 if each.row["flops"] else 1)  # a thin product's gradients are often slow
        is_plain = each.row["name"].startswith("aten::") and not each.row.get("recomputes")
        if each.frames and is_plain and each.row["calls"] >= fewest_calls and each.backward_s > factor * each.forward_s:
            by_node[each.row["backward_name"]].append(each)
    for node, operations in by_node.items():
        forward_s, backward_s = (
            sum(getattr(each, name) for each in operations) for name in ("forward_s", "backward_s")
        )
        unknown = (
            "",
            "Write it with other operators, or keep it out of the graph with detach() if it needs no gradient.",
        )
        reason, fix = next((words for names, words in _CHEAPER_BACKWARD.items() if node.startswith(names)), unknown)
        calls = sum(each.row["calls"] for each in operations)
        said = f"{describe(operations)} took {seconds(forward_s)} forward and {seconds(backward_s)} in {node}"
        yield Claim(
            "dear-backward",
            MODEL,
            "One operation's backward pass costs many times its forward pass.",
            fix,
            0.9 * (backward_s - _USUAL_BACKWARD * forward_s),
            [said + f", with {calls:,} calls a step" * (calls > 1) + ".", *filter(None, [reason])],
            slowest_lines(operations),
            changes_results=True,
            took_s=backward_s,
            covers=backward_samples(track),
            least_s=_BACKWARD_SHARE * track.reference_s,
        )


def element_loops(track: Track) -> Iterator[Claim]:
    """Find loops of tiny operations that do not depend on each other, and so could be one."""
    loops: dict[Location, list[Operation]] = defaultdict(list)
    for each in track.traces.operations:
        if each.hits >= _MANY_CALLS and (around := evidence.loops_around(each.frames, track)):
            loops[around[0]].append(each)
        elif each.frames and each.row["calls"] >= _MANY_CALLS**2 and _iterates_a_tensor(each.lines[0], track):
            loops[each.lines[0]].append(each)
    for operations in loops.values():
        if not _could_be_batched(operations):
            continue
        samples = evidence.samples_of(operations, track)
        forward_s, calls = total(samples), sum(each.row["calls"] for each in operations)
        backward_s = sum(each.backward_s for each in operations) / track.traces.operators_share(labels.BACKWARD)
        if not any(each.backward_s for each in track.traces.operations) and any(
            each.row["builds_graph"] for each in operations
        ):
            backward_s = min(track.timeline.total("backward"), _USUAL_BACKWARD * forward_s)  # it was not traced
        slowest, lines = max(operations, key=lambda each: each.seconds), slowest_lines(operations)
        yield Claim(
            "element-loop",
            MODEL,
            "A Python loop works on one element or sample at a time, making many tiny tensor operations.",
            "Replace the loop with operations on the whole batch, such as x.sum() for sum(x).",
            0.93 * (forward_s + backward_s),
            [
                f"It took {seconds(forward_s)}, with {calls:,} operations or more in each step.",
                *[f"Their backward pass adds about {seconds(backward_s)}."] * (backward_s > 0),
            ],
            [*lines[:1], *evidence.loops_around(slowest.frames, track)[-1:], *lines[1:]],
            took_s=forward_s + backward_s,
            covers=samples + (backward_samples(track) if backward_s > track.timeline.total("backward") / 2 else []),
            least_s=_NOTABLE_SHARE * track.reference_s,
        )


def _iterates_a_tensor(line: Location, track: Track) -> bool:
    """Return whether a line loops over a tensor out of sight, as Python's own `sum` and `max` do."""
    operations = track.traces.beneath(line)
    return any(each.name == "unbind" for each in operations) and any(each.row["builds_graph"] for each in operations)


def _could_be_batched(operations: list[Operation]) -> bool:
    calls = sum(each.row["calls"] for each in operations)
    chained = sum(each.row["calls"] for each in operations if each.row["chain"] > max(4, each.row["calls"] / 3))
    computing = sum(each.row["calls"] for each in operations if each.use != Use.VIEW)
    # An agent's actions go through Python to its next observation, which is a chain that no tensor shows.
    acts = any(each.row["flops"] and each.row["weights"] for each in operations) and any(
        each.use == Use.READ for each in operations
    )
    over_weights = sum(each.row["calls"] for each in operations if each.row["weights"] and not each.row["flops"])
    is_tiny = sum(each.row["seconds"] for each in operations) < _TINY_S * calls
    return is_tiny and not acts and chained <= 0.2 * computing and over_weights <= 0.2 * calls
