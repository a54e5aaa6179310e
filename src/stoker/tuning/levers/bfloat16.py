"""Runs the model under autocast to bfloat16, and gives the script its results in float32."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Bfloat16(Lever):
    changes_results = True

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if evidence.model.get("dtype") != "float32":
            return
        track = evidence.track
        if not (track.facts.get("cuda_capability", 0) >= 8 if evidence.on_gpu else track.run.machine.get("bf16")):
            raise Skip("this device has no instructions for it")
        if (share := evidence.operators_share("mm", "conv", "attention")) < 0.15:
            raise Skip(f"matrix products take {share:.0%} of the loop")
        yield Proposal({"models": evidence.model_names, "device": evidence.model["device"]}, share / 2)

    def describe(self, value: Any) -> str:
        return "bfloat16"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        text = (
            f'Call the model under `torch.autocast("{value["device"]}", torch.bfloat16)`, and `.float()` its results.'
        )
        return [Edit(text, next(iter(evidence.track.lines_of("model")), None))]

    def apply(self, value: Any, patches: Patches) -> None:
        def install(torch: Any) -> None:
            call, device, models = torch.nn.Module.__call__, value["device"], frozenset(value["models"])

            def widen(tensor: Any) -> Any:
                return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

            @functools.wraps(call)
            def under_autocast(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                if torch.is_autocast_enabled(device) or type(module).__name__ not in models:
                    return call(module, *args, **kwargs)
                with torch.autocast(device, torch.bfloat16):
                    result = call(module, *args, **kwargs)
                return torch.utils._pytree.tree_map_only(torch.Tensor, widen, result)

            patches.replace(torch.nn.Module, "__call__", under_autocast)

        patches.when_imported("torch", install)


LEVER = _Bfloat16()
