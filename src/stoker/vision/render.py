"""Choose the kernel that renders a window: its resize or padding, its scaling, and the type of its result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import UsageError
from stoker.kernels.array_types import Indices
from stoker.kernels.image import window as w
from stoker.kernels.image.affine import Matrices, warp
from stoker.kernels.image.gather import gather, gather_floats, gather_scaled
from stoker.kernels.image.output import convert
from stoker.kernels.image.pixels import CONSTANT, flat_input, flat_output, layout_of
from stoker.kernels.image.planes import gather_planes
from stoker.kernels.image.resample import resample, resample_floats, resample_scaled
from stoker.kernels.simd import HAS_FLOAT16
from stoker.vision.arguments import fill_for, per_channel
from stoker.vision.passes import PLAIN_FLOATS, ImageStack, Storage

T = TypeVar("T")
Render = Callable[[NDArray[Any], Indices, Indices, ImageStack], None]  # (images, their places, their windows, out)


class Resizing(NamedTuple):
    """How a window interpolates. `method` is one of those in `kernels.image.taps`."""

    method: int
    antialias: bool


class Padding(NamedTuple):
    """What a window shows outside its source."""

    border: int = CONSTANT
    fill: tuple[float, ...] = (0.0,)


class Scaling(NamedTuple):
    """(value - mean) / std for each channel, with grey levels first divided by 255."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    largest_mean: float = 0.0  # of the operator, which may subtract a mean image in a later pass


class Casting(NamedTuple):
    """The type and layout that a window writes."""

    storage: Storage
    scale: bool  # whether grey levels are divided by 255, if they have not been yet


_LEVELS_AS_THEY_ARE = Scaling((0.0,), (1 / 255,))
UNIT_SCALE = Scaling((0.0,), (1.0,))


def _scale_bias(scaling: Scaling, channels: int, planar: bool) -> NDArray[np.float32]:
    """Return each channel's scale and bias."""
    if scaling.largest_mean > 2 and not planar:
        raise UsageError(
            f"Normalize's mean reaches {scaling.largest_mean:g}, but its scale is 0 to 1. Divide it, and std, by 255."
        )
    mean = per_channel("Normalize's mean", scaling.mean, channels)
    std = per_channel("Normalize's std", scaling.std, channels)
    return np.stack([1 / (std if planar else 255 * std), -mean / std], axis=1).astype(np.float32)


Effects = tuple[Resizing | None, Padding | None, Scaling | None, Casting | None]  # never both of the first two


@functools.lru_cache(maxsize=64)
def renderer(effects: Effects, channels: int, planar: bool) -> Render:
    """Return the function that renders windows with these effects from such images."""
    resizing, padding, scaling, casting = effects
    storage, (border, fill) = casting.storage if casting else PLAIN_FLOATS, padding or Padding()
    how = resizing or (border, fill_for(fill, channels, planar))
    if planar:
        scale_bias = scaling and _scale_bias(scaling, channels, planar)
        return _float_renderer(resample_floats if resizing else gather_floats, how, scale_bias, storage, channels)
    scaling = scaling or (casting and (UNIT_SCALE if casting.scale else _LEVELS_AS_THEY_ARE))
    if not scaling:
        return ByteRenderer(resample, *how, channels) if resizing else ByteRenderer(gather, *how)
    scale_bias = _scale_bias(scaling, channels, planar)
    is_common = channels == 3 and border == CONSTANT and not storage.channels_last
    kernel: Any = resample_scaled if resizing else gather_planes if is_common else gather_scaled
    return ByteRenderer(kernel, *how, scale_bias, storage.channels_last)


def _can_write(dtype: np.dtype[Any]) -> bool:
    return HAS_FLOAT16 or dtype != np.float16


def write_through(out: ImageStack, write: Callable[[NDArray[Any], Indices], T]) -> T:
    """Let a kernel write `out`, as a flat array and rows in it: directly, or else by way of float32."""
    if _can_write(out.array.dtype):
        return write(flat_output(out.array), out.rows)
    floats = np.zeros((len(out.rows), *out.array.shape[1:]), np.float32)
    result = write(flat_output(floats), np.arange(len(floats)))
    out.array[out.rows] = floats
    return result


class ByteRenderer:
    """Renders uint8 images by a kernel, whose last arguments are `constants`."""

    def __init__(self, kernel: Any, *constants: Any) -> None:
        self.kernel, self.constants = kernel, constants

    def __call__(self, images: NDArray[Any], places: Indices, windows: Indices, out: ImageStack) -> None:
        write_through(out, lambda *target: self.kernel(flat_input(images), places, windows, *target, *self.constants))


def _float_renderer(kernel: Any, constants: Any, scale_bias: Any, storage: Storage, channels: int) -> Render:
    def render(images: NDArray[Any], places: Indices, windows: Indices, out: ImageStack) -> None:
        floats = np.empty((len(places), channels, *windows[0, :, w.LENGTH]), np.float32)
        kernel(flat_input(images), places, windows, floats, *constants)
        if scale_bias is not None:
            floats *= scale_bias[:, :1, None]
            floats += scale_bias[:, 1:, None]
        store(floats, storage, out)

    return render


def render_warps(
    images: ImageStack, matrices: Matrices, bilinear: bool, border: int, fill: tuple[float, ...], out: ImageStack
) -> None:
    """Warp each image by its matrix, from output to source coordinates."""
    spec, layouts = images.spec, (layout_of(images.array), layout_of(out.array))
    sampling = bilinear, border, fill_for(fill, spec.channels, spec.planar)
    warp(flat_input(images.array), layouts, images.rows, matrices, sampling, out.array.reshape(-1), out.rows)


def store(floats: NDArray[np.float32], storage: Storage, out: ImageStack) -> None:
    """Write float32 N x C x H x W images to `out`, in the type and layout of `storage`."""
    if storage == PLAIN_FLOATS or not _can_write(storage.dtype):
        out.array[out.rows] = floats.transpose(0, 2, 3, 1) if storage.channels_last else floats
    else:
        sizes = floats.shape[1], floats[0, 0].size
        convert(flat_input(floats), *sizes, storage.channels_last, flat_output(out.array), out.rows)
