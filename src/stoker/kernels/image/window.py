"""Draw a chain of crops and flips for each image and reduce it to one window, without touching a pixel.

A chain may hold one instruction that makes new pixels, a resize or a padding. Whatever comes before it
selects a run of the source along each axis, and whatever follows selects a run of its result. A run is a
start, a length and a step of 1 or -1. `resample` and `gather` then compute only the pixels that are kept.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.jit import helper, inline, kernel
from stoker.kernels.randomness import below, derive, uniform

# An instruction is a row of WIDTH numbers: its code, the salt of its random draws, then these arguments.
FLIP = 0  # axis, probability
CROP_CENTER = 1  # height, width
CROP_RANDOM = 2  # height, width
CROP_AREA = 3  # least and most area, least and most aspect ratio
RESIZE = 4  # height, width
RESIZE_SHORT = 5  # shorter side or 0, limit of the longer side or 0
PAD = 6  # top, left, bottom, right, then a height and width to reach by adding the lack on both sides
PAD_CENTER = 7  # a height and width to reach by adding half the lack on each side
CROP_AT = 8  # top, left, height, width
WIDTH = 8

# A window has these fields for each axis, rows first.
SOURCE_START, SOURCE_LENGTH, SOURCE_STEP = 0, 1, 2
PAD_BEFORE, FULL_LENGTH = 3, 4  # of the padded or resized run
START, LENGTH, STEP = 5, 6, 7
SOURCE_FIRST, SOURCE_END = 8, 9  # no source index outside this range is read
REFUSED = 10  # 0, or 1 + the number of an instruction that the image, at LENGTH, is too small for
FIELDS = 11


@inline
def _crop(axis: Indices, offset: int, length: int) -> None:
    axis[START] += offset * axis[STEP]
    axis[LENGTH] = length


@inline
def _start_output(axis: Indices, pad_before: int, length: int) -> None:
    """Make the run so far the source run, and start a run over its resized or padded result."""
    axis[SOURCE_START], axis[SOURCE_LENGTH], axis[SOURCE_STEP] = axis[START], axis[LENGTH], axis[STEP]
    axis[PAD_BEFORE], axis[FULL_LENGTH] = pad_before, length
    axis[START], axis[LENGTH], axis[STEP] = 0, length, 1


@inline
def _draw_area(key: Any, height: int, width: int, args: NDArray[np.float64]) -> tuple[int, int, int, int]:
    """Draw a crop's top, left, height and width, distributed as in torchvision's RandomResizedCrop."""
    for attempt in range(10):
        area = height * width * uniform(key, 2 + 2 * attempt, args[0], args[1])
        ratio = math.exp(uniform(key, 3 + 2 * attempt, math.log(args[2]), math.log(args[3])))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return below(key, 0, height - h + 1), below(key, 1, width - w + 1), h, w
    h, w = height, width
    if width / height < args[2]:
        h = max(1, round(width / args[2]))
    elif width / height > args[3]:
        w = max(1, round(height * args[3]))
    return (height - h) // 2, (width - w) // 2, h, w


@helper
def _fit_short_side(height: int, width: int, size: int, limit: int) -> tuple[int, int]:
    """Return the height and width that torchvision's Resize gives for one number and a `max_size`."""
    short, long = min(height, width), max(height, width)
    if size:
        short, long = size, int(size * long / short)
    if limit and (long > limit or not size):
        short, long = max(1, int(limit * short / long)), limit
    return (long, short) if width <= height else (short, long)


@inline
def _bound_source(axis: Indices, resized: bool) -> None:
    """Set SOURCE_FIRST and SOURCE_END to the range of the source that rendering reads."""
    length = axis[SOURCE_LENGTH]
    first = axis[START] if axis[STEP] > 0 else axis[START] + 1 - axis[LENGTH]
    end = first + axis[LENGTH]
    if resized:  # no filter reaches further than two pixels of the coarser grid
        scale = length / axis[FULL_LENGTH]
        first, end = int(first * scale - 2 * max(scale, 1.0)), int(end * scale + 2 * max(scale, 1.0)) + 1
    elif axis[FULL_LENGTH] != length:  # padding may mirror any pixel
        first, end = 0, length
    first, end = max(first, 0), min(end, length)
    axis[SOURCE_FIRST] = axis[SOURCE_START] + (first if axis[SOURCE_STEP] > 0 else 1 - end)
    axis[SOURCE_END] = axis[SOURCE_FIRST] + end - first


@inline
def shift_source(axis: Indices, lost: int) -> None:
    """Adjust a window's axis to a source that has lost this many pixels at its start."""
    axis[SOURCE_START] -= lost
    axis[SOURCE_FIRST] -= lost
    axis[SOURCE_END] -= lost


@kernel(nogil=False)
def draw_windows(program: NDArray[np.float64], keys: Keys, sizes: Indices) -> Indices:
    """Draw the window of each image. `sizes` has a height and width for each, or one pair for all."""
    windows = np.zeros((len(keys), 2, FIELDS), np.int64)
    draw_into(windows, program, keys, sizes)
    return windows


@inline
def draw_into(windows: Indices, program: NDArray[np.float64], keys: Keys, sizes: Indices) -> None:
    """Fill in windows that are all zero. In the kernel itself, counting references to views would take most time."""
    for i in range(len(keys)):
        window = windows[i]
        for a in range(2):
            window[a, LENGTH], window[a, STEP] = sizes[i % len(sizes), a], 1
        resized = False
        for number in range(len(program)):
            code, args = int(program[number, 0]), program[number, 2:]
            key = derive(keys[i], int(program[number, 1]))
            height, width = window[0, LENGTH], window[1, LENGTH]
            if code == FLIP:
                axis = window[int(args[0])]
                if uniform(key, 0, 0.0, 1.0) < args[1]:
                    axis[START] += (axis[LENGTH] - 1) * axis[STEP]
                    axis[STEP] = -axis[STEP]
            elif code in (CROP_AREA, CROP_AT):
                box = int(args[0]), int(args[1]), int(args[2]), int(args[3])
                if code == CROP_AREA:
                    box = _draw_area(key, height, width, args)
                for a in range(2):
                    _crop(window[a], box[a], box[2 + a])
            elif code <= CROP_RANDOM:
                if args[0] > height or args[1] > width:
                    window[0, REFUSED] = number + 1
                    break
                for a in range(2):
                    spare = window[a, LENGTH] - int(args[a])
                    offset = round(spare / 2) if code == CROP_CENTER else below(key, a, spare + 1)
                    _crop(window[a], offset, int(args[a]))
            else:
                resized = code <= RESIZE_SHORT
                size = int(args[0]), int(args[1])
                if code == RESIZE_SHORT:
                    size = _fit_short_side(height, width, size[0], size[1])
                for a in range(2):
                    before, length = 0, size[a]
                    if code == PAD:
                        length = window[a, LENGTH] + size[a] + int(args[2 + a])
                        lack = max(0, int(args[4 + a]) - length)
                        before, length = size[a] + lack, length + 2 * lack
                    elif code == PAD_CENTER:
                        length = max(size[a], window[a, LENGTH])
                        before = (length - window[a, LENGTH]) // 2
                    _start_output(window[a], before, length)
        for a in range(2):
            if window[a, FULL_LENGTH] == 0:
                _start_output(window[a], 0, window[a, LENGTH])
            _bound_source(window[a], resized)
