"""OpenCV's `imread`.

An array cannot be deferred, since code in C reads its memory without asking. So only where it is proved that the result
goes to Albumentations' `Compose` and nowhere else (`flow.py`), perhaps through `cvtColor`, is it left undecoded.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from stoker.torch.fusion import fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Window
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.readers import flow
from stoker.torch.fusion.readers.albumentations import UndecodedArray, decoded, takes_undecoded
from stoker.torch.fusion.readers.segments import Header, plain_header
from stoker.torch.fusion.substitutes import substitute

_BGR, _RGB = 1, 256  # `IMREAD_COLOR` and `IMREAD_COLOR_RGB`
_reading_check = Check("cv2.imread")


def _decode(data: bytes) -> Any:
    return sys.modules["cv2"].imdecode(np.frombuffer(data, np.uint8), _BGR)


@functools.cache
def _probe() -> tuple[bytes, bytes]:
    """Return a tiny JPEG that every turn and flip changes, and its pixels."""
    file = sys.modules["cv2"].imencode(".jpg", np.array([[0, 80], [160, 240]], np.uint8))[1].tobytes()
    return file, _decode(file).tobytes()


def _is_upright(data: bytes, header: Header) -> bool:
    """Whether OpenCV leaves the image as it is stored. It is asked, since it has its own ways with odd EXIF."""
    if not header.app1:
        return True
    file, upright = _probe()
    probed = _decode(b"".join([file[:2], *(data[start:end] for start, end in header.app1), file[2:]]))
    return probed is not None and probed.tobytes() == upright


def _by_opencv(data: bytes) -> Any:
    from PIL import Image

    return Image.fromarray(_decode(data)[..., ::-1])


def _read_plain_jpeg(path: Any, is_bgr: bool, owner: FusedFetch) -> Any:
    """Return what `imread` gives, undecoded if the kernels are loaded, or None if OpenCV must see to the file."""
    import simplejpeg

    path = os.fspath(path) if isinstance(path, os.PathLike) and _takes_paths() else path
    if not (type(path) is str and path.lower().endswith((".jpg", ".jpeg")) and os.path.isfile(path)):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
        if (header := plain_header(data)) is None or not _is_upright(data, header):
            return None
        if kernels := fetch.kernels():
            source = kernels.Jpeg.of(data, "RGB", functools.partial(_by_opencv, data))
            return source and UndecodedArray(Window.whole(source, header.height, header.width, 3), is_bgr)
        # This is OpenCV's decoder too, and is faster when it is asked for all rows at once.
        pixels = np.empty((header.height, header.width, 3), np.uint8)
        decode = functools.partial(simplejpeg.decode_jpeg, buffer=pixels, strict=True)
        owner.timed(fetch.DECODING, decode, data, "BGR" if is_bgr else "RGB")
    except (OSError, ValueError):  # OpenCV has its own ways with a damaged file
        return None
    return pixels


@functools.cache
def _takes_paths() -> bool:
    """Whether this OpenCV takes a `Path` for a file's name, as it does from version 4.10 on."""
    return tuple(map(int, sys.modules["cv2"].__version__.split(".")[:2])) >= (4, 10)


@substitute("cv2", "imread")
def _imread(original: Callable[..., Any]) -> Callable[..., Any]:
    cv2 = sys.modules["cv2"]
    is_turbo = isinstance(original, BuiltinFunctionType) and "libjpeg-turbo" in cv2.getBuildInformation()
    known_flags = _BGR, getattr(cv2, "IMREAD_COLOR_RGB", _BGR)

    @functools.wraps(original)
    def imread(*arguments: Any, **named: Any) -> Any:
        as_written = functools.partial(original, *arguments, **named)
        if (current := fetch.current()) is None:
            return as_written()
        path, flags, *_ = *arguments, _BGR, _BGR
        is_known = is_turbo and not named and len(arguments) < 3 and type(flags) is int and flags in known_flags
        with current.step("cv2.imread") as step:
            if not is_known or _reading_check.has_failed:
                return as_written()
            if (image := _read_plain_jpeg(path, flags != _RGB, current)) is None:
                return as_written()
            if _reading_check.is_due():
                image = _reading_check.compare(functools.partial(decoded, image), as_written)
            elif type(image) is UndecodedArray:
                consumer = flow.only_consumer(sys._getframe().f_code, sys._getframe(1), _keeps_undecoded)
                image = image if takes_undecoded(consumer) else image.array()
            step.is_fused = not _reading_check.has_failed
        return image

    return imread


def _keeps_undecoded(callee: Any) -> bool:
    """Whether it is the `cvtColor` below."""
    return callee is sys.modules["cv2"].cvtColor and getattr(callee, "__globals__", None) is globals()


@substitute("cv2", "cvtColor")
def _convert_colours(original: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(original, BuiltinFunctionType):
        return original
    reversal = sys.modules["cv2"].COLOR_BGR2RGB  # which is also `COLOR_RGB2BGR`

    @functools.wraps(original)
    def convert(*arguments: Any, **named: Any) -> Any:
        match arguments:
            case UndecodedArray(window, is_bgr), int(code) if code == reversal and not named:
                return UndecodedArray(window, not is_bgr)
        return original(*map(decoded, arguments), **{name: decoded(each) for name, each in named.items()})

    return convert
