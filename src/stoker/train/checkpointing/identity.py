"""Identifies a run's data in a way that survives a move to another folder or machine."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.data.dataset import Dataset
from stoker.data.loader import Loader
from stoker.data.source import Source
from stoker.data.spec.sources import Columns
from stoker.errors import StokerError
from stoker.formats.images.encoded import EncodedImages

_MOST_READ, _MOST_SIZED, _MOST_HASHED_BYTES = 32, 50_000, 256 << 20


def _sources(data: Any) -> list[Any]:
    paths = data._recipe.paths() if isinstance(data, Loader | Dataset) else ()
    return [getattr(source, "items", source) for source, _ in paths]


def is_test_split(data: Any) -> bool:
    """Return whether `stoker.open` found this data to be a test split, or a torchvision dataset says that it is."""
    inner = getattr(data, "dataset", None)
    if inner is not None:
        return getattr(inner, "train", None) is False or getattr(inner, "split", None) == "test" or is_test_split(inner)
    return any(getattr(source, "is_test_split", False) for source in _sources(data))


def identity_of(data: Any) -> dict[str, Any]:
    """Return the data's size, classes and fingerprint.

    Of data that is not Stoker's, only the length is returned, since reading a sample could have side effects.
    """
    if not (sources := _sources(data)):
        with contextlib.suppress(TypeError):
            return {"samples": len(data.dataset)} if hasattr(data, "dataset") else {"batches": len(data)}
        return {}
    digest = hashlib.blake2b(digest_size=8)
    for source in sources:
        for part in _contents(source):
            digest.update(part)
    return {
        "samples": sum(len(source) for source in sources if isinstance(source, Source)),
        "classes": list(data._recipe.source.classes or ()),
        "fingerprint": digest.hexdigest(),
    }


def _spread(length: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `length`."""
    return np.unique(np.linspace(0, length - 1, min(length, most)).astype(int)).tolist()  # type: ignore[no-any-return]


def _contents(source: Any) -> Iterator[Any]:
    """Yield the bytes that make a source's fingerprint: a bounded sample of its contents, names and sizes."""
    for shard in getattr(source, "shards", ()):
        with shard.open() as file:
            yield b"%d" % shard.path.stat().st_size + file.read(1 << 12)
    if isinstance(source, Source) and (tokens := source.token_index()) is not None:
        yield b"%d" % tokens.total + tokens.lengths[_spread(len(source), _MOST_SIZED)].astype("<i8").tobytes()
    for column in source.columns.values() if isinstance(source, Columns) else ():
        if isinstance(column, np.ndarray) and column.dtype.kind != "O":
            yield np.ascontiguousarray(column[:: 1 + column.nbytes // _MOST_HASHED_BYTES]).view(np.uint8).data
        elif isinstance(column, EncodedImages):
            for index in _spread(len(column), _MOST_READ):
                with contextlib.suppress(StokerError):  # training will report it, or skip it
                    yield column.encoded(index)
            files = getattr(column, "files", ())
            for path in map(files.__getitem__, _spread(len(files), _MOST_SIZED)):
                yield os.path.basename(path) + b"%d" % (os.path.getsize(path) if os.path.isfile(path) else 0)


def difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Describe how two results of `identity_of` differ, or return None."""
    if saved.keys() != now.keys():
        return "it was another kind of data"
    for key in ("samples", "batches"):
        if saved.get(key) != now.get(key):
            return f"it had {saved[key]:,} {key}, and now has {now[key]:,}"
    if saved.get("classes") != now.get("classes"):
        return f"its classes were {saved['classes']!s:.200}, and now are {now['classes']!s:.200}"
    return None if saved == now else "it has as many samples as before, but their contents, names or labels differ"
