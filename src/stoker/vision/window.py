"""The pass that crops, pads or resizes, flips and normalises at once, and the rule for what joins it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, UsageError
from stoker.kernels import window as w
from stoker.kernels.gather import gather, gather_floats, gather_scaled
from stoker.kernels.output import convert
from stoker.kernels.pixels import CONSTANT, flat_input, flat_output
from stoker.kernels.randomness import Indices, Keys
from stoker.kernels.resample import resample, resample_floats, resample_scaled
from stoker.kernels.simd import HAS_FLOAT16
from stoker.vision.arguments import fill_for, per_channel
from stoker.vision.passes import PLAIN_FLOATS, Form, Pass, Stack, Storage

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


class Casting(NamedTuple):
    storage: Storage
    scale: bool  # whether grey levels are divided by 255, if they have not been yet


_LEVELS_AS_THEY_ARE = Scaling((0.0,), (1 / 255,))
UNIT_SCALE = Scaling((0.0,), (1.0,))


def _normal(scaling: Scaling, channels: int, planar: bool) -> NDArray[np.float32]:
    """Each channel's scale and bias."""
    if scaling.largest_mean > 2 and not planar:
        raise UsageError(
            f"Normalize's mean reaches {scaling.largest_mean:g}, but its scale is 0 to 1. Divide it, and std, by 255."
        )
    mean = per_channel("Normalize's mean", scaling.mean, channels)
    std = per_channel("Normalize's std", scaling.std, channels)
    return np.stack([1 / (std if planar else 255 * std), -mean / std], axis=1).astype(np.float32)


class Render:
    """A window's kernel for uint8 images, with the arguments that are the same for all."""

    def __init__(self, function: Callable[..., None], *constants: Any) -> None:
        self._function, self._constants = function, constants

    def target(self, out: NDArray[Any]) -> NDArray[Any]:
        """`out` as a call takes it."""
        return flat_output(out)

    def __call__(self, images: Any, rows: Indices, windows: Indices, target: Any, slots: Indices) -> None:
        """`images` is one image, or a stack. It is read-only, because Numba would compile again for writable ones."""
        images = images.reshape(-1, *images.shape[-3:])
        images.setflags(write=False)
        self._function(images, rows, windows, target, slots, *self._constants)


class _ThroughFloats(Render):
    """For images that are float32 already, and for types that the processor cannot write."""

    def __init__(self, window: "Window", channels: int, planar: bool) -> None:
        self._window, self._scaling = window, window.scaling and _normal(window.scaling, channels, planar)
        self._bytes = None if planar else window.render_bytes(channels, interleaved=False)
        border, fill = window.padding or Padding()
        if window.resizing is not None:
            super().__init__(resample_floats, *window.resizing)
        else:
            super().__init__(gather_floats, border, fill_for(fill, channels, planar))

    def target(self, out: NDArray[Any]) -> NDArray[Any]:
        return out

    def __call__(self, images: Any, rows: Indices, windows: Indices, target: Any, slots: Indices) -> None:
        channels, (height, width) = images.shape[-1 if self._bytes else -3], windows[0, :, w.LENGTH]
        floats = np.empty((len(rows), channels, height, width), np.float32)
        if self._bytes is not None:
            self._bytes(images, rows, windows, floats.reshape(-1), np.arange(len(rows)))
        else:
            self._function(flat_input(images).reshape(-1, *images.shape[-3:]), rows, windows, floats, *self._constants)
            if self._scaling is not None:
                floats *= self._scaling[:, :1, None]
                floats += self._scaling[:, 1:, None]
        _store(floats, self._window.casting, target, slots)


def _store(floats: NDArray[np.float32], casting: Casting | None, out: NDArray[Any], slots: Indices) -> None:
    last = casting is not None and casting.storage.channels_last
    if casting is None or not _can_write(out.dtype):
        out[slots] = floats.transpose(0, 2, 3, 1) if last else floats
    else:
        convert(flat_input(floats), floats.shape[1], floats[0, 0].size, last, flat_output(out), slots)


def _can_write(dtype: np.dtype[Any]) -> bool:
    return HAS_FLOAT16 or dtype != np.float16


class Window(Pass):
    def __init__(self) -> None:
        self.program = np.empty((0, w.WIDTH))
        self.resizing: Resizing | None = None
        self.padding: Padding | None = None
        self.scaling: Scaling | None = None
        self.casting: Casting | None = None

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
        if self.casting is not None and self.casting.storage != PLAIN_FLOATS:
            return Form(height, width, form.channels, True, self.casting.storage)
        return Form(height, width, form.channels, form.planar or bool(self.scaling or self.casting))

    def result(self, form: Form) -> Form:
        # Draws move a window but never change its final size, so any key will do.
        return self.placed_form(form, self.place(_ANY_KEY, np.array([form[:2]]))[0].tolist())

    def run(self, images: Stack, keys: Keys, out: Stack) -> None:
        form = images.form
        if form.planar and self.casting and not (len(self.program) or self.scaling):
            whole = np.array_equal(images.rows, np.arange(len(images.array)))
            _store(images.array if whole else images.array[images.rows], self.casting, *out)
            return
        render = _renderer(self, form.channels, form.planar)
        render(*images, self.place(keys, np.array([form[:2]])), render.target(out.array), out.rows)

    def renderer(self, channels: int, planar: bool) -> Render:
        return _renderer(self, channels, planar)

    def render_bytes(self, channels: int, interleaved: bool) -> Render:
        border, fill = self.padding or Padding()
        how = self.resizing or (border, fill_for(fill, channels, planar=False))
        scaling = self.scaling or (self.casting and (UNIT_SCALE if self.casting.scale else _LEVELS_AS_THEY_ARE))
        if not scaling:
            return Render(resample if self.resizing else gather, *how)
        normal = _normal(scaling, channels, planar=False)
        return Render(resample_scaled if self.resizing else gather_scaled, *how, normal, interleaved)


@functools.lru_cache(maxsize=64)
def _renderer(window: Window, channels: int, planar: bool) -> Render:
    storage = window.casting.storage if window.casting else PLAIN_FLOATS
    if planar or not _can_write(storage.dtype):
        return _ThroughFloats(window, channels, planar)
    return window.render_bytes(channels, storage.channels_last)


class Chain:
    """Passes under construction. An operator joins the last window if that gives the very same pixels."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.least_size = 0, 0  # that images are sure to have by now

    def add(self, step: Pass) -> None:
        casting = getattr(self.passes[-1], "casting", None) if self.passes else None
        if casting is not None and casting.storage != PLAIN_FLOATS:
            raise UsageError("Operators work on float32 with channels first. Put ToDtype after all the others.")
        self.passes.append(step)

    def _window(self, for_new_pixels: bool) -> Window:
        last: Any = self.passes[-1] if self.passes else None
        is_open = isinstance(last, Window) and last.casting is None
        if is_open and not (for_new_pixels and (last.resizing or last.padding or last.scaling)):
            window: Window = last
            return window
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

    def cast(self, casting: Casting) -> None:
        self._window(for_new_pixels=False).casting = casting
