"""Move boxes and keypoints by the inverse of an affine matrix. Pixel 0 covers 0 to 1."""

import numpy as np

from stoker.kernels.array_types import Floats
from stoker.kernels.jit import inline, kernel

Matrix = tuple[float, float, float, float, float, float]  # 2 x 3, row by row, from result to source coordinates
_ROUNDING = 1e-3  # pixels; float32 has errors of this size near 8,192


@inline
def _landing(matrix: Matrix, x: float, y: float) -> tuple[float, float]:
    """Return where a point of the source lies in the result."""
    xx, xy, x0, yx, yy, y0 = matrix
    determinant = xx * yy - xy * yx
    return (yy * (x - x0) - xy * (y - y0)) / determinant, (xx * (y - y0) - yx * (x - x0)) / determinant


@kernel(nogil=False)
def move_boxes(boxes: Floats, matrix: Matrix, height: int, width: int) -> None:
    """Replace each box by the one around its moved corners, clipped to the result."""
    for n in range(len(boxes)):
        x1, y1, x2, y2 = boxes[n, 0], boxes[n, 1], boxes[n, 2], boxes[n, 3]
        # An object that has left the image is a line on its edge, and a turned line would get a box around nothing.
        if matrix[1] * matrix[1] + matrix[3] * matrix[3] > 0 and min(x2 - x1, y2 - y1) < _ROUNDING:
            x2, y2 = x1, y1
        left = top = np.inf
        right = bottom = -np.inf
        for corner in range(4):
            x, y = _landing(matrix, x2 if corner & 1 else x1, y2 if corner & 2 else y1)
            left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
        boxes[n, 0], boxes[n, 2] = min(max(0.0, left), width), min(max(0.0, right), width)
        boxes[n, 1], boxes[n, 3] = min(max(0.0, top), height), min(max(0.0, bottom), height)


@kernel(nogil=False)
def move_points(points: Floats, matrix: Matrix, height: int, width: int) -> None:
    """Move each row's x and y. A third column is its visibility, which becomes 0 outside the result."""
    for n in range(len(points)):
        x, y = _landing(matrix, points[n, 0], points[n, 1])
        points[n, 0], points[n, 1] = x, y
        is_inside = -_ROUNDING <= x <= width + _ROUNDING and -_ROUNDING <= y <= height + _ROUNDING
        if points.shape[1] > 2 and not is_inside:
            points[n, 2] = 0
