"""Albumentations' transforms on OpenCV's arrays.

The library moves the image and its targets itself, and what is saved here is mostly copying. None of this needs the
kernels. `readers/albumentations.py` has the crop that spares decoding.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.lookup import RAMP
from stoker.torch.fusion.substitutes import is_unpatched, substitute

_normalising_check, _reversing_check = Check("Normalize of Albumentations"), Check("reversal of channels")


def _is_rgb(image: Any) -> bool:
    return type(image) is np.ndarray and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size > 0


@substitute("albumentations.core.transforms_interface", "BasicTransform.__call__")
def _transform(original: Callable[..., Any]) -> Callable[..., Any]:
    if not is_unpatched(original):
        return original

    @functools.wraps(original)
    def call(self: Any, /, *arguments: Any, **targets: Any) -> Any:
        if (current := fetch.current()) is None:
            return original(self, *arguments, **targets)
        with current.step(type(self).__name__) as step:
            shortcuts, result = current.shortcuts, original(self, *arguments, **targets)
            step.is_fused = current.shortcuts > shortcuts
        return result

    return call


@substitute("albucore.functions", "normalize_lut")
def _normalize(original: Callable[..., Any]) -> Callable[..., Any]:
    """The library looks up each channel in a copy of its own, and merges the three."""

    @functools.wraps(original)
    def normalize_lut(image: Any, *settings: Any, **named: Any) -> Any:
        current = fetch.current()
        is_plain = not named and all(type(each) in (np.ndarray, float, int) for each in settings)
        if not (current and is_plain and _is_rgb(image)) or _normalising_check.has_failed:
            return original(image, *settings, **named)
        key = original, *((each.dtype, each.shape, each.tobytes()) for each in map(np.asarray, settings))
        if key not in current.cache:
            current.cache[key] = original(RAMP.transpose(1, 2, 0).copy(), *settings).reshape(1, 256, 3)
        table = current.cache[key]
        current.shortcuts += 1
        return _normalising_check.run(
            lambda: sys.modules["cv2"].LUT(image, table, current.pool.empty(image.shape, table.dtype)),
            lambda: original(image, *settings),
        )

    return normalize_lut


@substitute("albumentations.core.transforms_interface", "ensure_contiguous_output")
def _contiguous(original: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy copies `image[..., ::-1]` byte by byte, which takes half as long as decoding it."""

    @functools.wraps(original)
    def ensure_contiguous_output(value: Any) -> Any:
        if not (_is_rgb(value) and value.strides[1:] == (3, -1) and fetch.current()):
            return original(value)
        cv2 = sys.modules["cv2"]
        return _reversing_check.run(lambda: cv2.cvtColor(value[..., ::-1], cv2.COLOR_BGR2RGB), lambda: original(value))

    return ensure_contiguous_output
