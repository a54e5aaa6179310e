"""Pillow's affine `transform`, on which its `rotate` and every library's shears, shifts and rotations rest."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.deferred import Pixels
from stoker.torch.fusion.operators.plans import Operator, Plan, derived, is_plain, plans
from stoker.torch.fusion.pillow import pixels_of

_AFFINE, _NEAREST, _BILINEAR, _BICUBIC = 0, 0, 2, 3  # Pillow's numbers
_FURTHEST = 32_000  # beyond 16.16 fixed point, Pillow picks nearest pixels by another rule
_TRIAL_MATRICES = [(0.9, 0.43, -9.0, -0.43, 0.9, 20.0), (1.0, 0.3, 0.0, 0.0, 1.0, 0.0), (0.7, 0.0, 3.3, 0.0, 1.1, -2.1)]


def _warp(kernels: Any, pixels: Pixels, size: Any, matrix: Any, resample: int, fill: Pixels) -> Any:
    if resample == _NEAREST:
        return kernels.warp_nearest(pixels, matrix, size[1], size[0], fill)
    return kernels.warp_smoothly(pixels, matrix, size[1], size[0], fill, resample == _BICUBIC)


def _try(filters: list[int], kernels: Any, pixels: Pixels, image: Any) -> Iterator[tuple[Any, Any]]:
    for resample in filters:
        for matrix in _TRIAL_MATRICES:
            ours = _warp(kernels, pixels, image.size, matrix, resample, np.zeros(3, np.uint8))
            yield ours, image.transform(image.size, _AFFINE, matrix, resample)


_PICKING = Operator("nearest warping", "warps", functools.partial(_try, [_NEAREST]))
_INTERPOLATING = Operator("warping", "warps", functools.partial(_try, [_BILINEAR, _BICUBIC]))


@plans("PIL.Image", "Image.transform")
def _transform(
    image: Any, size: Any, method: Any, data: Any, resample: Any = _NEAREST, fill: Any = 1, fillcolor: Any = None
) -> Plan | None:
    if not (type(size) in (tuple, list) and type(data) in (tuple, list)):
        return None
    if not all(isinstance(number, int) for number in (*size, method, resample)) or method != _AFFINE:
        return None
    if resample not in (_NEAREST, _BILINEAR, _BICUBIC) or not is_plain(image, must_be_deferred=resample == _NEAREST):
        return None
    if not all(isinstance(number, int | float) for number in data):
        return None
    (width, height), (xx, xy, x0, yx, yy, y0) = size, (matrix := tuple(map(float, data)))
    reaches = (abs(x) * width + abs(y) * height + abs(shift) for x, y, shift in ((xx, xy, x0), (yx, yy, y0)))
    if not all(0 < each < _FURTHEST for each in (width, height, *reaches)):
        return None
    colour, sides = as_bytes(0 if fillcolor is None else fillcolor, image.mode), (int(width), int(height))

    def work(kernels: Any) -> Any:
        return derived(_warp(kernels, pixels_of(image), sides, matrix, resample, colour), image)

    return Plan(_PICKING if resample == _NEAREST else _INTERPOLATING, work)


def as_bytes(colour: Any, mode: str) -> Pixels:
    """What Pillow makes of a colour, which may also be a name, or one number for three channels."""
    with fetch.paused():
        return np.array(sys.modules["PIL.Image"].new(mode, (1, 1), colour).getpixel((0, 0)), np.uint8, ndmin=1)
