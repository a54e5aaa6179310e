"""A pass is one sweep over a stack of images. A chain of operators becomes as few of them as possible."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Floats, Indices, Keys

Size = tuple[int, int]  # height and width


class Storage(NamedTuple):
    """The type and layout of float images. Only a chain's result can have others than `PLAIN_FLOATS`."""

    dtype: np.dtype[Any]
    channels_last: bool


PLAIN_FLOATS = Storage(np.dtype(np.float32), False)


class ImageSpec(NamedTuple):
    """The shape and type of an image.

    A planar one is float32 C x H x W and any other is uint8 H x W x C, unless `stored` says otherwise.
    """

    height: int
    width: int
    channels: int
    planar: bool
    stored: Storage | None = None

    @staticmethod
    def of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> "ImageSpec":
        """Return the spec of the images in an array of this shape and type."""
        a, b, c = shape[-3:]
        return ImageSpec(a, b, c, False) if dtype == np.uint8 else ImageSpec(b, c, a, True)

    @property
    def shape(self) -> tuple[int, int, int]:
        last = self.stored.channels_last if self.stored else not self.planar
        return self[:3] if last else (self.channels, self.height, self.width)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype if self.stored else np.dtype(np.float32 if self.planar else np.uint8)


class ImageStack(NamedTuple):
    """The images `array[rows]`, not copied out. The array is contiguous."""

    array: NDArray[Any]
    rows: Indices

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec.of(self.array.shape, self.array.dtype)

    @staticmethod
    def empty(spec: ImageSpec, count: int) -> "ImageStack":
        """Allocate `count` images."""
        return ImageStack(np.empty((count, *spec.shape), spec.dtype), np.arange(count))


class Move(NamedTuple):
    """One geometric step as it was drawn for one image. It is plain data, which any kind of field can follow.

    Coordinates are continuous: pixel 0 covers 0 to 1. Point (x, y) of the result shows point `matrix @ (x, y, 1)` of
    the source, so points and boxes move by the inverse. What comes from outside the source is padding.
    """

    matrix: tuple[float, float, float, float, float, float]  # 2 x 3, row by row
    size: Size  # of the result
    border: int
    fill: tuple[float, ...]
    mask_fill: float | None  # None if the operator has not said
    bilinear: bool = False  # of a warp
    window: Indices | None = None  # if it is no warp, but crops, pads, resizes or flips
    resizing: tuple[int, bool] | None = None  # of a window: its method, and whether it antialiases


IDENTITY = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0


class Objects(Protocol):
    """The objects of one sample, for operators whose draws depend on them."""

    def boxes(self, operator: str) -> Floats:
        """Return their boxes as they now are. Raises if the sample has none, naming the operator."""

    def keep(self, kept: NDArray[np.bool_], operator: str) -> None:
        """Drop the other objects, with all of their fields."""


class Pass(ABC):
    """One sweep over a stack of images, which does the work of one operator or of several."""

    works_in_place = False  # it keeps the spec, and may be given its input as `out`

    @property
    def varies(self) -> bool:
        """Whether images of one size get different sizes. Such a pass must be `settled` for each before it runs."""
        return False

    def settled(self, key: int, size: Size, objects: Objects) -> "Pass":
        """Return the pass that one image of this size goes through."""
        return self

    def result(self, spec: ImageSpec) -> ImageSpec:
        """Return what images of this spec become, or raise if the pass cannot take them."""
        return spec

    def moves(self, key: Keys, size: Size) -> list[Move]:
        """Return, in order, the geometric steps that `run` applies to an image of this size with this one key."""
        return []

    @abstractmethod
    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        """Write the result for each image to `out`. `keys[i]` decides every random draw for image i."""
