"""Makes glibc's allocator keep freed memory, so that a step's large tensors are not mapped anew, page by page."""

import platform
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence

_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
_LEAST_SHARE, _LEAST_FAULTS_PER_S = 0.03, 5000


class _Allocator(Lever):
    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if platform.libc_ver()[0] != "glibc":
            return
        track = evidence.track
        span = track.timeline.loop_start, track.timeline.loop_end
        workers = [each for loader in evidence.loaders for each in loader.worker_tracks]
        kernel_s, faults = (
            track.used_untraced(counter) + sum(each.used(counter, *span) for each in workers)
            for counter in ("system_s", "minor_faults")
        )
        if evidence.share_of(kernel_s) < _LEAST_SHARE or faults < _LEAST_FAULTS_PER_S * track.timeline.loop_s:
            raise Skip("page faults take little time")
        yield Proposal(True, evidence.share_of(kernel_s))

    def describe(self, value: Any) -> str:
        return "the allocator keeps freed memory"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        variables = " ".join(f"{name}={setting}" for name, setting in _VARIABLES.items())
        return [Edit(f"Run with `{variables}`. The peak memory may rise.")]

    def environment(self, value: Any) -> dict[str, str]:
        return _VARIABLES


LEVER = _Allocator()
