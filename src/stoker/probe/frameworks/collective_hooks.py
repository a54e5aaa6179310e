"""Hooks on `torch.distributed`: each collective is timed, and counted so that a rank that skips one can be named."""

import functools
import sys
from typing import Any

from stoker.probe.patching import FAILED
from stoker.probe.standstill.pulse import Pulse
from stoker.probe.state import Probe
from stoker.probe.timeline import COMMUNICATION

_COLLECTIVES = [
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "send",
    "recv",
]
_PEERS = {"send": "dst", "recv": "src"}


def install(probe: Probe, pulse: Pulse) -> None:
    # Before `torch.distributed` copies these names, so that every table of torch's holds the same objects.
    probe.patches.when_imported("torch.distributed.distributed_c10d", functools.partial(_hook, probe, pulse))


def _hook(probe: Probe, pulse: Pulse, c10d: Any) -> None:
    def before(name: str, args: Any, kwargs: Any) -> Any:
        if not probe.on_timeline():
            return None
        group = next((each for each in args if isinstance(each, c10d.ProcessGroup)), kwargs.get("group"))
        peer = (args[1] if len(args) > 1 else kwargs.get(_PEERS[name])) if name in _PEERS else None
        return enter(pulse, name, group, peer), probe.timeline.enter(COMMUNICATION)

    def after(token: Any, result: Any) -> None:
        is_counted, previous = token
        if is_counted:
            leave(pulse, result)
        probe.leave(previous)

    for name in _COLLECTIVES:
        probe.patches.around_exported(c10d, "torch.distributed", name, functools.partial(before, name), after)
    probe.patches.around_exported(
        c10d, "torch.distributed", "init_process_group", lambda *_: True, lambda *_: pulse.look_around()
    )


def enter(pulse: Pulse, name: str, group: Any, peer: int | None = None) -> bool:
    """Count a collective, and return whether `leave` has to follow."""
    if not pulse.collectives.groups:
        pulse.look_around()
    return pulse.collectives.enter(name, group, peer)


def leave(pulse: Pulse, result: Any) -> None:
    """End the collective that was counted. torch raises a RuntimeError when a peer has gone or the time is up."""
    has_failed = result is FAILED and isinstance(sys.exception(), RuntimeError)
    pulse.collectives.leave(sys._getframe() if has_failed else None)
