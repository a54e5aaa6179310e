"""torchvision's resizing of masks, which takes the nearest pixel: first along the rows, and then whole rows."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.substitutes import substitute
from stoker.torch.fusion.tensors import same_layouts

_NEAREST = {"mode": "nearest", "align_corners": None, "antialias": False}
_LEAST_PIXELS, _LONGEST = 128 * 128, 1 << 24  # the second is the last whole number that float32 is sure to hold
_check = Check("resizing of masks", same_layouts)


@functools.lru_cache(maxsize=256)
def _sources(length: int, outputs: int) -> Any:
    """Return the index that each output is taken from, by torch's own rounding."""
    ramp = torch.arange(length, dtype=torch.float32, device="cpu").view(1, 1, 1, -1)
    return torch.nn.functional.interpolate(ramp, size=[1, outputs], mode="nearest").view(-1).long().numpy()


def _resized(masks: torch.Tensor, height: int, width: int, layout: torch.memory_format) -> torch.Tensor:
    out = torch.empty((*masks.shape[:2], height, width), dtype=masks.dtype, device="cpu", memory_format=layout)
    rows, columns = _sources(masks.shape[2], height), _sources(masks.shape[3], width)
    for mask, plane in zip(masks.numpy()[0], out.numpy()[0], strict=True):
        if height < len(mask):
            mask.take(rows, 0).take(columns, 1, plane, "clip")
        else:
            mask.take(columns, 1).take(rows, 0, plane, "clip")
    return out


def _is_worth_it(masks: Any, size: Any) -> bool:
    if type(masks) is not torch.Tensor or masks.dtype != torch.uint8 or not masks.is_cpu or masks.ndim != 4:
        return False
    if type(size) is not list or len(size) != 2 or not all(type(side) is int and side > 1 for side in size):
        return False
    fits = len(masks) == 1 and masks.stride(3) == 1 and 0 < min(masks.shape) <= max(masks.shape) < _LONGEST
    return fits and size[0] * size[1] >= _LEAST_PIXELS


@substitute("torchvision.transforms.v2.functional._geometry", "interpolate")
def _interpolate(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def interpolate(masks: Any, *arguments: Any, **named: Any) -> Any:
        as_written = functools.partial(original, masks, *arguments, **named)
        current, size = fetch.current(), named.get("size", [])
        if current is None or arguments or named != {"size": size, **_NEAREST} or not _is_worth_it(masks, size):
            return as_written()
        has_channels_last = original(masks, size=[2, 2], **_NEAREST).stride(1) == 1
        if has_channels_last and masks.shape[1] > 1:
            return as_written()
        layout = torch.channels_last if has_channels_last else torch.contiguous_format
        return _check.run(lambda: _resized(masks, size[0], size[1], layout), as_written)

    return interpolate
