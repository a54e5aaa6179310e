"""Merges sampled stacks into call trees: one for each rank, and one for each loader's workers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.timing.activities import Activity
from stoker.record import labels
from stoker.record.types import Frame

# Library functions that only pass a call on.
_WRAPPERS = {"_call_impl", "_wrapped_call_impl", "decorate_context", "decorate_autocast", "error_handler", "_use_grad"}
_WRAPPING_CLOSURES = "wrap", "inner", "decorat", "new_f", "<lambda>"
_WRAPPING_MODULES = "importlib", "_frozen_importlib", "runpy", "contextlib", "functools", "multiprocessing.popen_"
_DEEPEST_IMPORT = 2


class Call(NamedTuple):
    """A function on a stack. The user's have a line; a library's are the same call on every line."""

    name: str
    module: str = ""
    file: str = ""
    line: int = 0


SMALLER_CALLS = Call("(smaller calls)")


@dataclass(eq=False)
class Node:
    """A call, reached by one path, and its seconds by phase: `own` without its callees', and `total` with them."""

    call: Call
    parent: "Node | None" = None
    children: dict[Call, "Node"] = field(default_factory=dict)
    own: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    total: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class Row(NamedTuple):
    """A node of a flattened tree. `parent` is the index of an earlier row, or -1 at the top."""

    parent: int
    call: Call
    own: dict[str, float]


class CallTree:
    """The host's time for some activities, by call path. `phase` replaces their own, for work beside the loop."""

    def __init__(self, name: str, activities: Iterable[Activity], phase: str | None = None) -> None:
        self.name, self.root = name, Node(Call(name))
        self._nodes: list[Node] = []  # each after its parent
        for activity in activities:
            if calls := calls_of(activity):
                self._add(calls, phase or activity.phase, activity.host_s)

    def _add(self, calls: list[Call], phase: str, spent: float) -> None:
        node = self.root
        node.total[phase] += spent
        for call in calls:
            if call not in node.children:
                node.children[call] = Node(call, node)
                self._nodes.append(node.children[call])
            node = node.children[call]
            node.total[phase] += spent
        node.own[phase] += spent

    def rows(self, most: int) -> list[Row]:
        """Return the `most` largest nodes. The time of the rest stays beneath their callers, as `SMALLER_CALLS`."""
        # A node is judged within its phase, so that a long start-up cannot crowd the loop out.
        least = 0.02 * sum(self.root.total.values())
        wholes = {phase: max(spent, least, 1e-9) for phase, spent in self.root.total.items()}
        ranked = sorted(self._nodes, key=lambda node: -max(s / wholes[phase] for phase, s in node.total.items()))
        index = {self.root: -1} | {node: number for number, node in enumerate(ranked[:most])}
        rows = [Row(index[node.parent or self.root], node.call, node.own) for node in ranked[:most]]
        dropped: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for node in ranked[most:]:
            if node.parent in index:
                for phase, spent in node.total.items():
                    dropped[index[node.parent]][phase] += spent
        return rows + [Row(parent, SMALLER_CALLS, own) for parent, own in dropped.items()]


def call_trees_of(run: ProfiledRun) -> list[CallTree]:
    """Return the trees that have samples: each rank's, then those of its loaders' workers and its other threads."""
    return [tree for track in run.ranks for tree in _trees_of(track) if tree.root.children]


def _trees_of(track: Track) -> Iterator[CallTree]:
    rank = f"rank {track.rank}" if len(track.run.ranks) > 1 else ""
    prefix = f"{rank}: " if rank else ""
    yield CallTree(rank or "main thread", track.sampled(lambda activity: activity.kind != labels.THREAD))
    loaders = [loader for loader in loaders_of(track) if loader.workers]
    for loader in loaders:
        use = "evaluation" if loader.evaluates else "training"
        yield CallTree(f"{prefix}workers of {use} loader {loader.number + 1}", loader.work, labels.FETCH)
    if not any(activity.kind == labels.THREAD for loader in loaders for activity in loader.work):
        threads = track.sampled(lambda activity: activity.kind == labels.THREAD)
        yield CallTree(f"{prefix}other threads", threads, labels.THREAD)


def calls_of(activity: Activity) -> list[Call]:
    """Return an activity's stack, outermost first, without wrappers and the machinery of imports."""
    site, frames = activity.call_site, activity.frames
    above = frames[: len(frames) - len(site.beneath)]
    calls = [call for frame in above if (call := call_of(frame))]
    if site.lines and calls:  # an operator's time is sampled on a later line than its own
        calls[-1] = calls[-1]._replace(line=site.lines[0].line)
    beneath = site.beneath
    start = next((n for n, frame in enumerate(beneath) if frame.file.startswith("<frozen importlib")), len(beneath))
    calls += [call for frame in beneath[:start] if (call := call_of(frame))]
    if start < len(beneath):
        modules = [frame.module for frame in beneath[start:] if frame.function == "<module>"][:_DEEPEST_IMPORT]
        calls += [Call(f"import {module}") for module in modules] or [Call("import")]
    return calls + [Call(site.native)] * bool(site.native)


@lru_cache(maxsize=20_000)
def call_of(frame: Frame) -> Call | None:
    """Return a frame as a call, or None if it only passes a call on."""
    name = frame.function.replace(".<locals>", "")
    if frame.is_users:
        return Call(name, "", frame.file, frame.line)
    last = name.rpartition(".")[2]
    is_wrapper = "<locals>" in frame.function and any(word in last for word in _WRAPPING_CLOSURES)
    if is_wrapper or last in _WRAPPERS or frame.module.startswith(_WRAPPING_MODULES):
        return None
    return Call(name, frame.module, frame.file)
