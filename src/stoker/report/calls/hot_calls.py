"""The loop's time by line and phase, with the library call beneath each."""

import sys
from collections import defaultdict
from typing import NamedTuple

from stoker.diagnose.findings import Location
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity
from stoker.record import labels
from stoker.report.calls.call_tree import Call, call_of

_OUTSIDE_THE_LOOP = "startup", "shutdown"


class HotCall(NamedTuple):
    """A line's time in one phase of the loop, and the library call beneath it that holds most of that."""

    lines: tuple[Location, ...]  # one, or none if no code of the user's was on the stack
    phase: str
    seconds: float
    call: str


def hot_calls(track: Track) -> list[HotCall]:
    """Return the loop's time by line and phase, largest first and without imports."""
    groups: dict[tuple[tuple[Location, ...], str], list[Activity]] = defaultdict(list)
    for activity in track.activities:
        site = activity.call_site
        if activity.kind != labels.THREAD and activity.phase not in _OUTSIDE_THE_LOOP and not site.importing:
            groups[site.lines[:1], activity.phase].append(activity)
    found = [HotCall(*key, sum(a.host_s for a in group), _main_call(group)) for key, group in groups.items()]
    return sorted(found, key=lambda hot: -hot.seconds)


def _main_call(activities: list[Activity]) -> str:
    """Return the deepest call that holds most of a line's time, or "". A package's public functions come first."""
    seconds: dict[Call, float] = defaultdict(float)
    depths: dict[Call, int] = {}
    for activity in activities:
        site = activity.call_site
        calls = [call for frame in site.beneath if (call := call_of(frame))] + [Call(site.native)] * bool(site.native)
        for depth, call in enumerate(dict.fromkeys(calls)):
            seconds[call] += activity.host_s
            depths.setdefault(call, depth)
    least = 0.6 * sum(activity.host_s for activity in activities)

    def preference(call: Call) -> tuple[bool, bool, int]:
        is_standard = call.module.partition(".")[0] in sys.stdlib_module_names
        return not is_standard, not call.name.rpartition(".")[2].startswith("_"), depths[call]

    name, module, *_ = max((call for call in seconds if seconds[call] >= least), key=preference, default=Call(""))
    # A method's class says enough of where it is.
    return ".".join(filter(None, [module.partition(".")[0] if "." in name else module, name]))
