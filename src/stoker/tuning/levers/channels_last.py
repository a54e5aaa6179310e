"""Keeps the weights of convolutions in channels-last layout. Their results then have that layout too."""

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


# These read the model's code or memory, and need it as the script made it.
_EXPORTERS = [("torch.jit", "trace"), ("torch.jit", "script"), ("torch.export", "export"), ("torch.onnx", "export")]


class _ChannelsLast(Lever):
    changes_draws = True  # dropout draws in the order of memory

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        modules = evidence.track.traces.modules
        if not evidence.model.get("convolutions") or (modules and not any("2d" in row["type"] for row in modules)):
            return
        if evidence.model.get("channels_last"):
            return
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
        patches.when_imported("torch", functools.partial(_Layout, patches))
        patches.when_imported("safetensors.torch", functools.partial(_save_contiguous, patches))


class _Layout:
    """Converts as an optimizer is made, since initialising a converted weight would give it other random values.

    It converts back for good where the script needs the usual layout.
    """

    def __init__(self, patches: Patches, torch: Any) -> None:
        self._torch, self._view, self._in_use = torch, torch.Tensor.view, Patches(patches.fail)
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_converted = False
        for kind in (torch.nn.Conv2d, torch.nn.ConvTranspose2d):
            for method in ("__init__", "__setstate__"):  # the latter makes copies
                patches.around(kind, method, lambda args, _: self._layers.add(args[0]), lambda *_: None)
        self._in_use.around(torch.optim.Optimizer, "__init__", self._convert, lambda *_: None)
        for module, name in _EXPORTERS:
            patches.when_imported(module, functools.partial(self._convert_back_for, patches, name))

    def _tensors(self) -> list[Any]:
        weights = (layer._parameters.get("weight") for layer in list(self._layers))
        plain = [each for each in weights if type(each) is self._torch.nn.Parameter and each.dim() == 4]
        return plain + [each.grad for each in plain if each.grad is not None]

    def _convert(self, *_: Any) -> None:
        for tensor in self._tensors():
            tensor.data = tensor.data.to(memory_format=self._torch.channels_last)
        if not self._has_converted:
            self._has_converted = True
            self._in_use.replace(self._torch.Tensor, "view", lambda *args, **kwargs: self._any_view(*args, **kwargs))

    def _convert_back_for(self, patches: Patches, name: str, module: Any) -> None:
        def before(args: Any, _: Any) -> None:
            if self._has_converted and args and isinstance(args[0], self._torch.nn.Module):
                self._convert_back(f"{module.__name__}.{name}")

        patches.around(module, name, before, lambda *_: None)

    def _convert_back(self, reason: str) -> None:
        print(f"stoker: channels_last is undone from here on, for {reason}.", file=sys.stderr)
        self._has_converted = False
        self._in_use.undo()
        for tensor in self._tensors():
            tensor.data = tensor.data.contiguous()

    def _any_view(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Lay a tensor out as the script expects, in place, so that a write through the view still reaches it."""
        try:
            return self._view(tensor, *args, **kwargs)
        except RuntimeError:
            if tensor.dim() != 4 or not tensor.is_contiguous(memory_format=self._torch.channels_last):
                raise
            owners = (each for each in self._tensors() if each.data_ptr() == tensor.data_ptr())
            if (owner := next((each for each in owners if each.shape == tensor.shape), None)) is not None:
                self._convert_back("a view of a weight or its gradient")
            elif tensor._base is not None:
                raise
        tensor.data = (tensor if owner is None else owner).data.contiguous()
        return self._view(tensor, *args, **kwargs)


def _save_contiguous(patches: Patches, module: Any) -> None:
    """safetensors refuses any other layout, which would show only at the end of a run."""
    save = module.save_file

    @functools.wraps(save)
    def save_file(tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return save({name: each.contiguous() for name, each in tensors.items()}, *args, **kwargs)

    patches.replace(module, "save_file", save_file)


LEVER = _ChannelsLast()
