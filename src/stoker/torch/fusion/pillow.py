"""Pillow images whose pixels are made only when something needs them.

An `Image` keeps its pixels in a core object of C, which every method reaches through the property `im`. A deferred
image is an ordinary `Image` with a `DeferredCore` in that place. Pillow's own `crop`, `resize`, `transpose`, `convert`
and `copy` run on it unchanged, and it only notes what they ask. Any other code that asks for `im` gets a real core.
"""

import functools
import io
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels, Run, Window
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.substitutes import substitute

CHANNELS = {"L": 1, "RGB": 3}
_DEFERRING = frozenset(f"Image.{name}" for name in ("convert", "copy", "crop", "load", "resize", "transpose"))
_FLIPS = {0: (False, True), 1: (True, False), 3: (True, True)}  # by Pillow's number for each transposition
_LARGEST_FILE, _WORTH_ADOPTING = 64 << 20, 96 * 96
_decoding_check, _resizing_check = Check("decoding of JPEGs"), Check("resizing of images")


class _Array:
    """Pixels in memory, as the source of windows."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels

    def region(self, *_: int) -> tuple[Pixels, int, int]:
        return self._pixels, 0, 0

    def by_pillow(self) -> Any:
        return as_image(self._pixels)


def as_image(pixels: Pixels) -> Any:
    """An ordinary image with a copy of these contiguous pixels."""
    height, width, channels = pixels.shape
    return sys.modules["PIL.Image"].frombytes("L" if channels == 1 else "RGB", (width, height), pixels.data)


def _by_pillow(window: Window) -> Pixels:
    """The window's pixels, made by the calls that it stands for."""

    def cut(image: Any, rows: Run, columns: Run) -> Any:
        box = columns.first, rows.first, columns.first + columns.length, rows.first + rows.length
        image = image._new(image.im.crop(box))  # `Image.crop` would look for decompression bombs once more
        flips = (rows.step < 0, columns.step < 0)
        return next((image.transpose(method) for method, axes in _FLIPS.items() if axes == flips), image)

    with fetch.paused():
        image = window.source.by_pillow().convert("L" if window.channels == 1 else "RGB")
        if resize := window.resize:
            image = cut(image, resize.rows, resize.columns).resize((resize.width, resize.height), resize.filter)
        return np.atleast_3d(np.array(cut(image, window.rows, window.columns)))


class DeferredCore:
    """Stands for one image's core. What it has no method for is done by a real core, which it then keeps."""

    readonly = 0

    def __init__(self, window: Window, owner: FusedFetch, pixels: Pixels | None = None) -> None:
        self._window, self._pixels, self.owner = window, pixels, owner
        self.real: Any = None
        self.mode, self.size = "L" if window.channels == 1 else "RGB", (window.columns.length, window.rows.length)

    @classmethod
    def of(cls, pixels: Pixels, owner: FusedFetch) -> "DeferredCore":
        """The core of a contiguous array, which nothing may change any more."""
        return cls(Window.whole(_Array(pixels), *pixels.shape), owner, pixels)

    def pixels(self) -> Pixels:
        """The pixels, H x W x C, which must not be changed. They are made once."""
        window, pixels = self._window, self._pixels
        if pixels is None:
            check = _resizing_check if isinstance(window.source, _Array) else _decoding_check
            pixels = self._pixels = check.run(lambda: fetch.kernels().render(window), lambda: _by_pillow(window))
            self._window = Window.whole(_Array(pixels), *pixels.shape)
        return pixels

    def realised(self) -> Any:
        """A real core with these pixels."""
        if self.real is None:
            self.owner.fallbacks += 1
            real = as_image(self.pixels()).im
            self.real = real if self.real is None else self.real  # another thread may have been first
        return self.real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.realised(), name)

    def pixel_access(self, readonly: int) -> "_PixelAccess":
        return _PixelAccess(lambda: self.realised().pixel_access(readonly))

    def copy(self) -> "DeferredCore":
        return DeferredCore(self._window, self.owner, self._pixels)

    def convert(self, mode: str, *arguments: Any) -> Any:
        if (self.mode, mode) == ("L", "RGB"):
            return DeferredCore(self._window.in_colour(), self.owner)
        return self.realised().convert(mode, *arguments)

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        if 0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]:
            return DeferredCore(self._window.cropped(*box), self.owner)
        return self.realised().crop(box)

    def transpose(self, method: int) -> Any:
        if isinstance(method, int) and method in _FLIPS:
            return DeferredCore(self._window.flipped(*_FLIPS[method]), self.owner)
        return self.realised().transpose(method)

    def resize(self, size: Any, filter: Any, box: Any) -> Any:
        is_size = len(size) == 2 and all(isinstance(side, int | np.integer) and 0 < side < 1 << 16 for side in size)
        is_whole = isinstance(box, tuple) and box == (0, 0, *self.size)
        if not (is_size and is_whole and isinstance(filter, int) and filter in fetch.kernels().FILTERS):
            return self.realised().resize(size, filter, box)
        if self._window.resize:
            self.pixels()
        return DeferredCore(self._window.resized(int(size[0]), int(size[1]), filter), self.owner)


