"""`speedscope.json`: the call trees, in the file format of speedscope."""

from typing import Any

from stoker.diagnose.timing.timeline import PHASES
from stoker.report.calls.call_tree import Call, CallTree
from stoker.report.wording import PHASE_NAMES

_MOST_NODES, _LEAST_NODES = 30_000, 200  # in all, and of each tree


def speedscope_of(trees: list[CallTree], name: str) -> dict[str, Any]:
    """Return a profile for each tree. Equal stacks are one weighted sample, and the outermost frame is the phase."""
    numbers: dict[Call, int] = {}
    profiles = [_profile(tree, max(_MOST_NODES // len(trees), _LEAST_NODES), numbers) for tree in trees]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "stoker",
        "name": name,
        "shared": {"frames": [_frame(call) for call in numbers]},
        "profiles": profiles,
    }


def _profile(tree: CallTree, most: int, numbers: dict[Call, int]) -> dict[str, Any]:
    stacks: dict[int, list[int]] = {-1: []}
    samples = []
    for index, row in enumerate(tree.rows(most)):
        stacks[index] = [*stacks[row.parent], numbers.setdefault(row.call, len(numbers))]
        for phase, spent in row.own.items():
            top = numbers.setdefault(Call(f"[{PHASE_NAMES.get(phase, phase)}]"), len(numbers))
            samples.append((PHASES.index(phase) if phase in PHASES else 0, [top, *stacks[index]], round(spent, 6)))
    samples.sort()
    weights = [spent for _, _, spent in samples]
    return {
        "type": "sampled",
        "name": tree.name,
        "unit": "seconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [stack for _, stack, _ in samples],
        "weights": weights,
    }


def _frame(call: Call) -> dict[str, Any]:
    # Speedscope draws only the name, which has to tell a function's lines apart.
    name = f"{call.name} ({call.file.rpartition('/')[2]}:{call.line})" if call.line else call.name
    return {"name": name} | ({"file": call.file} if call.file else {}) | ({"line": call.line} if call.line else {})
