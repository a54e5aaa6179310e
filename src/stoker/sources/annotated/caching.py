"""Keep parsed annotations in the cache folder, for as long as no file that they came from has changed.

The arrays are mapped from there, so all processes and ranks share one copy. docs/stored-formats.md has the format.
"""

import contextlib
import json
import mmap
import os
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stoker.host.atomic import replacing
from stoker.sources.annotated.annotations import Annotations, Problem
from stoker.storage.cache import cache_folder, cache_key
from stoker.storage.files import is_there
from stoker.storage.remote.client import Url
from stoker.storage.stamps import Stamps, stamp_of, tracking_reads, unchanged

VERSION = 1  # a change to the file, or to what any parser or the builder gives, needs a new one
_UNUSABLE = OSError, ValueError, LookupError, TypeError  # such a file is made anew
_ALIGNMENT, _BLOCK_BYTES = 64, 1 << 20
_TICK_S, _COARSE_TICK_S = 0.02, 2.0  # of file systems' clocks; the second where times are whole seconds


def cached(identity: object, files: Sequence[Path | str], parse: Callable[[], Annotations]) -> Annotations:
    """Return what `parse` makes of these files, from the cache if they and any others that it read are as they were.

    `identity` is made of text and numbers, and says which data this is and how it is read.
    """
    path = cache_folder() / "annotations" / f"{cache_key(identity)}.v{VERSION}.arrays"
    versions = list(map(_version_of, files))
    digest = cache_key([list(map(str, files)), versions])
    with contextlib.suppress(*_UNUSABLE):
        return load(path, digest)
    _wait_for_next_tick(
        [each for file, each in zip(files, versions, strict=True) if each and not isinstance(file, Url)]
    )
    stamps: Stamps = {}
    with tracking_reads(stamps):
        annotations = parse()
    for file in files:
        stamps.pop(os.path.abspath(str(file)), None)
    if all(version[1] for version in versions if version):  # a server need not say when a file changes
        with contextlib.suppress(*_UNUSABLE):  # a full or read-only cache costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as out:
                _write(out, annotations, digest, stamps)
            return load(path, digest)
    return annotations


def _version_of(file: Path | str) -> list[Any]:
    """Return what changes with a file, or nothing if it is absent."""
    if isinstance(file, Url):
        return [file.size, file.version] if is_there(file) else []
    return stamp_of(str(file))


def _wait_for_next_tick(stamps: list[Any]) -> None:
    """Let a file that has just been written settle, since a second change within the same tick would not show."""
    if latest := max((max(stamp[1:]) for stamp in stamps), default=0):
        tick = _TICK_S if latest % 10**9 else _COARSE_TICK_S
        time.sleep(min(max(0, latest / 1e9 + tick - time.time()), tick))


def _write(out: BinaryIO, annotations: Annotations, digest: str, stamps: Stamps) -> None:
    header: dict[str, Any] = {"digest": digest, "stamps": stamps, "values": {}, "arrays": []}
    pieces, size = list[Any](), 0
    for name, value in ((each.name, getattr(annotations, each.name)) for each in fields(annotations)):
        if not isinstance(value, np.ndarray):
            header["values"][name] = {} if isinstance(value, dict) else value
        arrays = value if isinstance(value, dict) else {None: value} if isinstance(value, np.ndarray) else {}
        for key, array in arrays.items():
            header["arrays"].append([name, key, array.dtype.str, array.shape, size])
            pieces += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)]
            size += array.nbytes + len(pieces[-1])
    text = json.dumps(header).encode()
    pieces.insert(0, text + b" " * (-(len(text) + 10) % _ALIGNMENT) + b"\n")
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    out.writelines([b"%08x " % checksum, *pieces])


def load(path: Path, digest: str) -> Annotations:
    """Map a cached file. Raises ValueError if it is damaged, or is not of files with this digest as they now are."""
    with path.open("rb") as file:
        stated, text = int(file.read(9), 16), file.readline()
        header, start, checksum = json.loads(text), file.tell(), zlib.crc32(text)
        if header["digest"] != digest or not unchanged(header["stamps"]):
            raise ValueError("the annotations have changed")
        while block := file.read(_BLOCK_BYTES):  # not through the mapping, whose pages would stay in this process
            checksum = zlib.crc32(block, checksum)
        if checksum != stated:
            raise ValueError("the file is damaged")
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = header["values"]
    for name, key, dtype, shape, offset in header["arrays"]:
        array = np.frombuffer(whole, dtype, int(np.prod(shape)), start + offset).reshape(shape)
        (values if key is None else values[name])[key or name] = array
    return Annotations(**values | {"problems": [Problem(*each) for each in values["problems"]]})
