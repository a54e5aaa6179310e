"""The base of operators that draw an affine matrix for each image, and the pass that renders those matrices."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stoker.errors import UsageError
from stoker.kernels.array_types import Keys
from stoker.kernels.image.affine import Matrices
from stoker.kernels.image.pixels import CONSTANT
from stoker.kernels.randomness import derive_each
from stoker.vision.arguments import fill_for
from stoker.vision.ops.base import ImageOperator
from stoker.vision.passes import ImageSpec, ImageStack, Move, Objects, Pass, Size
from stoker.vision.render import render_warps
from stoker.vision.window import Chain


class WarpOperator(ImageOperator):
    """A geometric operator that only draws matrices, and never touches a pixel.

    To write one, define `_draw`, and `_output_size` if it changes the size. Seeding, fusion, every layout of images,
    clips, batches and targets come from here. `tests/images/toy_operators.py` has two examples.
    """

    _moves_pixels = _is_random = True
    _bilinear = False  # or else it takes the nearest pixel
    _border = CONSTANT  # what lies outside the source: one of the borders in `kernels.image.pixels`
    _fill: tuple[float, ...] = (0.0,)  # of a constant border: one value, or one for each channel
    _mask_fill: float | None = None
    _expands = False  # each result is as large as its image needs

    @abstractmethod
    def _draw(self, keys: Keys, height: int, width: int) -> ArrayLike:
        """Return a 2 x 3 matrix for each key, from output to source coordinates, as `Move` describes.

        A matrix must depend on nothing random but its own key, which can seed `np.random.default_rng`.
        """

    def _output_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width that such an image gets. A larger image must not get a smaller size."""
        return height, width

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.add(_Warp(self, salt))
        if self._expands:
            chain.least_size = 0, 0
        elif all(chain.least_size):
            chain.least_size = self._output_size(*chain.least_size)


@dataclass(frozen=True, eq=False)
class _Warp(Pass):
    operator: WarpOperator
    salt: int
    canvas: Size | None = None  # once it is settled, if the operator expands

    def result(self, spec: ImageSpec) -> ImageSpec:
        fill_for(self.operator._fill, spec.channels, spec.planar)
        height, width = self.canvas or self.operator._output_size(spec.height, spec.width)
        return spec._replace(height=height, width=width)

    def _draw(self, keys: Keys, size: Size) -> Matrices:
        own_keys = derive_each(keys, np.full(len(keys), self.salt))
        matrices = np.ascontiguousarray(self.operator._draw(own_keys, *size), np.float64)
        if matrices.shape != (len(keys), 2, 3):
            raise UsageError(f"{self.operator!r} must draw {len(keys)} matrices of 2 x 3, not {matrices.shape}.")
        if self.canvas is not None:  # it is centred on the image
            matrices[:, :, 2] -= matrices[:, :, :2] @ np.subtract(self.canvas, size)[::-1] / 2
        return matrices

    @property
    def varies(self) -> bool:
        return self.operator._expands and self.canvas is None

    def settled(self, key: int, size: Size, objects: Objects) -> Pass:
        """Return the warp onto a canvas that holds all of the image, as large as Pillow makes it."""
        [matrix] = self._draw(np.array([key], np.uint64), size)
        sides = np.array(size[::-1])
        reach = (abs(np.linalg.inv(matrix[:, :2])) @ sides).round(6)
        is_whole = not (reach % 1).any()  # as after a quarter turn
        width, height = reach if is_whole else np.ceil((sides + reach) / 2) - np.floor((sides - reach) / 2)
        return replace(self, canvas=(int(height), int(width)))

    def moves(self, key: Keys, size: Size) -> list[Move]:
        matrix: Any = tuple(self._draw(key, size).ravel().tolist())
        operator = self.operator
        result, mask_fill = self.canvas or operator._output_size(*size), operator._mask_fill
        return [Move(matrix, result, operator._border, operator._fill, mask_fill, operator._bilinear)]

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        operator, matrices = self.operator, self._draw(keys, images.spec[:2])
        render_warps(images, matrices, operator._bilinear, operator._border, operator._fill, out)
