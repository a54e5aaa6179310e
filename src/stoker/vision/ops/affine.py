"""`RandomAffine`, which rotates, shifts, scales and shears, and `RandomRotation`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.data.spec.arguments import one_of
from stoker.kernels.array_types import Keys
from stoker.kernels.image import affine, pixels
from stoker.vision import arguments
from stoker.vision.ops.warp import WarpOperator

# Keras's names: its "reflect" doubles the edge pixel.
_FILL_MODES = {"constant": pixels.CONSTANT, "nearest": pixels.EDGE, "reflect": pixels.SYMMETRIC, "wrap": pixels.WRAP}


def _angles(name: str, value: Any, counts: tuple[int, ...]) -> list[float]:
    """Check ranges of angles. One number stands for the range from its negative to itself."""
    if len(arguments.listed(value)) == 1:
        [most] = arguments.numbers(name, value, (1,), 0, math.inf)
        return [-most, most]
    return arguments.numbers(name, value, counts, -math.inf, math.inf)


class RandomAffine(WarpOperator):
    """Rotate, shift, scale and shear the image at random about its centre. Its size stays the same.

    Args:
        degrees: The range of the rotation, or one number for that much either way.
        translate: The largest shifts across and down, as shares of the width and the height.
        scale: The range of the scale factor.
        shear: The range of the shear along x in degrees, as for `degrees`; or four numbers, with that along y.
        interpolation: "nearest" or "bilinear". The default is "nearest", or "bilinear" with `subpixel`.
        fill: The value outside the image: one number, or one for each channel.
        center: The (x, y) to rotate about, in place of the image's centre.
        subpixel: Do not round the shift to whole pixels. torchvision has no such argument.
        fill_mode: What lies outside the image: "constant" (`fill`), "nearest" (the edge pixel), "reflect" (a mirror
            image, edge pixel included) or "wrap". torchvision has no such argument.
        mask_fill: The value outside a "mask". By default 255, or what `Fields` has said.
    """

    _keeps_shape = True

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = None,
        fill: arguments.Fill = 0,
        center: Sequence[float] | None = None,
        *,
        subpixel: bool = False,
        fill_mode: str = "constant",
        mask_fill: float | None = None,
    ) -> None:
        ranges = self._ranges = np.zeros((6, 2))  # with shifts as shares of the image's sides
        ranges[affine.ANGLE] = _angles("degrees", degrees, (2,))
        if translate is not None:
            across, down = arguments.numbers("translate", translate, (2,), 0, 1)
            ranges[affine.SHIFT_X], ranges[affine.SHIFT_Y] = (-across, across), (-down, down)
        ranges[affine.SCALE] = (1, 1) if scale is None else arguments.positive_interval("scale", scale)
        if shear is not None:
            shears = [*_angles("shear", shear, (2, 4)), 0, 0]
            ranges[affine.SHEAR_X], ranges[affine.SHEAR_Y] = shears[:2], shears[2:4]
        default = "bilinear" if subpixel else "nearest"
        interpolation = arguments.warp_interpolation(
            "RandomAffine", default if interpolation is None else interpolation
        )
        self._arguments["interpolation"], self._bilinear = interpolation, interpolation == "bilinear"
        self._centre = None if center is None else arguments.numbers("center", center, (2,), -math.inf, math.inf)
        self._border = _FILL_MODES[one_of("fill_mode", fill_mode, list(_FILL_MODES))]
        (self._fill, self._mask_fill), self._subpixel = arguments.fills(fill, mask_fill), bool(subpixel)

    def _draw(self, keys: Keys, height: int, width: int) -> affine.Matrices:
        ranges = self._ranges.copy()
        ranges[affine.SHIFT_X] *= width
        ranges[affine.SHIFT_Y] *= height
        x, y = self._centre or (width / 2, height / 2)
        return affine.draw_matrices(keys, ranges, (x, y), self._subpixel)


class RandomRotation(RandomAffine):
    """Rotate the image by a random angle. A positive one turns it anticlockwise, unlike in `RandomAffine`.

    Args:
        degrees: The range of the angle, or one number for that much either way.
        interpolation: "nearest" or "bilinear".
        expand: Whether the result is made large enough to hold all of the image. `center` then has no effect.
        center: The (x, y) to rotate about, in place of the image's centre.
        fill: The value outside the image: one number, or one for each channel.
        mask_fill: As for `RandomAffine`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: arguments.Fill = 0,
        *,
        mask_fill: float | None = None,
    ) -> None:
        least, most = arguments.interval("degrees", _angles("degrees", degrees, (2,)))
        interpolation = arguments.warp_interpolation("RandomRotation", interpolation)
        center = None if expand else center
        super().__init__((-most, -least), interpolation=interpolation, fill=fill, center=center, mask_fill=mask_fill)
        self._expands, self._keeps_shape = bool(expand), not expand
