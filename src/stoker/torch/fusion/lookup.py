"""The steps from an image to a normalised tensor, as one look-up in a table.

They treat each value by itself, so their result for all 256 values of each channel is all that they can do. The table
is made by running the user's own steps on those values, for each batch anew, so it has the library's very rounding.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.pillow import CHANNELS, is_image, pixels_of

_CONVERTING = {"ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage"}
_POINTWISE = {"Normalize", "ToDtype", "ConvertImageDtype", "ToPureTensor", "Identity"}
_TO_FLOATS = {"ToDtype", "ConvertImageDtype"}
_LIBRARIES = "torchvision.transforms.", "timm.data."
_LEVELS = 256
RAMP = np.arange(_LEVELS, dtype=np.uint8).reshape(1, 16, 16).repeat(3, 0)  # every value of every channel
_checks: dict[tuple[type, ...], Check] = {}


def is_stock_transform(step: Any, names: set[str]) -> bool:
    """Whether it is of one of these classes, not of a subclass, and has no hook or method of its own."""
    kind = type(step)
    if kind.__name__ not in names or not kind.__module__.startswith(_LIBRARIES):
        return False
    own, modules = vars(step), torch.nn.modules.module
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return False
    return not (own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own or "transform" in own)


def plain_bytes(value: Any) -> torch.Tensor | None:
    """Return a C x H x W tensor or `tv_tensors.Image` of bytes in memory as a plain tensor, and None for all else."""
    kinds = torch.Tensor, getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    if type(value) not in kinds:
        return None
    plain: torch.Tensor = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
    is_dense = not plain.is_nested and plain.layout == torch.strided
    return plain if is_dense and plain.dtype == torch.uint8 and plain.is_cpu and plain.ndim == 3 else None


def _is_rgb_tensor(value: Any) -> bool:
    """Whether it is an image of bytes, 3 x H x W, that the kernels can read. Without them, torch is as fast."""
    if not fetch.kernels() or (plain := plain_bytes(value)) is None or plain.shape[0] != 3 or min(plain.shape) < 2:
        return False
    channel, row, column = plain.stride()
    return bool(channel > row > column == 1 or row > column > channel == 1)


def count_pointwise(steps: Sequence[Any], start: int, value: Any) -> int:
    """How many steps from `start` on can be one look-up for this value. It is 0 unless they begin with an image."""
    if is_image(value):
        if not (is_stock_transform(steps[start], _CONVERTING) and value.mode in CHANNELS and min(value.size) > 1):
            return 0
    elif not (is_stock_transform(steps[start], _TO_FLOATS) and _is_rgb_tensor(value)):
        return 0
    end = start + 1
    while end < len(steps) and is_stock_transform(steps[end], _POINTWISE):
        end += 1
    return end - start


def _numbers(value: Any) -> Any:
    """Return the value with lists for its arrays and tensors, whose `repr` rounds."""
    if isinstance(value, list | tuple):  # v2's `Normalize` makes a list of tensors of a tensor
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _settings(step: Any) -> Any:
    """What the step's result depends on. A dataset may change that from sample to sample."""
    return type(step), repr([_numbers(value) for name, value in vars(step).items() if name[0] != "_"])


def as_written(steps: Sequence[Any], value: Any) -> Any:
    """Run the steps by the library's own code."""
    for step in steps:
        value = step(value)
    return value


def ramp_like(image: Any) -> Any:
    """Return an image of the same kind with every value of every channel."""
    if not is_image(image):
        return torch.tensor(RAMP).as_subclass(type(image))
    pixels = RAMP[: CHANNELS[image.mode]].transpose(1, 2, 0)
    return sys.modules["PIL.Image"].frombytes(image.mode, (16, 16), pixels.tobytes())