class _PixelAccess:
    """What `load` returns. Few callers look at it, so the pixels are made when one does."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @functools.cached_property
    def _real(self) -> Any:
        return self._make()

    def __getitem__(self, place: Any) -> Any:
        return self._real[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._real[place] = colour


def deferred_core(image: Any) -> DeferredCore | None:
    """The image's core, if it is an image of Pillow's whose pixels no other code has had yet."""
    core = vars(image).get("_im") if is_image(image) else None
    return core if type(core) is DeferredCore and core.real is None else None


def is_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def pixels_of(image: Any) -> Pixels:
    """The pixels of an image in one of the modes of `CHANNELS`, H x W x C. They must not be changed."""
    image.load()
    if core := deferred_core(image):
        return core.pixels()
    with fetch.paused():
        return np.atleast_3d(np.array(image))


def image_of(pixels: Pixels, like: Any, owner: FusedFetch) -> Any:
    """A deferred image of this contiguous array, which nothing may change any more, with the `info` of `like`."""
    return like._new(DeferredCore.of(pixels, owner))


def _realise(reference: "weakref.ref[Any]") -> None:
    image = reference()
    if image is not None and type(core := image._im) is DeferredCore:
        image._im = core.realised()


@substitute("PIL.Image", "Image.im")
def _core_property(original: property) -> property:
    get_real, set_real, pillows_globals = original.__get__, original.__set__, vars(sys.modules["PIL.Image"])

    def get(image: Any) -> Any:
        core, caller = get_real(image), sys._getframe(1)
        name = caller.f_code.co_qualname if caller.f_globals is pillows_globals else ""
        if type(core) is DeferredCore:
            if core.real is None and name in _DEFERRING and fetch.current() is core.owner:
                return core
            core = image._im = core.realised()
        elif current := fetch.current():
            if name == "Image.resize" and _is_worth_adopting(image, caller.f_locals.get("resample")):
                return DeferredCore.of(pixels_of(image), current)
            current.fallbacks += name != "Image.load"
        return core

    def set(image: Any, core: Any) -> None:
        set_real(image, core)
        if type(core) is DeferredCore:
            core.owner.at_end(functools.partial(_realise, weakref.ref(image)))

    return property(get, set, original.fdel, original.__doc__)


def _is_worth_adopting(image: Any, filter: Any) -> bool:
    """Whether an image that Pillow holds is better copied out and resized by the kernels."""
    kernels = fetch.kernels()
    is_large = image.width * image.height >= _WORTH_ADOPTING
    return bool(kernels and is_large and image.mode in CHANNELS and filter in kernels.FILTERS and not image.palette)


@substitute("PIL.Image", "Image.resize")
def _resize(original: Callable[..., Any]) -> Callable[..., Any]:
    """It only counts towards loading the kernels. For detection and segmentation, resizing outweighs decoding."""

    @functools.wraps(original)
    def resize(image: Any, *arguments: Any, **named: Any) -> Any:
        if fetch.kernels() or (current := fetch.current()) is None or image.mode not in CHANNELS:
            return original(image, *arguments, **named)
        began, result = time.thread_time(), original(image, *arguments, **named)
        current.resizing_s += time.thread_time() - began
        return result

    return resize


@substitute("PIL.Image", "Image.__array_interface__")
def _array_interface(original: property) -> property:
    def get(image: Any) -> Any:
        if (core := deferred_core(image)) is None:
            return original.__get__(image)
        pixels = core.pixels()
        shape = pixels.shape if core.mode == "RGB" else pixels.shape[:2]
        return {"version": 3, "data": pixels.tobytes(), "shape": shape, "typestr": "|u1"}

    return property(get)


@substitute("PIL.ImageFile", "ImageFile.load")
def _load(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def load(image: Any) -> Any:
        current, jpeg_file = fetch.current(), getattr(sys.modules.get("PIL.JpegImagePlugin"), "JpegImageFile", None)
        if current is None or type(image) is not jpeg_file or not image.tile:
            return original(image)
        current.is_used = True
        if _defer(image, current):
            return original(image)
        current.fallbacks += 1
        return current.timed(fetch.DECODING, original, image)

    return load


def _defer(image: Any, owner: FusedFetch) -> bool:
    """Read a JPEG file that has just been opened, and leave the image as loading would, but with a deferred core."""
    kernels, file = fetch.kernels(), image.fp
    is_as_opened = image._im is None and not image.decoderconfig and image.mode in CHANNELS
    if (
        not kernels
        or not is_as_opened
        or _decoding_check.has_failed
        or type(file) not in (io.BufferedReader, io.BytesIO)
    ):
        return False
    if image.tile != [("jpeg", (0, 0, *image.size), 0, (image.mode, ""))] or file.closed:
        return False
    if file.seek(0, io.SEEK_END) > _LARGEST_FILE:
        return False
    file.seek(0)
    if (source := kernels.Jpeg.open(file.read(), image)) is None:
        return False
    image.im = DeferredCore(Window.whole(source, image.height, image.width, CHANNELS[image.mode]), owner)
    image.tile, image.readonly, image.fp = [], 0, None
    if image._exclusive_fp:
        file.close()
    return True
