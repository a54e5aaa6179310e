"""Fields with a value for each pixel, as they follow an image: masks by the nearest pixel, and further images."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import UsageError
from stoker.formats.outlines import Outlines
from stoker.kernels.image.affine import warp
from stoker.kernels.image.pixels import flat_input
from stoker.kernels.targets.masks import follow, pick
from stoker.vision.passes import ImageSpec, ImageStack, Move, Size
from stoker.vision.render import Padding, render_warps, renderer

Region = tuple[slice, slice]
_FIRST = np.zeros(1, np.int64)


class Masks:
    """One mask or several. Windows only change its lookups, so pixels are made once, for the planes that remain.

    The last two axes of `values` are the image's, unless `channels_last`.
    """

    def __init__(self, values: NDArray[Any] | Outlines, channels_last: bool = False) -> None:
        self._channels_last = channels_last
        if isinstance(values, Outlines):
            self._leading: tuple[int, ...] = values.shape[:1]
            self.dtype: np.dtype[Any] = np.dtype(np.uint8)
        else:
            values = np.moveaxis(values, -1, 0) if channels_last else values
            self._leading = values.shape[:-2]
            self.dtype = np.dtype(np.uint8) if values.dtype == bool else values.dtype.newbyteorder("=")
            values = np.ascontiguousarray(values, self.dtype).reshape(int(np.prod(self._leading)), *values.shape[-2:])
        self._begin(values)

    def _begin(self, planes: NDArray[Any] | Outlines) -> None:
        self._planes, self._fills = planes, list[float]()
        self._chosen, self._rows, self._columns = map(np.arange, planes.shape)

    def __len__(self) -> int:
        return self._leading[0]

    @property
    def shape(self) -> tuple[int, ...]:
        size = len(self._rows), len(self._columns)
        return (*size, *self._leading) if self._channels_last else (*self._leading, *size)

    def keep(self, kept: NDArray[np.bool_]) -> None:
        """Drop the other objects' planes."""
        self._chosen = self._chosen[kept]
        self._leading = (len(self._chosen),)

    def move(self, move: Move, fill: float) -> bool:
        """Follow a move. Returns whether it may have brought in padding."""
        if move.window is None:
            self._begin(self._warped(move, self._checked([fill])))
            return True
        self._fills.append(fill)
        how = move.resizing is not None, move.border, -len(self._fills)
        self._rows = follow(self._rows, move.window[0], *how)
        self._columns = follow(self._columns, move.window[1], *how)
        # Constant padding lies at the ends.
        if -len(self._fills) in (self._rows[0], self._rows[-1], self._columns[0], self._columns[-1]):
            return True
        self._fills.pop()
        return False

    def _checked(self, fills: list[float]) -> NDArray[Any]:
        for fill in fills if self.dtype.kind in "iu" else ():
            if fill % 1 or not np.iinfo(self.dtype).min <= fill <= np.iinfo(self.dtype).max:
                raise UsageError(f"a mask of {self.dtype} cannot be padded with {fill:g}. Pass another mask_fill.")
        return np.array(fills, self.dtype)

    def _warped(self, move: Move, fill: NDArray[Any]) -> NDArray[Any]:
        """Warp by the images' own kernel, which takes the planes for channels, or else the bytes of each value."""
        planes, size = self.planes(), self.dtype.itemsize
        out = np.empty((len(planes), *move.size), self.dtype)
        count, channels = (1, len(planes)) if size == 1 else (len(planes), size)
        first, second = (
            (height, width, channels, width * size, size, height * width if size == 1 else 1)
            for height, width in (planes.shape[1:], move.size)
        )
        rows, matrices = np.arange(count), np.tile(np.reshape(move.matrix, (2, 3)), (count, 1, 1))
        sampling = False, move.border, np.resize(fill.view(np.uint8), channels)
        if len(planes):
            source, target = flat_input(planes).view(np.uint8), out.reshape(-1).view(np.uint8)
            warp(source, (first, second), rows, matrices, sampling, target, rows)
        return out

    def planes(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the masks as they now are, P x H x W."""
        if isinstance(self._planes, Outlines):
            return self._planes.drawn(self._chosen, self._rows, self._columns)
        out = np.empty((len(self._chosen), len(self._rows), len(self._columns)), self.dtype) if out is None else out
        bits = f"u{self.dtype.itemsize}"  # so that types of one width share a kernel
        source, fills = self._planes.view(bits), self._checked(self._fills).view(bits)
        source.flags.writeable = False
        pick(source, self._chosen, self._rows, self._columns, fills, out.view(bits))
        return out

    def paste(self, other: "Masks", region: Region) -> None:
        """Take over a region of masks that have the same shape."""
        planes = self.planes()
        planes[:, *region] = other.planes()[:, *region]
        self._begin(planes)

    def result(
        self, place: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any] | None] | None = None
    ) -> NDArray[Any]:
        """Return the field's value, with its axes as they came. `place` may give the memory for it."""
        if self._channels_last:
            return np.ascontiguousarray(np.moveaxis(self.planes(), 0, -1))
        if place and (out := place(self.shape, self.dtype)) is not None:
            self.planes(out.reshape(len(self._chosen), *self.shape[-2:]))
            return out
        return self.planes().reshape(self.shape)


class Picture:
    """A further image, such as a depth map. It keeps its type and axes, and is computed in uint8 or float32."""

    def __init__(self, values: NDArray[Any], channels_last: bool) -> None:
        self._dtype, self._channels_last = values.dtype, channels_last
        values = np.moveaxis(values, -1, 0) if channels_last else values
        self._leading = values.shape[:-2]
        planes = values.reshape(-1, *values.shape[-2:])
        self._is_bytes = values.dtype == np.uint8
        pixels = np.moveaxis(planes, 0, -1) if self._is_bytes else planes
        self._pixels = np.ascontiguousarray(pixels, np.uint8 if self._is_bytes else np.float32)

    def move(self, move: Move, has_levels: bool) -> None:
        """Follow a move. The operator's fill suits only a colour image, and only if it `has_levels` from 0 to 255."""
        spec = ImageSpec.of(self._pixels.shape, self._pixels.dtype)
        fill = (
            move.fill if has_levels and self._is_bytes and spec.channels == 3 and len(move.fill) in (1, 3) else (0.0,)
        )
        out = ImageStack.empty(spec._replace(height=move.size[0], width=move.size[1]), 1)
        if move.window is None:
            images, matrices = ImageStack(self._pixels[None], _FIRST), np.reshape(move.matrix, (1, 2, 3))
            render_warps(images, matrices, move.bilinear, move.border, fill, out)
        else:
            effects = move.resizing, None if move.resizing else Padding(move.border, fill), None, None
            render = renderer(effects, spec.channels, spec.planar)
            render(self._pixels, np.array([[0, *spec[:2]]]), move.window[None], out)
        self._pixels = out.array[0]
        if not self._is_bytes:  # as if it had left the chain here, so that fusing changes nothing
            self._pixels[...] = self._typed(self._pixels)

    def _typed(self, planes: NDArray[Any]) -> NDArray[Any]:
        if self._dtype.kind in "iub" and not self._is_bytes:
            low, high = (0, 1) if self._dtype.kind == "b" else (np.iinfo(self._dtype).min, np.iinfo(self._dtype).max)
            planes = planes.round().clip(low, high)
        return planes.astype(self._dtype, copy=False)

    def _planes(self) -> NDArray[Any]:
        return np.moveaxis(self._pixels, -1, 0) if self._is_bytes else self._pixels

    def paste(self, other: "Picture", region: Region) -> None:
        """Take over a region of a picture that has the same shape."""
        self._pixels = self._pixels.copy()
        self._planes()[:, *region] = other._planes()[:, *region]

    def result(self) -> NDArray[Any]:
        """Return the field's value, with its type and axes as they came."""
        planes = self._typed(self._planes())
        shaped = (
            np.moveaxis(planes, 0, -1) if self._channels_last else planes.reshape(*self._leading, *planes.shape[1:])
        )
        return np.ascontiguousarray(shaped)


def has_channels_last(shape: tuple[int, ...], size: Size, usually: bool) -> bool | None:
    """Whether an array of this shape is H x W x C for an image of this size, and not ... x H x W. None if neither."""
    last, first = len(shape) == 3 and shape[:2] == size, shape[-2:] == size
    return usually if last and first else last if last or first else None
