"""Pillow's `ImageOps.expand`, on which torchvision's pads rest. Only the part that a later crop leaves is made."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.deferred import Pixels, Window
from stoker.torch.fusion.operators.plans import is_plain
from stoker.torch.fusion.operators.warps import as_bytes
from stoker.torch.fusion.pillow import DeferredCore, as_image, deferred_core
from stoker.torch.fusion.substitutes import is_unpatched, substitute


@dataclass(frozen=True)
class _Padded:
    """An image at `top` and `left` on a canvas of one colour, as the source of windows."""

    core: DeferredCore
    top: int
    left: int
    colour: Pixels
    expand: Callable[[Any], Any]

    def region(self, top: int, left: int, bottom: int, right: int) -> tuple[Pixels, int, int]:
        canvas = np.empty((bottom - top, right - left, len(self.colour)), np.uint8)
        canvas[0] = self.colour
        canvas[1:] = canvas[0]
        (width, height), x, y = self.core.size, left - self.left, top - self.top
        x0, y0, x1, y1 = box = max(x, 0), max(y, 0), min(right - self.left, width), min(bottom - self.top, height)
        if x0 < x1 and y0 < y1:
            canvas[y0 - y : y1 - y, x0 - x : x1 - x] = self.core.crop(box).pixels()
        return canvas, top, left

    def by_pillow(self) -> Any:
        return self.expand(as_image(self.core.pixels()))


@substitute("PIL.ImageOps", "expand")
def _expand(original: Callable[..., Any]) -> Callable[..., Any]:
    if not is_unpatched(original):
        return original

    @functools.wraps(original)
    def expand(image: Any, border: Any = 0, fill: Any = 0) -> Any:
        owner, core, sides = fetch.current(), deferred_core(image), border if type(border) is tuple else (border,) * 4
        is_border = len(sides) in (2, 4) and all(type(side) is int and side >= 0 for side in sides)
        is_fill = all(type(each) is int for each in (fill if type(fill) is tuple else [fill]))
        if core is None or core.owner is not owner or not (is_border and is_fill and is_plain(image)):
            return original(image, border, fill)
        (left, top, right, bottom), colour = (sides * 2)[:4], as_bytes(fill, image.mode)
        source = _Padded(core.copy(), top, left, colour, lambda whole: original(whole, border, fill))
        window = Window.whole(source, top + image.height + bottom, left + image.width + right, len(colour))
        return sys.modules["PIL.Image"].Image()._new(DeferredCore(window, core.owner))

    return expand
