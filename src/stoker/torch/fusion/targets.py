"""A sample of torchvision's v2 that holds masks, boxes or keypoints beside its image.

The image takes the fused steps alone. The library takes the rest through the same steps, with the same draws and a
stand-in for the image, so the targets keep all of its conventions.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.pillow import is_image
from stoker.torch.fusion.tensors import Undecoded


def _is_marked_as_image(value: Any) -> bool:
    """Whether v2 transforms it as an image wherever it stands. Of plain tensors, it takes only the first for one."""
    kinds = sys.modules["torchvision.tv_tensors"]
    kind = value.kind if type(value) is Undecoded else type(value)
    return is_image(value) or issubclass(kind, kinds.Image | kinds.Video)


def image_in(sample: Any) -> Any:
    """Return the sample's image, or None unless it has only one, and that comes before every other tensor.

    An array counts as a tensor, since `ToTensor` and `ToImage` make it one.
    """
    kinds = torch.Tensor, np.ndarray, Undecoded
    leaves = [each for each in tree_flatten(sample)[0] if isinstance(each, kinds) or is_image(each)]
    is_alone = not any(type(each) is Undecoded or _is_marked_as_image(each) for each in leaves[1:])
    return leaves[0] if leaves and is_alone else None


def blank_like(image: Any) -> torch.Tensor:
    """Return an image of the same size with no channels, on which torchvision's geometry costs nothing."""
    blank = torch.empty((0, image.height, image.width), dtype=torch.uint8)
    return blank.as_subclass(image.kind) if type(image) is Undecoded else blank


def run_apart(
    sample: Any,
    image: Any,
    on_image: Callable[[], Any],
    stand_in: Any,
    as_written: Callable[[Any], Any],
    owner: FusedFetch,
) -> Any:
    """Return the sample after steps whose draws depend on nothing but the image's size."""
    leaves, layout = tree_flatten(sample)
    place, before = next(number for number, each in enumerate(leaves) if each is image), torch.get_rng_state()
    result, leaves[place] = on_image(), stand_in
    torch.set_rng_state(before)
    fallbacks, sample = owner.fallbacks, as_written(tree_unflatten(leaves, layout))
    owner.fallbacks, (leaves, layout) = fallbacks, tree_flatten(sample)  # the work on the stand-in is none
    leaves[place] = result
    return tree_unflatten(leaves, layout)


def are_v2(steps: Sequence[Any]) -> bool:
    """Whether all of the steps are v2's own, which alone know of targets."""
    return all(type(step).__module__.startswith("torchvision.transforms.v2.") for step in steps)
