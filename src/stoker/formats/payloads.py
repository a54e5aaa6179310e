"""Payloads that are read one at a time: MXNet's images, WebDataset's members, JSON and text. None runs code."""

import io
import json
import math
import re
import struct
import tokenize
from collections.abc import Mapping
from itertools import chain
from typing import IO, Any

import numpy as np

from stoker.conventions import IMAGE
from stoker.errors import DataError
from stoker.formats.compression import inflated
from stoker.formats.framing import check_size
from stoker.formats.text import decoded

MOST_NESTED = 100
_TOO_DEEP = f"its values are nested more than {MOST_NESTED} deep. Flatten them, or use raw=True."
_DECODER = json.JSONDecoder()
_CONTAINERS = {list, dict}
_MXNET = struct.Struct("<IfQQ")
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|P[56]\s+\d|....ftypavi", re.DOTALL
)
_WHOLE_NUMBERS = {"cls", "cls2", "class", "label", "index", "inx", "id"}


def is_encoded_image(value: Any) -> bool:
    """Whether the value is bytes that start as an image file does."""
    return isinstance(value, bytes) and _IMAGE.match(value) is not None


def mxnet_image(payload: bytes) -> dict[str, Any]:
    """Parse a record of MXNet's `im2rec` into the encoded image and its label, which may be a vector."""
    count, label, *_ = _MXNET.unpack_from(payload.ljust(_MXNET.size, b"\0"))
    start = _MXNET.size + 4 * count
    if start >= len(payload):
        raise DataError("it is too short for MXNet's header and an image. Read it with raw=True.")
    labels = np.frombuffer(payload, "<f4", count, _MXNET.size).copy() if count else np.array([label], np.float32)
    single = int(labels[0]) if float(labels[0]).is_integer() else labels[0]
    return {IMAGE: payload[start:], "label": single if len(labels) == 1 else labels}


def is_mxnet_image(payload: bytes) -> bool:
    """Whether a payload has MXNet's header, followed by an encoded image."""
    start = _MXNET.size + 4 * int.from_bytes(payload[:4], "little")
    return is_encoded_image(payload[start : start + 32])


def text_of(line: bytes, encoding: str | None = None) -> str:
    """Decode some lines, as UTF-8 unless `encoding` is given: a line is too short to guess its encoding from."""
    text = decoded(line, encoding or "UTF-8").text
    return text.replace("\r\n", "\n").removesuffix("\r") if "\r" in text else text


def json_of(text: bytes, encoding: str | None = None) -> Any:
    """Parse a JSON value. Raises `DataError` if it is malformed or nested too deeply."""
    given = text if encoding is None else text_of(text, encoding)
    try:
        value = _loaded(given)
    except RecursionError:
        raise DataError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise DataError(f"it is not UTF-8 text ({error}). Check encoding= (--encoding).") from None
    except json.JSONDecodeError as error:  # its own message would count lines within the record
        raise DataError(f"it is not JSON ({error.msg}: character {error.pos + 1}). Mend it, or use raw=True.") from None
    except ValueError as error:
        raise DataError(f"it is not JSON ({error}). Mend it, or use raw=True.") from None
    # To look at a few values is quicker than to count the brackets in a long text.
    is_flat = type(value) is dict and _CONTAINERS.isdisjoint(map(type, value.values()))
    return value if is_flat or text.count(b"[") + text.count(b"{") <= MOST_NESTED else _not_too_deep(value)


def _loaded(given: bytes | str) -> Any:
    """Do as `json.loads` does, whose search for the encoding and for white space takes as long as a short record."""
    if isinstance(given, bytes) and given[:2] == b'{"' and given[-1:] == b"}":
        value, end = _DECODER.raw_decode(text := given.decode("utf-8", "surrogatepass"))
        if end == len(text):
            return value
    return json.loads(given)


def _not_too_deep(value: Any) -> Any:
    level = [value]
    for _ in range(MOST_NESTED + 1):
        if not (containers := [each for each in level if type(each) in (list, dict)]):
            return value
        level = list(chain.from_iterable(each.values() if type(each) is dict else each for each in containers))
    raise DataError(_TOO_DEEP)


def members(sample: Mapping[str, Any], limit: int, encoding: str | None = None) -> dict[str, Any]:
    """Parse each member of a WebDataset sample by its extension. Images, pickles and unknown kinds stay bytes."""
    values = {}
    for name, content in sample.items():
        try:
            values[name] = _member(name, content, limit, encoding) if isinstance(content, bytes) else content
        except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
            raise DataError(f"its {name!r} cannot be read: {error}") from error
    return values


def _member(name: str, content: bytes, limit: int, encoding: str | None) -> Any:
    stem, _, extension = name.rpartition(".")
    if extension == "gz" and not stem.endswith(".gz.gz"):  # a file can be made to inflate to itself
        file, size = inflated(io.BytesIO(content), "gzip"), 0
        while block := file.read(1 << 20):  # measured before any of it is kept
            check_size(size := size + len(block), limit, "inflated so far, it")
        return _member(stem, inflated(io.BytesIO(content), "gzip").read(), limit, encoding)
    if extension in _WHOLE_NUMBERS and re.fullmatch(rb"\s*-?\d{1,18}\s*", content):
        return int(content)
    if extension in ("txt", "text", "transcript", *_WHOLE_NUMBERS):
        return decoded(content, encoding or "UTF-8").text
    if extension in ("json", "jsn"):
        return json_of(content, encoding)
    if extension in ("mp", "msgpack", "msg"):
        import msgpack

        return _not_too_deep(msgpack.unpackb(content, strict_map_key=False))
    return _array(content) if extension == "npy" else content


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the header of a `.npy` file: its shape, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    return npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0(file)


def _array(content: bytes) -> Any:
    """Parse a `.npy` file. `np.load` is not used, since it would allocate whatever the header claims."""
    shape, fortran, dtype = npy_header(file := io.BytesIO(content))
    if dtype.hasobject:
        raise ValueError("it holds pickled objects. Save plain arrays.")
    values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return np.array(values.reshape(shape, order="F" if fortran else "C"), order="C")
