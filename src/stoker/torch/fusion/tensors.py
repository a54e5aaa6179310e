"""Images that are tensors of bytes: those that a reader has not decoded yet, and torchvision's resizing of them."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.errors import UsageError
from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels, Window
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.lookup import same_tensors
from stoker.torch.fusion.pillow import DeferredCore
from stoker.torch.fusion.substitutes import substitute

FILTERS = {"bilinear": 1, "bicubic": 2}  # the kernels' numbers for them
_LOADING = f"{fetch.LOADING} for tensors"
_kernel: Any = None
_modes_on_bytes: set[str] = set()  # those in which v2 has resized bytes. On some CPUs it turns them into floats first.


def same_layouts(first: Any, second: Any) -> bool:
    """Whether two images have the same type, values and strides."""
    return same_tensors(first, second) and bool(first.stride()[-3:] == second.stride()[-3:])


_resizing_check = Check("resizing of tensors", same_layouts)


@dataclass(frozen=True, slots=True)
class Undecoded:
    """An RGB image on its way from one of torchvision's readers to a `Compose`, in place of a tensor of type `kind`.

    It is no tensor, so code that got it against all foresight would fail, and could never read wrong pixels.
    """

    window: Window
    kind: type[torch.Tensor] = torch.Tensor

    @property
    def height(self) -> int:
        return self.window.rows.length

    @property
    def width(self) -> int:
        return self.window.columns.length

    def crop(self, box: tuple[int, int, int, int]) -> "Undecoded":
        """Return the part in a box of Pillow's form."""
        return Undecoded(self.window.cropped(*box), self.kind)

    def tensor(self) -> torch.Tensor:
        """Decode it, to a tensor of the reader's layout."""
        tensor = torch.from_numpy(fetch.kernels().render(self.window).transpose(2, 0, 1))
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

    def image(self, owner: FusedFetch) -> Any:
        """Return it as a deferred image of Pillow's."""
        return sys.modules["PIL.Image"].Image()._new(DeferredCore(self.window, owner))

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(name, torch.Tensor)


def refuse_attribute(name: str, kind: type) -> NoReturn:
    """Raise the error for code that has got an undecoded image in place of one of this type."""
    if name.startswith("_") or not hasattr(kind, name):  # what prints a traceback's variables probes them
        raise AttributeError(name)
    raise UsageError(
        "Stoker put off decoding this image because it was on its way to a Compose, but the dataset's transform "
        "was replaced meanwhile. Replace it between epochs, or set STOKER_FUSE=off."
    )


def decoded(value: Any) -> Any:
    """Return the tensor of an undecoded image, and any other value as it is."""
    return value.tensor() if type(value) is Undecoded else value


def _load_kernel() -> None:
    global _kernel
    kernel = importlib.import_module("stoker.kernels.drop_in.tensors").resize_as_torch
    kernel(np.zeros(192, np.uint8), (8, 8, 8), np.empty(12, np.uint8), (2, 2), FILTERS["bilinear"], True)
    _kernel = kernel


fetch.further_kernels[_LOADING] = functools.partial(fetch.try_loading, _load_kernel)


def can_resize(owner: FusedFetch) -> bool:
    """Whether the kernel is there, which only pipelines of tensors load. It is tried once in each batch."""
    if _kernel is None and _LOADING not in owner.cache:
        with owner.runtime.setting_up():
            owner.cache[_LOADING] = owner.timed(_LOADING, fetch.try_loading, _load_kernel)
    return _kernel is not None and not _resizing_check.has_failed


def resized_planes(pixels: Pixels, box: Sequence[int], size: Sequence[int], method: int) -> Pixels | None:
    """Resize the top, left, height and width of RGB pixels as torch does, to 3 x H x W. Returns None if in doubt."""
    (top, left, height, width), row, out = box, pixels.shape[1], np.empty((3, *size), np.uint8)
    source = pixels.reshape(-1)[3 * (top * row + left) :]
    return out if _kernel(source, (height, width, row), out.reshape(-1), tuple(size), method, True) else None


def resized_crop(
    image: Undecoded, box: Sequence[int], size: Sequence[int], mode: str, owner: FusedFetch
) -> torch.Tensor | None:
    """Return what v2's `resized_crop` makes of a whole image, or None if the library must make it."""
    (top, left, height, width), source = box, image.window.source
    # For a crop of whole rows torch's result has another layout.
    if mode not in _modes_on_bytes or width == image.width or min(height, width, *size) < 2 or not can_resize(owner):
        return None
    pixels, first_row, first_column = source.region(top, left, top + height, left + width)
    box = top - first_row, left - first_column, height, width
    if pixels.shape[2] != 3 or (planes := resized_planes(pixels, box, size, FILTERS[mode])) is None:
        return None
    return torch.from_numpy(planes)


def flipped(image: torch.Tensor) -> torch.Tensor:
    """Return `image.flip(-1)` for a contiguous tensor of bytes."""
    rows = image.numpy().reshape(-1, width := image.shape[-1], 1)
    fetch.kernels().copy_run(rows, 0, 1, width - 1, -1, out := np.empty_like(rows))
    return torch.from_numpy(out.reshape(image.shape))


def _is_interleaved(images: Any) -> bool:
    """Whether it is a batch of one RGB image of bytes, or of a crop of one, with each pixel's values together."""
    if type(images) is not torch.Tensor or images.dtype != torch.uint8 or not images.is_cpu or images.ndim != 4:
        return False
    (count, channels, height, width), (_, channel, row, column) = images.shape, images.stride()
    fits = (count, channels) == (1, 3) and min(height, width) > 1
    return fits and (channel, column, row % 3) == (1, 3, 0) and row >= 3 * width


def _resized(images: torch.Tensor, height: int, width: int, method: int) -> torch.Tensor | None:
    (rows, columns), (image, _, row, _) = images.shape[2:], images.stride()
    is_planar = image < rows * row  # torch keeps the channels last only if the strides fall in that order
    out = np.empty((3, height, width) if is_planar else (height, width, 3), np.uint8)
    source = images.as_strided([(rows - 1) * row + 3 * columns], [1]).numpy()
    shape, size = (rows, columns, row // 3), (height, width)
    if not _kernel(source, shape, out.reshape(-1), size, method, is_planar):
        return None
    return torch.from_numpy(out[None] if is_planar else out[None].transpose(0, 3, 1, 2))


@substitute("torchvision.transforms.v2.functional._geometry", "interpolate")
def _interpolate(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def interpolate(images: Any, *arguments: Any, **named: Any) -> Any:
        as_written = functools.partial(original, images, *arguments, **named)
        current, size, mode = fetch.current(), named.get("size"), named.get("mode")
        is_known = named == {"size": size, "mode": mode, "align_corners": False, "antialias": True} and not arguments
        if not (current and fetch.kernels() and is_known and mode in FILTERS and _is_interleaved(images)):
            return as_written()
        if type(size) is not list or len(size) != 2 or not all(type(side) is int and side > 1 for side in size):
            return as_written()
        _modes_on_bytes.add(mode)
        if not can_resize(current) or (result := _resized(images, size[0], size[1], FILTERS[mode])) is None:
            return as_written()
        current.shortcuts += 1
        return _resizing_check.run(lambda: result, as_written)

    return interpolate
