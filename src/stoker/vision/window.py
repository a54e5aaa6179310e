"""The pass that crops, pads or resizes, flips and normalises at once, and the rule for what joins it."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, UsageError
from stoker.kernels import window as w
from stoker.kernels.gather import gather
from stoker.kernels.pixels import CONSTANT, flat_input, layout_of
from stoker.kernels.randomness import Indices, Keys
from stoker.kernels.resample import resample, resample_floats
from stoker.vision.arguments import fill_for, per_channel
from stoker.vision.passes import Form, Pass, Stack

_ANY_KEY = np.zeros(1, np.uint64)


class Resizing(NamedTuple):
    method: int
    antialias: bool


class Padding(NamedTuple):
    border: int = CONSTANT
    fill: tuple[float, ...] = (0.0,)


class Scaling(NamedTuple):
    """(value - mean) / std for each channel, with grey levels first divided by 255."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    largest_mean: float = 0.0  # of the operator, which may subtract a mean image in a later pass


@functools.lru_cache(maxsize=64)
def _constants(
    scaling: Scaling | None, fill: tuple[float, ...], channels: int, planar: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None, NDArray[Any]]:
    """Each channel's scale and bias, the table of all 256 results, and the fill as it is written."""
    filler = fill_for(fill, channels, planar)
    if scaling is None:
        return np.zeros((channels, 2), np.float32), None, filler
    if scaling.largest_mean > 2 and not planar:
        raise UsageError(
            f"Normalize's mean reaches {scaling.largest_mean:g}, but its scale is 0 to 1. Divide it, and std, by 255."
        )
    mean = per_channel("Normalize's mean", scaling.mean, channels)
    std = per_channel("Normalize's std", scaling.std, channels)
    normal = np.stack([1 / (std if planar else 255 * std), -mean / std], axis=1).astype(np.float32)
    if planar:
        return normal, None, filler
    # A multiplication and an addition in float32, exactly as the resize kernel does them.
    table = np.arange(256, dtype=np.float32) * normal[:, :1] + normal[:, 1:]
    return normal, table, table[np.arange(channels), filler]


class Window(Pass):
    def __init__(self) -> None:
        self.program = np.empty((0, w.WIDTH))
        self.resizing: Resizing | None = None
        self.padding: Padding | None = None
        self.scaling: Scaling | None = None

    def place(self, keys: Keys, sizes: Indices) -> Indices:
        return w.place(self.program, keys, sizes)

    def placed_form(self, form: Form, window: list[list[int]]) -> Form:
        height, width = window[0][w.LENGTH], window[1][w.LENGTH]
        if refused := window[0][w.REFUSED]:
            crop_height, crop_width = self.program[refused - 1, 2:4]
            raise DataError(
                f"the image is {height} x {width}, too small for RandomCrop's {crop_height:.0f} x "
                f"{crop_width:.0f}. Resize it first, or pass pad_if_needed=True."
            )
        return Form(height, width, form.channels, form.planar or self.scaling is not None)

    def result(self, form: Form) -> Form:
        # Draws move a window but never change its final size, so any key will do.
        return self.placed_form(form, self.place(_ANY_KEY, np.array([form[:2]]))[0].tolist())

    def run(self, images: Stack, keys: Keys, out: Stack) -> None:
        self.render(images, self.place(keys, np.array([images.form[:2]])), out)

    def render(self, images: Stack, windows: Indices, out: Stack) -> None:
        source, rows = images
        layout, planar = layout_of(source), source.itemsize > 1
        border, fill = self.padding or Padding()
        normal, table, filler = _constants(self.scaling, fill, layout[2], planar)
        flat, target = flat_input(source), out.array.reshape(-1)
        if self.resizing is None:
            gather(flat, layout, rows, windows, border, filler, table, target, layout_of(out.array), out.rows)
        elif planar:
            resample_floats(flat.reshape(source.shape), rows, windows, *self.resizing, *out)
        else:
            resample(flat, layout, rows, windows, *self.resizing, normal, target, out.rows)
        if planar and self.scaling is not None:
            out.array[out.rows] = out.array[out.rows] * normal[:, :1, None] + normal[:, 1:, None]


class Chain:
    """Passes under construction. An operator joins the last window if that gives the very same pixels."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.least_size = 0, 0  # that images are sure to have by now

    def add(self, step: Pass) -> None:
        self.passes.append(step)

    def _window(self, for_new_pixels: bool) -> Window:
        last = self.passes[-1] if self.passes else None
        if isinstance(last, Window) and not (for_new_pixels and (last.resizing or last.padding or last.scaling)):
            return last
        self.add(window := Window())
        return window

    @staticmethod
    def _instruct(window: Window, *instruction: float) -> None:
        window.program = np.vstack([window.program, np.pad(instruction, (0, w.WIDTH - len(instruction)))])

    def select(self, code: int, salt: int, *args: float) -> None:
        """Crop to a fixed size, or flip. These commute with scaling, so they always join."""
        self._instruct(self._window(for_new_pixels=False), code, salt, *args)

    def resize(self, resizing: Resizing, code: int, *args: float, crop: tuple[float, ...] = ()) -> None:
        """`crop` is an instruction whose size is random. It shares this window, so no pass ends on it."""
        window = self._window(for_new_pixels=True)
        window.resizing = resizing
        if crop:
            self._instruct(window, *crop)
        self._instruct(window, code, 0, *args)

    def pad(self, padding: Padding, code: int, *args: float) -> None:
        window = self._window(for_new_pixels=True)
        window.padding = padding
        self._instruct(window, code, 0, *args)

    def scale(self, scaling: Scaling) -> None:
        if self._window(for_new_pixels=False).scaling is not None:
            self.add(Window())
        self._window(for_new_pixels=False).scaling = scaling
