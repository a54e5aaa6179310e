"""Make a window's pixels with the kernels, byte for byte as Pillow would. Only this module needs Numba."""

import functools
import io
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
from PIL import Image

from stoker.formats.images.decoding import Decoding
from stoker.formats.images.jpegs import REFUSED_BOX, JpegFile
from stoker.kernels.drop_in.pixels import copy_run, resample_down
from stoker.kernels.drop_in.tables import look_up
from stoker.kernels.image import taps
from stoker.kernels.image import window as w
from stoker.kernels.image.resample import resample
from stoker.kernels.jit import is_ready
from stoker.kernels.jpeg.decode import decode_box
from stoker.kernels.jpeg.hash_table import NO_TABLE
from stoker.kernels.jpeg.seek import make_record
from stoker.storage.seek_index import SeekIndex
from stoker.torch.fusion import fetch, seeking
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Pixels, Resize, Run, Window

__all__ = ["FILTERS", "Jpeg", "copy_run", "look_up", "render", "warm_up"]

T = TypeVar("T")
FILTERS: dict[int, int] = {Image.Resampling.BILINEAR: taps.BILINEAR, Image.Resampling.BICUBIC: taps.BICUBIC}
_DECODINGS = {mode: Decoding(mode, exif=False) for mode in ("RGB", "L")}
_FIRST_SLOT = np.zeros(1, np.int64)
_TRIAL_SIDE, _TRIAL_SIZES = 112, [(102, 92), (102, 91), (130, 111), (130, 120), (20, 30)]
_INDEX = "seek index"  # its key in a fetch's cache
_goes_down_first = False  # whether this Pillow resizes some shapes down the columns first, as version 13 does


class Jpeg:
    """A JPEG file that is known to decode without an error, as the source of windows."""

    _is_read_again: ClassVar[bool] = False  # as the last file was. Several views then share one decoding.

    def __init__(self, file: JpegFile, by_pillow: Callable[[], Image.Image]) -> None:
        self._file, self.by_pillow = file, by_pillow
        self._whole: Pixels | None = None
        self._reads = 0

    @classmethod
    def open(cls, data: bytes, opened: Image.Image) -> "Jpeg | None":
        """Do as `of` does, for a file that Pillow has opened."""
        jpeg = cls.of(data, opened.mode, functools.partial(_loaded, type(opened), vars(opened).copy(), data))
        return jpeg if jpeg and (jpeg._file.width, jpeg._file.height) == opened.size else None

    @classmethod
    def of(cls, data: bytes, mode: str, by_pillow: Callable[[], Image.Image]) -> "Jpeg | None":
        """Return the source for a file, or None unless it is ordinary and sound.

        Any error must come now, where the user's code expects it. `by_pillow` has the user's library decode the file.
        """
        file = JpegFile(data, _DECODINGS[mode])
        if not file.height:
            return None
        jpeg = cls(file, by_pillow)
        # In a file that our decoder takes, only the tables can be fatal, and decoding one pixel reads them all.
        if file.part((0, 0, 1, 1)) is None:
            jpeg._whole = file.by_library()
            return None if jpeg._whole is None else jpeg
        return jpeg

    def region(self, top: int, left: int, bottom: int, right: int) -> tuple[Pixels, int, int]:
        self._reads += 1
        decodes_all, Jpeg._is_read_again = Jpeg._is_read_again or self._reads > 1, self._reads > 1
        if self._whole is None and not decodes_all:
            part = _timed(self._decode_part, top, left, bottom, right)
            if part is not None:
                return part, top, left
        if (whole := self._whole) is None:
            whole = self._whole = _timed(self._decode_all)
        return whole, 0, 0

    def _decode_part(self, top: int, left: int, bottom: int, right: int) -> Pixels | None:
        file, (index, builds) = self._file, _seek_index()
        pixels = file.part((int(top), int(left), int(bottom), int(right)), index.table() if index else NO_TABLE)
        if index and builds and file.lacks_seek_points:
            index.add([(file.file, file.header)])
        return pixels

    def _decode_all(self) -> Pixels:
        pixels = self._decode_part(0, 0, self._file.height, self._file.width)
        pixels = self._file.by_library() if pixels is None else pixels
        return np.atleast_3d(np.array(self.by_pillow())) if pixels is None else pixels  # which passes over damaged bits


def _loaded(kind: type[Image.Image], as_opened: dict[str, Any], data: bytes) -> Image.Image:
    # Opening it again would repeat Pillow's warnings and limits, outside whatever the user's code set for them.
    image = object.__new__(kind)
    vars(image).update(as_opened, fp=io.BytesIO(data), tile=list(as_opened["tile"]))
    with fetch.paused():
        image.load()
    return image


