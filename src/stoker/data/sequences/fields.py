"""The fields of a sample as sequences. A sample that is itself a sequence counts as its `input_ids`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.conventions import IMAGE, extent_of
from stoker.data.chunk import WHOLE, Chunk
from stoker.data.spec.packing import IDS, LABELS, POSITIONS, SEGMENTS
from stoker.errors import DataError, UsageError


def fields_of(sample: Any) -> Mapping[Any, Any]:
    """Return the sample's fields by name. Those of a tuple are numbered."""
    if isinstance(sample, Mapping):
        return sample
    has_fields = isinstance(sample, tuple) and not all(map(np.isscalar, sample))
    return dict(enumerate(sample)) if has_fields else {IDS: sample}


def numbers_in(value: Any) -> NDArray[Any] | None:
    """Return a sequence of numbers as an array, with whole numbers as int64. For anything else, return None."""
    if not (isinstance(value, list | tuple | range) or hasattr(value, "__array__")):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # ragged
        return None
    if not array.ndim or array.dtype.kind not in "biuf":
        return None
    return array.astype(np.int64, copy=False) if array.dtype.kind in "iu" or not array.size else array


def value_of(sample: Any, field: Any) -> Any:
    """Return one field of a sample, or raise DataError."""
    fields = fields_of(sample)
    if field not in fields:
        remedy = "Tokenise it first, with .map(stoker.text.Tokenize(...))." if field == IDS else "Check field=."
        raise DataError(f"it has no field {field!r}, only {list(fields)[:8]}. {remedy}")
    return fields[field]


def size_of(value: Any, field: Any) -> tuple[int, int]:
    """Return a value's length and its breadth, which is 1 unless it is an image."""
    if field == IMAGE:
        return extent_of(np.asarray(value))
    if isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        remedy = "Tokenise it first, with .map(stoker.text.Tokenize(...))." if isinstance(value, str) else "Mend it."
        raise DataError(f"its {field!r} is {value!r:.40}, where a sequence of numbers belongs. {remedy}")
    return len(value), 1


def per_token(sample: Any) -> dict[str, NDArray[Any]]:
    """Return the fields that have a value for each token, with `input_ids` first."""
    size_of(given := value_of(sample, IDS), IDS)
    if (ids := numbers_in(given)) is None or ids.ndim != 1 or ids.dtype != np.int64:
        raise DataError(
            f"its {IDS!r} is {given!r:.40}, where a flat sequence of whole numbers belongs. Mend it in a map."
        )
    found = {IDS: ids}
    for name, value in fields_of(sample).items():
        if name not in (IDS, IMAGE, POSITIONS, SEGMENTS) and (array := numbers_in(value)) is not None:
            if len(array) == len(ids):
                found[name] = array
            elif name == LABELS:
                raise DataError(
                    f"it has {len(array):,} labels for {len(ids):,} tokens. To be packed, each token needs its own, "
                    "unshifted, with -100 where there is none. For pairs of sequences, use bucket."
                )
    return found


def field_to_bucket(samples: Sequence[Any]) -> Any:
    """Return the field by whose length these samples are to be bucketed."""
    every = [fields_of(sample) for sample in samples]
    if not every or IDS in every[0]:
        return IDS
    arrays = [name for name, value in every[0].items() if numbers_in(value) is not None]
    sizes = {name: tuple(size_of(each[name], name) for each in every if name in each) for name in arrays}
    varying = [name for name in arrays if len(set(sizes[name])) > 1] or arrays
    if len({sizes[name] for name in varying}) != 1:
        raise UsageError(
            f"bucket cannot tell which of the fields {varying or list(every[0])} it is to go by. Name one with field=, "
            "or tokenise text first, with .map(stoker.text.Tokenize(...))."
        )
    return varying[0]


def value_in(chunk: Chunk, i: int, field: Any) -> Any:
    """Return one field of a chunk's sample, and leave the others unread."""
    if field in chunk.table:
        column, indices = chunk.table[field]
        return column[int(indices[i])]
    assert WHOLE not in chunk.table
    return value_of(dict.fromkeys(chunk.table) if chunk.samples is None else chunk.samples[i], field)
