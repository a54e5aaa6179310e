"""Pins a DataLoader's batches, and copies tensors to the GPU without waiting for it."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Copies(Lever):
    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if not evidence.on_gpu:
            return
        loaders = [each for each in evidence.loaders if each.is_torch]
        if evidence.line("non_blocking=True") and all(each.site["pin_memory"] for each in loaders):
            return
        operations = evidence.track.traces.operations
        if operations and not loaders and not any(each.row["to_device"] for each in operations):
            raise Skip("the loop copies nothing to the GPU")
        yield Proposal(True, evidence.share("other"))

    def describe(self, value: Any) -> str:
        return "pinned, non-blocking copies"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        unpinned = [each for each in evidence.loaders if each.is_torch and not each.site["pin_memory"]]
        edits = [
            Edit(f"Pass `{each.argument('pin_memory')}=True`.", next(iter(each.made_at("pin_memory")), None))
            for each in unpinned
        ]
        copies = [each.lines[0] for each in evidence.track.traces.operations if each.row["to_device"] and each.lines]
        text = "Pass `non_blocking=True` where a batch is copied to the GPU."
        return edits + ([Edit(text, line) for line in list(dict.fromkeys(copies))[:3]] or [Edit(text)])

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("torch", functools.partial(_install, patches))


def _install(patches: Patches, torch: Any) -> None:
    to, cuda = torch.Tensor.to, torch.Tensor.cuda

    def need_not_wait(tensor: Any) -> bool:
        """Pageable memory is staged before the call returns. A pinned tensor that has been written to is a buffer."""
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
            return False
        return not tensor.is_pinned() or (not tensor.is_inference() and tensor._version == 0)

    def is_gpu(device: Any) -> bool:
        return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))

    def copy_to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 1 and is_gpu(args[0] if args else kwargs.get("device")) and need_not_wait(tensor):
            kwargs["non_blocking"] = True
        return to(tensor, *args, **kwargs)

    def copy_to_gpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 1 and need_not_wait(tensor):
            kwargs["non_blocking"] = True
        return cuda(tensor, *args, **kwargs)

    patches.replace(torch.Tensor, "to", copy_to)
    patches.replace(torch.Tensor, "cuda", copy_to_gpu)
    loader = torch.utils.data.dataloader.DataLoader
    patches.around(loader, "__init__", lambda args, _: args[0], lambda made, _: setattr(made, "pin_memory", True))


LEVER = _Copies()
