"""Works out which collective a rank waits in, and which ranks have not entered it."""

from itertools import takewhile
from typing import NamedTuple

from stoker.host import processes
from stoker.record.snapshots import Call, ProcessState

_NAMES = {"backward": "DDP's gradient exchange", "__init__": "DDP's set-up", "forward": "DDP's broadcast"}
_DDP, _C10D = "torch/nn/parallel/distributed.py", "torch/distributed/distributed_c10d.py"
_POINT_TO_POINT = "send", "recv"
_PICKLING = "_object_to_tensor", "_tensor_to_object"  # before and after the exchange, in a collective of objects


class Collective(NamedTuple):
    """A call that returns only once other ranks have made theirs."""

    name: str
    ranks: list[int]  # those that it needs
    group: str | None = None  # None unless the probe counted it
    site: tuple[str, str, int] | None = None  # the function, and the user's file and line
    has_returned: bool = False  # it only queued the work, so that the rank waits further on
    needs_only_one: bool = False  # of its ranks, as a `recv` from any source does

    @property
    def title(self) -> str:
        return _NAMES.get(self.name, self.name)


def collective_of(state: ProcessState, ranks: dict[int, ProcessState]) -> Collective | None:
    """Return the collective that a rank waits in or has failed in, or None."""
    if state.threads and any(c.function in _PICKLING and c.file.endswith(_C10D) for c in state.threads[0].frames):
        return None
    if known := state.collectives:
        latest = known["latest"]
        group, name = latest["group"], latest["name"]
        members = known["groups"][group]["ranks"] if latest["peer"] is None else [latest["peer"]]
        counted = Collective(name, members, group, tuple(latest["site"]), needs_only_one=name == "recv")
        if known["failed_at"] or (known["inside"] and state.state == "alive"):
            return counted
    if state.state != "alive" or not state.threads:
        return None
    thread = state.threads[0]
    if name := _called(thread.frames):
        return Collective(name, list(range(state.world_size)))
    # NCCL's collectives, and those with `async_op`, return at once. Their rank waits when it needs the result.
    if known and state.native and thread.waits_in in ("", processes.LOCK) and _on_device_or_handle(thread.frames):
        behind = (ranks[rank].entered.get(group, 0) < state.entered.get(group, 0) for rank in members if rank in ranks)
        return counted._replace(has_returned=True) if any(behind) else None
    return None


def _called(frames: list[Call]) -> str | None:
    """Return the function of torch's that a stack waits in, for the collectives that the probe does not count."""
    if not frames or not frames[-1].file.endswith((_DDP, _C10D, "torch/distributed/utils.py", "/rendezvous.py")):
        return None
    library = list(takewhile(lambda call: not call.is_users, reversed(frames)))
    return next((call.function for call in reversed(library) if call.file.endswith((_DDP, _C10D))), None)


def _on_device_or_handle(frames: list[Call]) -> bool:
    """Return whether a native call can be a wait for a result: it was made by the user's code or by torch."""
    return bool(frames) and (frames[-1].is_users or "/torch/" in frames[-1].file)


def absent_from(state: ProcessState, own: Collective, ranks: dict[int, ProcessState]) -> list[int]:
    """Return the ranks that have not entered a collective or, failing those, the ones that have no record."""
    others = [rank for rank in own.ranks if rank != state.rank]
    absent = [rank for rank in others if rank in ranks and not _has_entered(ranks[rank], state, own, ranks)]
    return absent or [rank for rank in others if rank not in ranks]


def _has_entered(other: ProcessState, state: ProcessState, own: Collective, ranks: dict[int, ProcessState]) -> bool:
    theirs = collective_of(other, ranks)
    if own.name in _POINT_TO_POINT:
        return theirs is not None and {theirs.name, own.name} == {*_POINT_TO_POINT} and state.rank in theirs.ranks
    lead = other.entered.get(own.group or "", 0) - state.entered.get(own.group or "", 0)
    if own.has_returned:
        return lead >= 0
    return theirs is not None and theirs.name == own.name and theirs.group == own.group and lead == 0


def calls_of(state: ProcessState, own: Collective) -> int:
    """Return how often a rank has made the collective on that line."""
    sites = state.collectives["sites"] if state.collectives else ()
    return next((count for *site, count in sites if tuple(site) == own.site), 0)
