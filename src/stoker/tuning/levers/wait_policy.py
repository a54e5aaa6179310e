"""Makes OpenMP's idle threads sleep, where they would spin on cores that others need."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _WaitPolicy(Lever):
    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if not evidence.is_torch or evidence.on_gpu or evidence.threads < 2 or "OMP_WAIT_POLICY" in os.environ:
            return
        queued = evidence.share_of(evidence.track.used_in_loop("queued_s"))
        if queued < 0.1:
            raise Skip("training seldom waits for a core")
        yield Proposal(True, queued / 2)

    def describe(self, value: Any) -> str:
        return "idle threads sleep"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        return [Edit("Run with `OMP_WAIT_POLICY=PASSIVE`.")]

    def environment(self, value: Any) -> dict[str, str]:
        return {"OMP_WAIT_POLICY": "PASSIVE"}


LEVER = _WaitPolicy()
