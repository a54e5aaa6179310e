"""torchvision's `RandomResizedCrop` and `RandomHorizontalFlip`, classic and v2, with less of their Python.

The box is drawn before any pixels are needed, so the steps that turn an image into a tensor get only the crop.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from stoker.torch.fusion import fetch, tensors
from stoker.torch.fusion.checks import Check, same_arrays
from stoker.torch.fusion.draws import Box, Draws, checked
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.lookup import as_written, is_stock_transform, plain_bytes, same_tensors
from stoker.torch.fusion.pillow import CHANNELS, deferred_core, is_image
from stoker.torch.fusion.substitutes import is_unpatched
from stoker.torch.fusion.tensors import Undecoded

_CROP, _FLIP = "RandomResizedCrop", "RandomHorizontalFlip"
_TO_BYTES, _KEEPING_BYTES = {"ToImage", "PILToTensor"}, {"ToImage", "ToDtype"}
_FILTERS, _LEFT_RIGHT = {"bilinear": 2, "bicubic": 3}, 0  # Pillow's numbers
_METHODS = "forward", "get_params", "make_params", "transform"
_FUNCTIONS = "resized_crop", "crop", "resize", "pad", "hflip", "horizontal_flip", "vflip", "vertical_flip"


def _same(first: Any, second: Any) -> bool:
    if is_image(second):
        return same_arrays(first, second) and (first.mode, first.info) == (second.mode, second.info)
    return same_tensors(first, second)


_checks = {name: Check(name, _same) for name in (_CROP, _FLIP)}


def is_v2(step: Any) -> bool:
    """Whether one of torchvision's transforms is v2's."""
    return ".v2." in type(step).__module__


def _functional(step: Any) -> Any:
    return sys.modules[f"torchvision.transforms{'.v2' * is_v2(step)}.functional"]


def is_known(step: Any, name: str, owner: FusedFetch) -> bool:
    """Whether it is torchvision's step of this name, and the script has replaced nothing that it calls."""
    if not is_stock_transform(step, {name}) or not vars(step).keys().isdisjoint(_METHODS):
        return False
    if (kind := type(step)) not in owner.cache:
        parts = [getattr(kind, each, None) for each in _METHODS] + [
            vars(_functional(step)).get(each) for each in _FUNCTIONS
        ]
        owner.cache[kind] = all(map(is_unpatched, filter(None, parts)))
    return bool(owner.cache[kind])


def _is_fusable(step: Any, name: str, owner: FusedFetch) -> bool:
    return is_known(step, name, owner) and Draws.of(owner) is not None and not _checks[name].has_failed


def _filter(step: Any) -> int | None:
    """Return Pillow's filter for a crop, or None if the library must see to its settings."""
    mode, size = step.interpolation, step.size
    name = mode if type(mode) is str and is_v2(step) else getattr(mode, "value", None)  # v2 takes names
    is_size = type(size) in (tuple, list) and len(size) == 2 and type(size[0]) is type(size[1]) is int
    return _FILTERS.get(name) if is_size and step.antialias is not False else None  # type: ignore[arg-type]


def _keeps_bytes(step: Any) -> bool:
    return is_stock_transform(step, _KEEPING_BYTES) and vars(step).get("dtype", torch.uint8) is torch.uint8


def _can_flip(image: Any) -> bool:
    if type(image) is not torch.Tensor:
        return deferred_core(image) is not None
    return bool(fetch.kernels() and plain_bytes(image) is not None and min(image.shape) > 1 and image.is_contiguous())


def count_geometric(steps: Sequence[Any], start: int, value: Any, owner: FusedFetch) -> int:
    """Return how many steps from `start` on are a flip, or a crop with the conversions to bytes before it."""
    end, is_undecoded = start, type(value) is Undecoded
    if type(steps[start]).__name__ == _FLIP:
        return int(_can_flip(value) and _is_fusable(steps[start], _FLIP, owner) and type(steps[start].p) is float)
    if not (is_undecoded or is_image(value)):
        return 0
    if is_undecoded or (is_stock_transform(steps[start], _TO_BYTES) and value.mode in CHANNELS):
        end += not is_undecoded
        while end < len(steps) and _keeps_bytes(steps[end]):
            end += 1
    return end + 1 - start if end < len(steps) and _is_fusable(steps[end], _CROP, owner) and _filter(steps[end]) else 0


def run_geometric(steps: Sequence[Any], image: Any, owner: FusedFetch) -> Any:
    """Return the result of steps that `count_geometric` has counted."""
    draws, name = owner.cache[Draws], type(steps[-1]).__name__

    def fast() -> Any:
        if name == _FLIP:
            if not draws.is_below(steps[0].p):
                return image
            return image.transpose(_LEFT_RIGHT) if is_image(image) else tensors.flipped(image)
        if len(steps) > 1 and is_image(image):
            image.load()  # the conversion comes first, so a damaged file must raise before anything is drawn
        box = draws.box(steps[-1], image.height, image.width)
        if len(steps) > 1 or type(image) is Undecoded:
            return _crop_as_tensor(steps, image, box, owner)
        part = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
        return part.resize(steps[0].size[::-1], _filter(steps[0]))

    return checked(_checks[name], fast, lambda: as_written(steps, tensors.decoded(image)))


def _crop_as_tensor(steps: Sequence[Any], image: Any, box: Box, owner: FusedFetch) -> Any:
    *converting, crop = steps
    # A crop that needs no resizing is a view of the whole image, and one at a narrow image's centre may be empty.
    if box[2:] != tuple(crop.size) and min(box[2:]) > 0:
        if type(image) is Undecoded and is_v2(crop) and crop.antialias and not converting:
            mode = getattr(crop.interpolation, "value", crop.interpolation)
            if (resized := tensors.resized_crop(image, box, crop.size, mode, owner)) is not None:
                return resized if image.kind is torch.Tensor else resized.as_subclass(image.kind)
        # With a column more on each side, the crop is a view with gaps as before, so the result has the same strides.
        left, right = max(box.left - 1, 0), min(box.left + box.width + 1, image.width)
        image = image.crop((left, box.top, right, box.top + box.height))
        box = box._replace(top=0, left=box.left - left)
    tensor = as_written(converting, tensors.decoded(image))
    if is_v2(crop):
        return crop.transform(tensor, box._asdict())
    return _functional(crop).resized_crop(tensor, *box, crop.size, crop.interpolation, antialias=crop.antialias)
