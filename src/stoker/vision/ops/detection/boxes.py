"""Operators that look at boxes, and drop objects: `RandomIoUCrop` and `SanitizeBoundingBoxes`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.conventions import MASKS
from stoker.data.spec.arguments import whole_number
from stoker.errors import UsageError
from stoker.kernels.image import window as w
from stoker.kernels.keys import derive_key
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.ops.detection.draws import uniforms
from stoker.vision.passes import Objects, Size
from stoker.vision.targets.sample import Targets
from stoker.vision.window import Chain

_MOST_ROUNDS = 100  # torchvision would go on for ever if no option can be met


class RandomIoUCrop(ImageOperator):
    """Crop a random part that overlaps some object enough, as SSD does. Objects whose centres lie outside are dropped.

    An image without objects stays whole.

    Args:
        min_scale: The least share of each side that is kept.
        max_scale: The most.
        min_aspect_ratio: The least width over height of the crop.
        max_aspect_ratio: The most.
        sampler_options: The least intersections over union to choose from. At 1, the image stays whole.
        trials: How many crops are tried before another option is chosen.
    """

    _moves_pixels = _is_random = _drops = True

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
    ) -> None:
        self._scales = arguments.interval("(min_scale, max_scale)", (min_scale, max_scale), 0, 1)
        ratios = min_aspect_ratio, max_aspect_ratio
        self._ratios = arguments.positive_interval("(min_aspect_ratio, max_aspect_ratio)", ratios)
        options = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if sampler_options is None else arguments.listed(sampler_options)
        self._options = arguments.numbers("sampler_options", options, (max(1, len(options)),), 0, math.inf)
        self._trials = whole_number("trials", trials, 1)

    def _crop_for(self, key: int, size: Size, objects: Objects) -> list[float]:
        boxes, (low, high) = objects.boxes("RandomIoUCrop").astype(np.float64), self._scales
        centres, areas = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        whole = np.array(size[::-1])
        for attempt in range(_MOST_ROUNDS if len(boxes) else 0):
            draws = uniforms(derive_key(key, attempt), 1 + 4 * self._trials)
            if (least := self._options[int(draws[0] * len(self._options))]) >= 1:
                break
            scales, places = draws[1:].reshape(2, -1, 1, 2)  # each is trials x 1 x (across, down)
            sides = np.floor(whole * (low + (high - low) * scales))
            starts = np.floor((whole - sides) * places)
            inside = ((starts < centres) & (centres < starts + sides)).all(axis=2) & (areas > 0)
            shared = (np.minimum(boxes[:, 2:], starts + sides) - np.maximum(boxes[:, :2], starts)).prod(axis=2)
            overlaps = inside & (shared >= least * (areas + sides.prod(axis=2) - shared))
            widths, heights = sides[:, 0].T
            fits = overlaps.any(axis=1) & (self._ratios[0] * heights <= widths) & (widths <= self._ratios[1] * heights)
            if fits[trial := fits.argmax()]:
                objects.keep(inside[trial], "RandomIoUCrop")
                return [*starts[trial, 0, ::-1], heights[trial], widths[trial]]
        return [0, 0, *size]

    def _add_to(self, chain: Chain, salt: int) -> None:
        chain.select(w.CROP_AT, salt, rule=self._crop_for)
        chain.least_size = 0, 0


class SanitizeBoundingBoxes(ImageOperator):
    """Drop the objects whose boxes are too small or lie outside the image, each with all of its fields.

    Put it after the last crop or warp, which leave an object that has gone as a box of no area.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area.
        labels_getter: Accepted for torchvision's sake, and not used, since every field of an object goes with it.
        drop_crowds: Whether to drop the objects whose "iscrowd" is set, too.
        tighten: Whether to replace each box by the one around its mask first. A cropped or turned box is looser.
    """

    _drops = True

    def __init__(
        self,
        min_size: float = 1.0,
        min_area: float = 1.0,
        labels_getter: Any = "default",
        *,
        drop_crowds: bool = False,
        tighten: bool = False,
    ) -> None:
        [self._min_size] = arguments.numbers("min_size", min_size, (1,), 0, math.inf)
        [self._min_area] = arguments.numbers("min_area", min_area, (1,), 0, math.inf)
        self._drops_crowds, self._tightens = bool(drop_crowds), bool(tighten)

    def _add_to(self, chain: Chain, salt: int) -> None:
        """It touches no pixel."""

    def _edit(self, targets: Targets) -> None:
        name = type(self).__name__
        boxes, (height, width) = targets.boxes(name), targets.size
        if self._tightens:
            targets.object_fields(name)
            if (masks := targets.first(MASKS)) is None:
                raise UsageError(f'{name}(tighten=True) needs "masks". Open the data with task="instances".')
            for box, mask in zip(boxes, targets.values[masks].planes(), strict=True):
                [columns], [rows] = mask.any(axis=0).nonzero(), mask.any(axis=1).nonzero()
                box[:] = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else 0
        left, top, right, bottom = boxes.T
        across, down = right - left, bottom - top
        areas = across * down
        kept = (np.minimum(across, down) >= self._min_size) & (areas >= self._min_area) & (areas > 0)
        kept &= (np.minimum(left, top) >= 0) & (right <= width) & (bottom <= height)
        if self._drops_crowds and "iscrowd" in targets.object_fields(name):
            kept &= np.asarray(targets.values["iscrowd"]) == 0
        targets.keep(kept, name)