def _seek_index() -> tuple[SeekIndex | None, bool]:
    """Return the seek index of this thread's fetch, and whether to add to it."""
    if (current := fetch.current()) is None:
        return None, False
    if _INDEX not in current.cache:
        builds = current.builds_index
        if builds and not make_record.signatures:  # type: ignore[attr-defined]
            with current.runtime.setting_up():
                builds = current.timed(fetch.LOADING_INDEX, warm_up_seeking)
        current.cache[_INDEX] = seeking.index_of(*current.dataset, builds), builds
    index, builds = current.cache[_INDEX]
    return index, builds and not (index and index.problem)


def _timed(decode: Callable[..., T], *arguments: int) -> T:
    current = fetch.current()
    return decode(*arguments) if current is None else current.timed(fetch.DECODING, decode, *arguments)


def render(window: Window) -> Pixels:
    """The window's pixels, contiguous. The array may be its source's own, so it must not be changed."""
    rows, columns = window.rows, window.columns
    if window.resize is None:
        pixels, top, left = window.source.region(
            rows.first, columns.first, rows.first + rows.length, columns.first + columns.length
        )
        if (rows, columns) != (Run(top, len(pixels)), Run(left, pixels.shape[1])):
            source, pixels = pixels, np.empty((rows.length, columns.length, pixels.shape[2]), np.uint8)
            copy_run(source, rows.start - top, rows.step, columns.start - left, columns.step, pixels)
    else:
        pixels = _resized(window, window.resize)
    return pixels if pixels.shape[2] == window.channels else np.repeat(pixels, window.channels, 2)


def _axis(source: Run, full_length: int, kept: Run) -> list[int]:
    """One axis of a kernel's window, with the range of the source that it reads."""
    scale = source.length / full_length
    reach = 2 * max(scale, 1.0)  # no filter reaches further than two pixels of the coarser grid
    first = max(int(kept.first * scale - reach), 0)
    end = min(int((kept.first + kept.length) * scale + reach) + 1, source.length)
    lowest = source.cropped(first, end - first).first
    return [*source, 0, full_length, *kept, lowest, lowest + end - first, 0]


def _resized(window: Window, resize: Resize) -> Pixels:
    down, across = _axis(resize.rows, resize.height, window.rows), _axis(resize.columns, resize.width, window.columns)
    pixels, top, left = window.source.region(
        down[w.SOURCE_FIRST], across[w.SOURCE_FIRST], down[w.SOURCE_END], across[w.SOURCE_END]
    )
    height, channels, method = window.rows.length, pixels.shape[2], FILTERS[resize.filter]
    down[w.SOURCE_START] -= top
    lost_rows, lost_columns = resize.rows.length - resize.height, resize.columns.length - resize.width
    if _goes_down_first and lost_rows > max(0, 2 * lost_columns):
        first, end = across[w.SOURCE_FIRST], across[w.SOURCE_END]
        source, pixels = pixels, np.empty((height, end - first, channels), np.uint8)
        resample_down(source, np.array(down), method, first - left, pixels)
        down, left = _axis(Run(0, height), height, Run(0, height)), first
    across[w.SOURCE_START] -= left
    out = np.empty((height, window.columns.length, channels), np.uint8)
    place, windows = np.array([[0, *pixels.shape[:2]]]), np.array([[down, across]])
    resample(pixels.reshape(-1), place, windows, out.reshape(-1), _FIRST_SLOT, method, True, channels)
    return out


def warm_up() -> None:
    """Load every kernel, and try the installed Pillow's resizing on both sides of the rule for its order of passes."""
    global _goes_down_first
    decode_box(*REFUSED_BOX)
    noise, file = np.random.default_rng(0).integers(0, 256, (_TRIAL_SIDE, _TRIAL_SIDE, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG")
    if (jpeg := Jpeg.open(file.getvalue(), Image.open(file))) is None:
        return
    window, image = Window.whole(jpeg, *noise.shape), jpeg.by_pillow()
    pixels = render(window.cropped(1, 1, 9, 9))
    look_up(pixels.reshape(-1), np.zeros((3, 256), np.float32), np.empty(pixels.size, np.float32), False)
    trials = [(*size, filter) for size in _TRIAL_SIZES for filter in FILTERS]
    expected = [image.resize(trial[:2], trial[2]).tobytes() for trial in trials]
    for _goes_down_first in (True, False):
        if [render(window.resized(*trial)).tobytes() for trial in trials] == expected:
            return
    FILTERS.clear()
    Check("resizing").fail("gave another result than Pillow's")


def warm_up_seeking() -> bool:
    """Load the kernel that builds the seek index, or return False while it is being compiled."""
    return is_ready(make_record, *REFUSED_BOX[:2])
