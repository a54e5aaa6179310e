"""Takes the objects that exist when training begins out of the garbage collector's sight."""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Freeze(Lever):
    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        collections = evidence.track.timeline.in_phase("gc").sum()  # one or two follow the imports in any script
        if evidence.is_torch and collections > 2 and (share := evidence.share("gc")) > 0.04:
            yield Proposal(True, share)

    def describe(self, value: Any) -> str:
        return "gc.freeze() before the loop"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        text = "Call `gc.freeze()` once, before the optimizer is made. Cycles among older objects are then never freed."
        return [Edit(text, evidence.optimizer_line)]

    def apply(self, value: Any, patches: Patches) -> None:
        def install(torch: Any) -> None:
            def freeze(*_: Any) -> None:
                if not frozen:  # a later optimizer may belong to a later model, and this one must then be freed
                    frozen.append(True)
                    gc.collect()
                    gc.freeze()

            frozen: list[bool] = []
            patches.around(torch.optim.Optimizer, "__init__", lambda *_: True, freeze)

        patches.when_imported("torch", install)


LEVER = _Freeze()
