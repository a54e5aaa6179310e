"""The pass that crops, pads or resizes, flips and normalises at once, and the rule for what joins it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError, UsageError
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.image import window as w
from stoker.kernels.image.pixels import HEIGHT, OFFSET, WIDTH
from stoker.kernels.keys import derive_key
from stoker.vision.passes import IDENTITY, PLAIN_FLOATS, ImageSpec, ImageStack, Move, Objects, Pass, Size
from stoker.vision.render import Casting, Padding, Render, Resizing, Scaling, renderer, store

CASTS_LAST = "Operators work on float32 with channels first. Put ToDtype after all the others."
_ANY_KEY, _ANY_IMAGE = np.zeros(1, np.uint64), ImageSpec(0, 0, 1, False)
Rule = Callable[[int, Size, Objects], Sequence[float]]  # an instruction's arguments, from a key and what it meets


class Window(Pass):
    """A pass of crops and flips, with at most one resize or padding, and then a scaling and a cast.

    `program` holds its instructions. `draw` reduces them to one window for each image, which `renderer` applies.
    `rules` has, by row, those whose arguments are worked out for each image.
    """

    def __init__(self) -> None:
        self.program = np.empty((0, w.WIDTH))
        self.rules: dict[int, Rule] = {}
        self.mask_fill: float | None = None
        self.resizing: Resizing | None = None
        self.padding: Padding | None = None
        self.scaling: Scaling | None = None
        self.casting: Casting | None = None

    @property
    def fixes_size(self) -> bool:
        """Whether its results have one size, whatever the size of the images."""
        return any(code in (w.CROP_CENTER, w.CROP_RANDOM, w.RESIZE) for code in self.program[:, 0].tolist())

    def draw(self, keys: Keys, sizes: Indices) -> Indices:
        """Draw the window of each image. `sizes` has a height and width for each, or one pair for all."""
        return w.draw_windows(self.program, keys, sizes)

    def window_spec(self, spec: ImageSpec, window: list[list[int]]) -> ImageSpec:
        """Return what an image of this spec becomes through a drawn window, or raise if it is too small for a crop."""
        height, width = window[0][w.LENGTH], window[1][w.LENGTH]
        if refused := window[0][w.REFUSED]:
            crop_height, crop_width = self.program[refused - 1, 2:4]
            raise DataError(
                f"the image is {height} x {width}, too small for RandomCrop's {crop_height:.0f} x "
                f"{crop_width:.0f}. Resize it first, or pass pad_if_needed=True."
            )
        if self.casting is not None and self.casting.storage != PLAIN_FLOATS:
            return ImageSpec(height, width, spec.channels, True, self.casting.storage)
        return ImageSpec(height, width, spec.channels, spec.planar or bool(self.scaling or self.casting))

    def result(self, spec: ImageSpec) -> ImageSpec:
        # Draws move a window but never change its final size, so any key will do.
        return self.window_spec(spec, self.draw(_ANY_KEY, np.array([spec[:2]]))[0].tolist())

    @property
    def varies(self) -> bool:
        return bool(self.rules)

    def with_program(self, program: Any) -> "Window":
        """Return a window with the same effects and these instructions, none of which is left to a rule."""
        window = Window.__new__(Window)
        window.__dict__ = self.__dict__ | {"program": program, "rules": {}}
        return window

    def settled(self, key: int, size: Size, objects: Objects) -> "Window":
        """Apply the rule of a window that has no other instruction."""
        program = self.program.copy()
        arguments = self.rules[0](derive_key(key, int(program[0, 1])), size, objects)
        program[0, 2 : 2 + len(arguments)] = arguments
        return self.with_program(program)

    def moves(self, key: Keys, size: Size) -> list[Move]:
        """Return the one move of a single operator's window. It would hide a crop that a padding follows."""
        [drawn] = self.draw(key, np.array([size]))
        axes = drawn.tolist()
        result = self.window_spec(_ANY_IMAGE, axes)[:2]
        (yy, y0), (xx, x0) = (_line_of(axis, self.resizing is not None) for axis in axes)
        if (matrix := (xx, 0.0, x0, 0.0, yy, y0)) == IDENTITY and result == size:
            return []
        return [Move(matrix, result, *(self.padding or Padding()), self.mask_fill, False, drawn, self.resizing)]

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        spec = images.spec
        if spec.planar and self.casting and not (len(self.program) or self.scaling):
            whole = np.array_equal(images.rows, np.arange(len(images.array)))
            store(images.array if whole else images.array[images.rows], self.casting.storage, out)
            return
        height, width, channels = spec[:3]
        places = np.empty((len(images.rows), 3), np.int64)
        places[:, OFFSET], places[:, HEIGHT], places[:, WIDTH] = (
            images.rows * (height * width * channels),
            height,
            width,
        )
        windows = self.draw(keys, places[:1, HEIGHT:].copy())
        self.renderer(spec.channels, spec.planar)(images.array, places, windows, out)

    def renderer(self, channels: int, planar: bool) -> Render:
        """Return the function that applies this pass's windows to such images."""
        return renderer((self.resizing, self.padding, self.scaling, self.casting), channels, planar)


