"""Albumentations' `Compose`, given an image that `cv2.imread` has not decoded yet.

If it begins with a crop, the library draws the box and moves the targets as usual, with a blank array of the image's
shape. Only that box is then decoded.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels, Window
from stoker.torch.fusion.substitutes import is_unpatched, substitute
from stoker.torch.fusion.tensors import refuse_attribute

# These draw their box without a look at the image's pixels, and read none outside it.
_CROPS = frozenset(
    [
        "AtLeastOneBBoxRandomCrop",
        "BBoxSafeRandomCrop",
        "CenterCrop",
        "Crop",
        "CropNonEmptyMaskIfExists",
        "RandomCrop",
        "RandomResizedCrop",
        "RandomSizedBBoxSafeCrop",
        "RandomSizedCrop",
    ]
)
_OF_CROPS = "__call__", "should_apply", "update_transform_params", "get_params_dependent_on_data", "apply_with_params"
_BLANK = "the blank array of Albumentations"  # its key in a fetch's cache
_cropping_check = Check("crop for Albumentations")


@dataclass(frozen=True, slots=True)
class UndecodedArray:
    """An image on its way from `cv2.imread` to a `Compose`. It is no array, so no code can read wrong pixels of it."""

    window: Window
    is_bgr: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.window.rows.length, self.window.columns.length, 3

    def array(self, box: tuple[int, ...] = ()) -> Pixels:
        """Decode all of it, or a box of Pillow's form."""
        return self._in_order(fetch.kernels().render(self.window.cropped(*box) if box else self.window))

    def by_opencv(self) -> Pixels:
        """Have the library decode all of it."""
        return self._in_order(np.array(self.window.source.by_pillow()))

    def _in_order(self, rgb: Pixels) -> Pixels:
        cv2 = sys.modules["cv2"]
        pixels: Pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) if self.is_bgr else rgb
        return pixels

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(name, np.ndarray)


def decoded(value: Any) -> Any:
    """Return the array of an undecoded image, and any other value as it is."""
    return value.array() if type(value) is UndecodedArray else value


def takes_undecoded(callee: Any) -> bool:
    """Whether it is a `Compose` whose call comes straight to the substitute below."""
    is_compose = type(callee) is getattr(sys.modules.get("albumentations.core.composition"), "Compose", None)
    return is_compose and getattr(type(callee).__call__, "__globals__", None) is globals()


def _begins_with_crop(compose: Any) -> bool:
    """Whether the first code to get the image will certainly be one of the library's own crops."""
    if type(compose.transforms) not in (list, tuple) or not compose.transforms or _cropping_check.has_failed:
        return False
    crop = compose.transforms[0]
    if type(crop).__name__ not in _CROPS or not type(crop).__module__.startswith("albumentations."):
        return False
    methods = [compose.preprocess, crop._key2func["image"], *(getattr(crop, name) for name in _OF_CROPS)]
    return min(compose.p, crop.p) >= 1 and not crop.replay_mode and all(map(is_unpatched, methods))


@substitute("albumentations.core.composition", "Compose.__call__")
def _compose(original: Callable[..., Any]) -> Callable[..., Any]:
    if not is_unpatched(original):
        return original

    @functools.wraps(original)
    def compose(self: Any, /, *arguments: Any, **targets: Any) -> Any:
        current, image = fetch.current(), targets.get("image")
        if current is None or type(image) is not UndecodedArray or not _begins_with_crop(self):
            return original(self, *map(decoded, arguments), **{name: decoded(each) for name, each in targets.items()})
        blank = np.ndarray(image.shape, np.uint8, bytes(1), strides=(0, 0, 0))
        targets = {name: blank if name == "image" else decoded(each) for name, each in targets.items()}
        current.cache[_BLANK] = blank, image
        try:
            result = original(self, *arguments, **targets)
        finally:
            is_cropped = current.cache.pop(_BLANK, None) is None
        if is_cropped:
            return result
        _cropping_check.fail("was not called where the library used to call it")
        return original(self, *arguments, **targets | {"image": image.array()})

    return compose


@substitute("albumentations.core.transforms_interface", "BasicTransform.apply_with_params")
def _apply(original: Callable[..., Any]) -> Callable[..., Any]:
    if not is_unpatched(original):
        return original

    @functools.wraps(original)
    def apply_with_params(self: Any, params: Any, /, *arguments: Any, **targets: Any) -> Any:
        current = fetch.current()
        if current is None or _BLANK not in current.cache or targets.get("image") is not current.cache[_BLANK][0]:
            return original(self, params, *arguments, **targets)
        _, image = current.cache.pop(_BLANK)
        left, top, right, bottom = box = tuple(params.get("crop_coords", (0, 0, 0, 0)))
        is_inside = 0 <= left < right <= image.shape[1] and 0 <= top < bottom <= image.shape[0]
        if params.get("pad_params") or not (is_inside and all(isinstance(each, int | np.integer) for each in box)):
            return original(self, params, *arguments, **targets | {"image": image.array()})
        height, width = int(bottom - top), int(right - left)
        of_part = params | {"crop_coords": (0, 0, width, height), "shape": (height, width, 3)}
        cropped = _cropping_check.run(
            lambda: original(self, of_part, image=image.array(tuple(map(int, box))))["image"],
            lambda: original(self, params, image=image.by_opencv())["image"],
        )
        current.shortcuts += not _cropping_check.has_failed
        return original(self, params, *arguments, **targets | {"image": None}) | {"image": cropped}

    return apply_with_params
