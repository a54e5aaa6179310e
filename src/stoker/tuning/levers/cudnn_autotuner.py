"""Has cuDNN time its algorithms for each shape of convolution, and use the fastest."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Autotuner(Lever):
    rounding = 2e-3
    setup_s = 60.0

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        facts = evidence.track.facts
        if not evidence.on_gpu or not evidence.model["convolutions"] or facts.get("cudnn_benchmark"):
            return
        if facts.get("deterministic") or evidence.line(r"cudnn\.benchmark"):
            raise Skip("the script chooses how cuDNN picks its algorithms")
        if any(each.totals["shapes"] > 3 for each in evidence.loaders):
            raise Skip("the batches vary in shape, and each shape would be tuned")
        yield Proposal(True, evidence.operators_share("conv") / 4)

    def describe(self, value: Any) -> str:
        return "cuDNN's autotuner"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        return [Edit("Set `torch.backends.cudnn.benchmark = True` at the start.")]

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("torch", lambda torch: setattr(torch.backends.cudnn, "benchmark", True))


LEVER = _Autotuner()
