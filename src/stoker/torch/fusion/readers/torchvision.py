"""torchvision's `decode_image`, `read_image` and `decode_jpeg`.

A tensor cannot be deferred, since code in C reads its memory without asking. So where it is proved that a reader's
result goes only to a `Compose` (`flow.py`), no tensor is made: the `Compose` gets an `Undecoded` image instead.
"""

import functools
import io
import itertools
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stoker.torch.fusion import chains, fetch
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.deferred import Window
from stoker.torch.fusion.readers import flow
from stoker.torch.fusion.readers.segments import plain_header
from stoker.torch.fusion.substitutes import is_unpatched, substitute
from stoker.torch.fusion.tensors import Undecoded, decoded, same_layouts

_UNCHANGED, _RGB = 0, 3  # the values of `ImageReadMode`
_reading_check = Check("decoding for torchvision's readers", same_layouts)


# The operators stand beneath the readers, which scripts import by name. Each is there from its first use on.
@substitute("torch", "ops.image.decode_image")
@substitute("torch", "ops.image.decode_jpeg")
class _Reader:
    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._is_turbo = torch.ops.image._is_compiled_against_turbo()  # another libjpeg rounds otherwise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if (current := fetch.current()) is None or named:
            return self._operator(*arguments, **named)
        as_written = functools.partial(current.timed, fetch.DECODING, self._operator, *arguments)
        with current.step(self._operator.__name__) as step:
            if not (fetch.kernels() and self._is_turbo and len(arguments) == 3) or _reading_check.has_failed:
                return as_written()
            consumer = flow.only_consumer(self, sys._getframe(1), _keeps_undecoded)
            if not chains.takes_undecoded(consumer) or (window := _window(*arguments)) is None:
                return as_written()
            image = Undecoded(window)
            result = _reading_check.compare(image.tensor, as_written) if _reading_check.is_due() else image
            step.is_fused = not _reading_check.has_failed
        return result


def _window(encoded: Any, mode: Any, applies_exif: Any) -> Window | None:
    """Return the window on all that the reader would decode, if that is an RGB image from a sound, plain JPEG."""
    if type(encoded) is not torch.Tensor or not (encoded.dtype is torch.uint8 and encoded.is_cpu and encoded.ndim == 1):
        return None
    data = encoded.numpy().tobytes()
    if (header := plain_header(data)) is None or (applies_exif and header.app1) or not data.endswith(b"\xff\xd9"):
        return None
    if mode != _RGB and (mode, header.components) != (_UNCHANGED, 3):
        return None
    if header.app1:  # Pillow would warn of damaged EXIF, which this reader does not look at
        ends = [0, *itertools.chain(*header.app1), len(data)]
        data = b"".join(data[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True))
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        opened = JpegImageFile(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError, struct.error):
        return None
    source = fetch.kernels().Jpeg.open(data, opened)
    return None if source is None else Window.whole(source, header.height, header.width, 3)


def _keeps_undecoded(callee: Any) -> bool:
    """Whether it is `tv_tensors.Image`, with the `__new__` below."""
    is_class = callee is getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    return is_class and getattr(callee.__new__, "__globals__", None) is globals()


@substitute("torchvision.tv_tensors._image", "Image.__new__")
def _new_image(original: Any) -> Any:
    create: Callable[..., Any] = getattr(original, "__func__", original)
    if not is_unpatched(create):
        return original

    @functools.wraps(create)
    def new(cls: type, *arguments: Any, **named: Any) -> Any:
        if len(arguments) == 1 and not named and type(arguments[0]) is Undecoded:
            return replace(arguments[0], kind=cls)
        return create(cls, *map(decoded, arguments), **{name: decoded(each) for name, each in named.items()})

    return staticmethod(new)
