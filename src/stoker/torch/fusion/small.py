"""Pads, crops and flips of a small Pillow image, and the steps that then make it a tensor, as one step on an array.

On an image of CIFAR's size the libraries' Python takes far longer than the pixels do. So such steps are read once for
each batch, and again only if the dataset changes one of them.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.torch.fusion import geometry, lookup
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels
from stoker.torch.fusion.draws import Draws, checked
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.pillow import CHANNELS, is_image

Move = Callable[[Pixels], Pixels]  # of C x H x W planes
_MOST_PIXELS = 96 * 96
_PADDING_MODES = "constant", "edge", "reflect", "symmetric"
_FLIPS = {"RandomHorizontalFlip": np.s_[:, :, ::-1], "RandomVerticalFlip": np.s_[:, ::-1]}
_MOVES = "Pad", "RandomCrop", *_FLIPS
_check = Check("chain for small images", lookup.same_tensors)


class _Unknown(Exception):
    """The library must see to a step's settings."""


def _whole_numbers(values: Any, *lengths: int) -> list[int]:
    values = list(values) if type(values) in (tuple, list) else [values]
    if len(values) not in lengths or not all(type(each) is int and each >= 0 for each in values):
        raise _Unknown
    return values  # type: ignore[no-any-return]


def _padding(step: Any, shape: list[int]) -> Move:
    """Return the move that pads as this step does, and grow the shape by it."""
    left, top, right, bottom = (_whole_numbers(step.padding, 1, 2, 4) * 4)[:4]
    if geometry.is_v2(step) and type(step).__name__ == "RandomCrop":  # it keeps them in torch's order
        top, right = right, top
    channels, height, width = shape
    shape[1:] = top + height + bottom, left + width + right
    if step.padding_mode not in _PADDING_MODES:
        raise _Unknown
    if step.padding_mode != "constant":
        rows = np.pad(np.arange(height), (top, bottom), step.padding_mode)
        columns = np.pad(np.arange(width), (left, right), step.padding_mode)
        return lambda planes: planes.take(columns, 2).take(rows, 1)
    fill = _whole_numbers(step.fill, 1, channels)
    if max(fill) > 255 or (geometry.is_v2(step) and step._fill not in ({"others": fill}, {"others": step.fill})):
        raise _Unknown
    canvas = np.empty(shape, np.uint8)
    canvas[:], inside = np.reshape(fill, (-1, 1, 1)), canvas[:, top : top + height, left : left + width]

    def pad(planes: Pixels) -> Pixels:
        inside[:] = planes
        return canvas

    return pad


def _crop(step: Any, shape: list[int], draws: Draws) -> Move:
    """Return the move that crops as this step does, and shrink the shape to it."""
    height, width = _whole_numbers(step.size, 2)
    tops, lefts = shape[1] - height + 1, shape[2] - width + 1
    if min(tops, lefts) < 1 or min(height, width) < 2:
        raise _Unknown
    shape[1:] = height, width
    # v2 draws for each axis that leaves a choice, and the classic step for both if either does.
    draws_top, draws_left = (tops > 1, lefts > 1) if geometry.is_v2(step) else [tops * lefts > 1] * 2

    def crop(planes: Pixels) -> Pixels:
        top, left = draws.below(tops) if draws_top else 0, draws.below(lefts) if draws_left else 0
        return planes[:, top : top + height, left : left + width]

    return crop


def _flip(flipped: Any, p: float, draws: Draws, planes: Pixels) -> Pixels:
    return planes[flipped] if draws.is_below(p) else planes


def _moves(step: Any, shape: list[int], draws: Draws) -> list[Move]:
    if (name := type(step).__name__) in _FLIPS:
        if type(step.p) not in (int, float):
            raise _Unknown
        return [functools.partial(_flip, _FLIPS[name], float(step.p), draws)]
    padding = [] if step.padding is None else [_padding(step, shape)]
    return padding if name == "Pad" else [*padding, _crop(step, shape, draws)]


def _frozen(value: Any) -> Any:
    """Return a value that stays equal to this one only while that does not change."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_frozen, value))
    if isinstance(value, dict | set):
        return copy.copy(value)
    return _ArrayValues(value) if hasattr(value, "tolist") and not isinstance(value, np.generic) else value


class _ArrayValues:
    """Equals an array or a tensor while that has the values that it had."""

    __array_ufunc__ = None  # or NumPy would compare each element with this object

    def __init__(self, array: Any) -> None:
        self._array, self._read, self._values = array, array.tolist, array.tolist()

    def __eq__(self, other: object) -> bool:
        return other is self._array and bool(self._read() == self._values)


class SmallChain:
    """The first `count` of some steps, for images of one mode and size. There are none if it cannot be fused."""

    def __init__(self, steps: Sequence[Any], like: Any, owner: FusedFetch) -> None:
        self._owner, self._moves = owner, list[Move]()
        self._shape = like.height, like.width, CHANNELS[like.mode]
        shape, end, draws = [CHANNELS[like.mode], like.height, like.width], 0, Draws.of(owner)
        try:
            while end < len(steps) and (name := type(steps[end]).__name__) in _MOVES:
                if draws is None or not geometry.is_known(steps[end], name, owner):
                    raise _Unknown
                self._moves += _moves(steps[end], shape, draws)
                end += 1
            pointwise = lookup.count_pointwise(steps, end, like) if end < len(steps) else 0
        except _Unknown:
            pointwise = 0
        self._table = lookup.table_for(steps[end : end + pointwise], like, owner) if pointwise else None
        self.count = 0 if self._table is None else end + pointwise
        self._steps = list(steps[: self.count])
        self._settings = [{name: _frozen(value) for name, value in vars(step).items()} for step in self._steps]
        self.name = " + ".join(type(step).__name__ for step in self._steps)

    def is_current(self, steps: Sequence[Any]) -> bool:
        """Whether the steps are as they were. A dataset may change them from sample to sample."""
        try:
            return self._steps == list(steps[: self.count]) and self._settings == list(map(vars, self._steps))
        except (ValueError, RuntimeError):  # a setting has become an array or a tensor
            return False

    def run(self, image: Any) -> Any:
        """Return the tensor that the steps would make of the image."""
        return checked(_check, lambda: self._fused(image), lambda: lookup.as_written(self._steps, image))

    @property
    def is_sound(self) -> bool:
        """Whether such chains have always agreed with the library."""
        return not _check.has_failed

    def _fused(self, image: Any) -> Any:
        assert self._table is not None
        planes = np.ndarray(self._shape, np.uint8, image.tobytes()).transpose(2, 0, 1)
        for move in self._moves:
            planes = move(planes)
        return self._table.apply_to_small(planes, self._owner)


def small_chain(steps: Sequence[Any], value: Any, owner: FusedFetch) -> SmallChain | None:
    """Return the chain that these steps begin with, if the value is a small image whose pixels Pillow has."""
    if not is_image(value) or value.width * value.height > _MOST_PIXELS or value.mode not in CHANNELS:
        return None
    if _check.has_failed or not type(value).__module__.startswith("PIL.") or value.palette:
        return None
    if getattr(value, "tile", None) or type(vars(value).get("_im")).__name__ != "ImagingCore":
        return None  # it is not loaded yet, is closed, or is deferred and only a part may be needed
    key = SmallChain, id(steps[0]), len(steps), value.mode, value.size, torch.get_default_dtype()
    if (chain := owner.cache.get(key)) is None or not chain.is_current(steps):
        chain = owner.cache[key] = SmallChain(steps, value, owner)
    return chain if chain.count else None