def _line_of(axis: list[int], is_resized: bool) -> tuple[float, float]:
    """Return the slope and the offset from result to source along one axis. A reversed run starts at a far edge."""
    scale = axis[w.SOURCE_STEP] * (axis[w.SOURCE_LENGTH] / axis[w.FULL_LENGTH] if is_resized else 1.0)
    start = axis[w.START] + (axis[w.STEP] < 0) - axis[w.PAD_BEFORE]
    return scale * axis[w.STEP], axis[w.SOURCE_START] + (axis[w.SOURCE_STEP] < 0) + scale * start


def instruction(*numbers: float) -> list[float]:
    """Return a row of a window's program: a code, a salt and arguments."""
    return [*numbers, *[0.0] * (w.WIDTH - len(numbers))]


class Chain:
    """The passes that a chain of operators becomes. An operator joins the last window if that gives the same pixels."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.least_size = 0, 0  # that images are sure to have by now

    @property
    def last_window(self) -> Window | None:
        """The last pass, if it is a window."""
        return last if self.passes and isinstance(last := self.passes[-1], Window) else None

    def add(self, step: Pass) -> None:
        """Append a pass."""
        if (last := self.last_window) and last.casting and last.casting.storage != PLAIN_FLOATS:
            raise UsageError(CASTS_LAST)
        self.passes.append(step)

    def _window(self, for_new_pixels: bool) -> Window:
        """Return the last window if more can join it, or else a new one. Resizing and padding make new pixels."""
        last = self.last_window
        if last and not last.casting and not (for_new_pixels and (last.resizing or last.padding or last.scaling)):
            return last
        self.add(window := Window())
        return window

    @staticmethod
    def _instruct(window: Window, *numbers: float, rule: Rule | None = None) -> None:
        if rule is not None:
            window.rules[len(window.program)] = rule
        window.program = np.vstack([window.program, instruction(*numbers)])

    def select(self, code: int, salt: int, *args: float, rule: Rule | None = None) -> None:
        """Append a crop or a flip. These commute with scaling, so they always join."""
        self._instruct(self._window(for_new_pixels=False), code, salt, *args, rule=rule)

    def resize(self, resizing: Resizing, code: int, *args: float, crop: tuple[float, ...] = ()) -> None:
        """Append a resize, after a `crop` of random size if one is given. The two share a window, so no pass ends
        between.
        """
        window = self._window(for_new_pixels=True)
        window.resizing = resizing
        if crop:
            self._instruct(window, *crop)
        self._instruct(window, code, 0, *args)

    def resize_by(self, rule: Rule, salt: int, resizing: Resizing) -> None:
        """Append a resize to the height and width that a rule gives."""
        window = self._window(for_new_pixels=True)
        window.resizing, self.least_size = resizing, (0, 0)
        self._instruct(window, w.RESIZE, salt, rule=rule)

    def pad(
        self,
        padding: Padding,
        mask_fill: float | None,
        code: int,
        *args: float,
        rule: Rule | None = None,
        salt: int = 0,
    ) -> None:
        """Append a padding."""
        window = self._window(for_new_pixels=True)
        window.padding, window.mask_fill = padding, mask_fill
        self._instruct(window, code, salt, *args, rule=rule)

    def scale(self, scaling: Scaling) -> None:
        """Append a normalisation."""
        if self._window(for_new_pixels=False).scaling is not None:
            self.add(Window())
        self._window(for_new_pixels=False).scaling = scaling

    def cast(self, casting: Casting) -> None:
        """Append a change of type or layout."""
        self._window(for_new_pixels=False).casting = casting
