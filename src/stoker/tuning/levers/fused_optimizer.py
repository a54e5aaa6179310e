"""Makes an optimizer update all its weights in one call."""

import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence

# Each optimizer's quickest form. On a GPU, `foreach` is the default already. Fused SGD fails if a layer is unfrozen.
_FUSED, _FOREACH = ("Adam", "AdamW"), ("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


class _FusedOptimizer(Lever):
    if_it_crashes = "It needs dense gradients, and weights that are on their device."

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        optimizer = evidence.track.facts.get("optimizer", {})
        name = optimizer.get("name")
        option = "fused" if name in _FUSED else "foreach" if name in _FOREACH and not evidence.on_gpu else None
        if option not in optimizer or optimizer[option]:
            return
        on_device = evidence.share_of(sum(row["optimizer_s"] for row in evidence.track.traces.operators))
        if (share := max(evidence.share("optimizer"), on_device)) < 0.05:
            raise Skip(f"the optimizer takes {share:.1%} of the loop")
        yield Proposal({"optimizer": name, "option": option}, share)

    def describe(self, value: Any) -> str:
        return f"{value['optimizer']} with {value['option']}=True"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        return [Edit(f"Pass `{value['option']}=True` to `{value['optimizer']}`.", evidence.optimizer_line)]

    def apply(self, value: Any, patches: Patches) -> None:
        def install(torch: Any) -> None:
            kind = getattr(torch.optim, value["optimizer"])
            initialise, options = kind.__init__, {"foreach": None, value["option"]: True}

            @functools.wraps(initialise)
            def with_option(*args: Any, **kwargs: Any) -> None:
                call = inspect.signature(initialise).bind(*args, **kwargs)
                is_plain = type(args[0]) is kind and not call.arguments.get("differentiable")
                call.arguments |= options if is_plain else {}
                initialise(*call.args, **call.kwargs)
                if is_plain:
                    args[0].register_load_state_dict_pre_hook(keep_option)
                if is_plain and options.get("fused"):
                    args[0].register_step_pre_hook(match_layouts)

            def keep_option(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
                return saved | {"param_groups": [group | options for group in saved["param_groups"]]}

            def match_layouts(optimizer: Any, *_: Any) -> None:
                """A fused update goes through a weight, its gradient and its moments in the order of their memory."""
                for weight in (each for group in optimizer.param_groups for each in group["params"]):
                    if weight.dim() > 1 and weight.grad is not None and not weight.grad.is_sparse:
                        strides, state = weight.stride(), optimizer.state.get(weight, {})
                        if weight.grad.stride() != strides:
                            weight.grad = torch.empty_like(weight).copy_(weight.grad)
                        if state and state["exp_avg"].stride() != strides:
                            for name in state.keys() - {"step"}:
                                state[name] = torch.empty_like(weight).copy_(state[name])

            patches.replace(kind, "__init__", with_option)

        patches.when_imported("torch", install)


LEVER = _FusedOptimizer()
