"""Keeps the weights of convolutions in channels-last layout. Their results then have that layout too."""

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _ChannelsLast(Lever):
    rounding = 2e-3  # on a GPU, convolutions are in TF32, and other kernels round otherwise
    if_it_crashes = "Where `.view(` fails on a weight or its gradient, write `.reshape(`, and tune again."

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        modules = evidence.track.traces.modules
        if not evidence.model.get("convolutions") or (modules and not any("2d" in row["type"] for row in modules)):
            return
        if evidence.line("channels_last"):
            raise Skip("the script chooses its layout")
        if (share := evidence.operators_share("conv", "pool", "batch_norm")) < 0.1:
            raise Skip(f"convolutions take {share:.1%} of the loop")
        yield Proposal(True, share / 2)

    def describe(self, value: Any) -> str:
        return "channels_last"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        text = (
            "Call `model.to(memory_format=torch.channels_last)` before the optimizer is made. "
            "Where `.view(` then fails on a convolution's result, write `.reshape(`."
        )
        return [Edit(text, evidence.optimizer_line)]

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("torch", functools.partial(_convert_with_optimizer, patches))
        patches.when_imported("safetensors.torch", functools.partial(_save_contiguous, patches))


def _convert_with_optimizer(patches: Patches, torch: Any) -> None:
    """Convert when an optimizer is made. Initialising a converted weight would give it other random values."""
    layers: weakref.WeakSet[Any] = weakref.WeakSet()
    weights_shapes: set[Any] = set()
    view = torch.Tensor.view

    def convert(*_: Any) -> None:
        for layer in list(layers):
            weight = layer._parameters.get("weight")
            if type(weight) is torch.nn.Parameter and weight.dim() == 4 and weight.grad is None:
                weight.data = weight.data.to(memory_format=torch.channels_last)
                weights_shapes.add(weight.shape)
                layers.discard(layer)

    def view_of_any_layout(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Lay a result out as the script expects. A weight has aliases, which would miss a write through the view."""
        try:
            return view(tensor, *args, **kwargs)
        except RuntimeError:
            is_result = tensor.dim() == 4 and tensor._base is None and tensor.shape not in weights_shapes
            if not (is_result and tensor.is_contiguous(memory_format=torch.channels_last)):
                raise
        tensor.data = tensor.data.contiguous()
        return view(tensor, *args, **kwargs)

    def match_state(optimizer: Any, _: Any) -> None:
        """Give loaded moments their weights' layout. A fused optimizer goes through both in memory order."""
        for weight, state in optimizer.state.items():
            for name, each in state.items() if isinstance(state, dict) and torch.is_tensor(weight) else ():
                if torch.is_tensor(each) and each.dim() == 4 and each.shape == weight.shape:
                    state[name] = torch.empty_like(weight, dtype=each.dtype).copy_(each)

    patches.replace(torch.Tensor, "view", view_of_any_layout)
    for kind in (torch.nn.Conv2d, torch.nn.ConvTranspose2d):
        for method in ("__init__", "__setstate__"):  # the latter makes copies
            patches.around(kind, method, lambda args, _: layers.add(args[0]), lambda *_: None)
    patches.around(torch.optim.Optimizer, "__init__", convert, lambda *_: None)
    patches.around(torch.optim.Optimizer, "load_state_dict", lambda args, _: args[0], match_state)


def _save_contiguous(patches: Patches, module: Any) -> None:
    """safetensors refuses any other layout, which would show only at the end of a run."""
    save = module.save_file

    @functools.wraps(save)
    def save_file(tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return save({name: each.contiguous() for name, each in tensors.items()}, *args, **kwargs)

    patches.replace(module, "save_file", save_file)


LEVER = _ChannelsLast()
