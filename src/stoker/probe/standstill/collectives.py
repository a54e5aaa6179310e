"""Counts the collectives that this rank has entered, and remembers the one that it is in."""

import sys
from collections import Counter
from types import FrameType
from typing import Any

from stoker.probe.standstill.threads import described, users_frame

_MOST_SITES = 200


class Collectives:
    """What other ranks' counts are compared with, to tell who has not entered a collective."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}  # by name: its `ranks`, and how many collectives were `entered`
        self._sites: Counter[tuple[str, str, int]] = Counter()
        self._latest: tuple[str, str, int | None, tuple[str, str, int]] | None = None
        self._failed_at: list[list[Any]] | None = None
        self._is_inside = False

    def enter(self, name: str, group: Any, peer: int | None = None) -> bool:
        """Count a call on a process group, or with one `peer`. Return False inside another, of which it is a part."""
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        group = c10d.GroupMember.WORLD if group is None else group
        ranks = c10d._world.pg_group_ranks.get(group) if isinstance(group, c10d.ProcessGroup) else None
        if self._is_inside or ranks is None:
            return False
        key = str(c10d._world.pg_names.get(group))
        if key not in self.groups:
            self.groups[key] = {"ranks": sorted(ranks), "entered": 0}
        self.groups[key]["entered"] += name not in ("send", "recv")
        frame = users_frame(sys._getframe(1))
        site = (name, frame.f_code.co_filename, frame.f_lineno) if frame else (name, "", 0)
        if site in self._sites or len(self._sites) < _MOST_SITES:
            self._sites[site] += 1
        self._latest, self._is_inside, self._failed_at = (name, key, peer, site), True, None
        return True

    def leave(self, failed_in: FrameType | None = None) -> None:
        """End the call that was entered. `failed_in` is its caller, if it raised."""
        self._is_inside, self._failed_at = False, failed_in and described(failed_in)

    def state(self) -> dict[str, Any] | None:
        """Return the counts and the latest call as plain values, or None if there was none."""
        if self._latest is None:
            return None
        name, group, peer, site = self._latest
        return {
            "groups": {key: dict(each) for key, each in list(self.groups.items())},
            "sites": [[*each, count] for each, count in list(self._sites.items())],
            "latest": {"name": name, "group": group, "peer": peer, "site": list(site)},
            "inside": self._is_inside,
            "failed_at": self._failed_at,
        }
