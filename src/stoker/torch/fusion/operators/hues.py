"""v2's change of hue on a tensor, which is most of the cost of `RandomPhotometricDistort` and `ColorJitter` there."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.torch.fusion.deferred import Pixels
from stoker.torch.fusion.lookup import plain_bytes
from stoker.torch.fusion.operators.plans import Operator, Plan, plans_in_v2

_V2 = "torchvision.transforms.v2.functional._color"


def _try(kernels: Any, pixels: Pixels, _: Any) -> Iterator[tuple[Any, Any]]:
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    for factor in (0.0, -0.037, 0.41):
        theirs = sys.modules[_V2].adjust_hue_image(torch.from_numpy(planes), factor)
        yield kernels.turn_hue_as_torch(planes, factor), theirs.numpy()


_HUE = Operator("hue of tensors", "hues", _try)


@plans_in_v2(_V2, "adjust_hue_image")
def _adjust_hue(image: Any, hue_factor: Any) -> Plan | None:
    tensor = plain_bytes(image)
    if tensor is None or len(tensor) != 3 or min(tensor.shape) < 2:
        return None
    if not (isinstance(hue_factor, int | float) and abs(hue_factor) <= 0.5):
        return None

    def work(kernels: Any) -> Any:
        out = torch.from_numpy(kernels.turn_hue_as_torch(tensor.contiguous().numpy(), float(hue_factor)))
        return out if type(image) is torch.Tensor else out.as_subclass(type(image))

    return Plan(_HUE, work)
