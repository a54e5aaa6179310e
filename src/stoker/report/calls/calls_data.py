"""The data of the page's flame graph and call tree, reduced to a bounded size."""

from typing import Any

from stoker.diagnose.findings import Location
from stoker.diagnose.run import ProfiledRun
from stoker.report.calls.call_tree import Call, CallTree

_MOST_TREES, _LEAD_NODES, _OTHER_NODES, _LONGEST_TEXT = 24, 1200, 2400, 120


def calls_data(run: ProfiledRun, trees: list[CallTree]) -> dict[str, Any]:
    """Return the distinct calls, and each tree as rows of a parent, a call's number and its own seconds by phase."""
    shown = trees[:_MOST_TREES]
    numbers: dict[Call, int] = {}

    def rows_of(tree: CallTree) -> list[Any]:
        most = _LEAD_NODES if tree is shown[0] else min(_LEAD_NODES, _OTHER_NODES // (len(shown) - 1))
        return [
            [parent, numbers.setdefault(call, len(numbers)), {phase: float(f"{s:.4g}") for phase, s in own.items()}]
            for parent, call, own in tree.rows(most)
        ]

    listed = [{"name": tree.name, "rows": rows_of(tree)} for tree in shown]
    return {"trees": listed, "calls": [_described(run, call) for call in numbers], "omitted": len(trees) - len(shown)}


def _described(run: ProfiledRun, call: Call) -> list[str]:
    """Return a call's name and its module, or for the user's own its name, its file and line, and the source."""
    if not call.line:
        return [call.name[:_LONGEST_TEXT], call.module[:_LONGEST_TEXT]]
    place = f"{run.record.shown_path(call.file)}:{call.line}"[-_LONGEST_TEXT:]
    return [call.name[:_LONGEST_TEXT], place, run.code.text(Location(call.file, call.line))[:_LONGEST_TEXT]]
