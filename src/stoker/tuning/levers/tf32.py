"""Lets a GPU's float32 matrix products use its tensor cores, as its convolutions do by default."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Tf32(Lever):
    rounding = 2e-3

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        facts = evidence.track.facts
        if not evidence.on_gpu or facts.get("tf32") or facts.get("cuda_capability", 0) < 8:
            return
        if evidence.line("allow_tf32|float32_matmul_precision|fp32_precision"):
            raise Skip("the script chooses its precision")
        if evidence.model["dtype"] != "float32" or (share := evidence.operators_share("mm")) < 0.05:
            raise Skip("float32 matrix products take little time")
        yield Proposal(True, share)

    def describe(self, value: Any) -> str:
        return "TF32"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        return [Edit('Call `torch.set_float32_matmul_precision("high")` at the start.')]

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("torch", lambda torch: torch.set_float32_matmul_precision("high"))


LEVER = _Tf32()