class _Table:
    """What some steps make of each value of each channel. Raises ValueError if that is no float32 image.

    Steps that only put an image's bytes into a tensor count too.
    """

    def __init__(self, steps: Sequence[Any], like: Any) -> None:
        channels = CHANNELS[like.mode] if is_image(like) else 3
        result = as_written(steps, ramp_like(like))
        if not isinstance(result, torch.Tensor) or result.shape != (channels, 16, 16):
            raise ValueError("the steps give something else")
        self._copies = is_image(like) and result.dtype == torch.uint8 and np.array_equal(result, RAMP[:channels])
        if not (result.dtype == torch.float32 or (self._copies and result.stride(0) == 1)):
            raise ValueError("the steps give other values")
        self._kind, self._is_interleaved = type(result), result.stride()[1:] != (16, 1) or result.stride(0) == 1
        self._values = result.numpy().reshape(channels, _LEVELS).copy()
        self._starts = np.arange(channels).reshape(-1, 1, 1) * _LEVELS  # of each channel's values

    def apply_to_tensor(self, image: torch.Tensor, owner: FusedFetch) -> torch.Tensor:
        """The tensor that the steps would give. Its dimensions lie in memory in the same order as the image's."""
        planes = (image if type(image) is torch.Tensor else image.as_subclass(torch.Tensor)).numpy()
        if planes.strides[0] == 1:
            pixels = planes.transpose(1, 2, 0)
            out = owner.pool.empty(pixels.shape, np.float32)
            fetch.kernels().look_up(pixels.ravel(), self._values, out.reshape(-1), True)
            out = out.transpose(2, 0, 1)
        else:
            look_up_planes(self._values, planes, out := owner.empty(planes.shape, is_sample=True))
        return self._tensor(out)

    def apply(self, pixels: Pixels, owner: FusedFetch) -> torch.Tensor:
        """The tensor that the steps would give, with its type and strides."""
        if self._copies:
            return self._tensor(pixels.copy().transpose(2, 0, 1))
        height, width, channels = pixels.shape
        out = owner.empty(pixels.shape if self._is_interleaved else (channels, height, width), not self._is_interleaved)
        planes = out.transpose(2, 0, 1) if self._is_interleaved else out
        if kernels := fetch.kernels():
            kernels.look_up(pixels.reshape(-1), self._values, out.reshape(-1), self._is_interleaved)
        else:
            for channel, values in enumerate(self._values):
                values.take(pixels[..., channel], out=planes[channel], mode="clip")
        return self._tensor(planes)

    def apply_to_small(self, planes: Pixels, owner: FusedFetch) -> torch.Tensor:
        """Do as `apply` does for any view of C x H x W bytes, in as few calls as can be."""
        if self._copies or self._is_interleaved:
            return self.apply(planes.transpose(1, 2, 0).copy(), owner)
        places = planes.astype(np.intp)
        places += self._starts
        return self._tensor(self._values.take(places, None, owner.empty(planes.shape, is_sample=True), "wrap"))

    def _tensor(self, planes: Any) -> torch.Tensor:
        tensor = torch.from_numpy(planes)
        return tensor if self._kind is torch.Tensor else tensor.as_subclass(self._kind)


def look_up_planes(table: Any, planes: Pixels, out: Any) -> None:
    """Write the table's values for 3 x H x W bytes to a contiguous array of that shape. It needs the kernels."""
    if planes.strides[0] == 1:
        fetch.kernels().look_up(planes.transpose(1, 2, 0).ravel(), table, out.reshape(-1), False)
        return
    for channel, plane in enumerate(planes):
        fetch.kernels().look_up(plane.ravel(), table[channel : channel + 1], out[channel].reshape(-1), False)


def same_tensors(first: Any, second: Any) -> bool:
    same_form = (type(first), first.dtype, first.shape) == (type(second), second.dtype, second.shape)
    return same_form and first.numpy().tobytes() == second.numpy().tobytes()


def table_for(steps: Sequence[Any], image: Any, owner: FusedFetch) -> _Table | None:
    """Return the table of steps that `count_pointwise` has counted, or None if they must run as written."""
    key = image.mode if is_image(image) else type(image), torch.get_default_dtype(), *map(_settings, steps)
    if key not in owner.cache:
        try:
            owner.cache[key] = _Table(steps, image)
        except Exception:  # if the steps themselves have raised, they will do so again
            owner.cache[key] = None
    table: _Table | None = owner.cache[key]
    return table


def look_up(steps: Sequence[Any], image: Any, owner: FusedFetch) -> Any:
    """The result of steps that `count_pointwise` has counted."""
    fallbacks, kinds, table = owner.fallbacks, tuple(map(type, steps)), table_for(steps, image, owner)
    check = _checks.get(kinds)
    if check is None:
        check = _checks[kinds] = Check(" and ".join(kind.__name__ for kind in kinds), same_tensors)
    if table is None or check.has_failed:
        owner.fallbacks += 1
        return as_written(steps, image)
    result = check.run(
        lambda: table.apply(pixels_of(image), owner) if is_image(image) else table.apply_to_tensor(image, owner),
        lambda: as_written(steps, image),
    )
    owner.shortcuts += not check.has_failed
    owner.fallbacks = fallbacks + check.has_failed  # a comparison that has passed is no fallback
    return result
