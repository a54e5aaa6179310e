"""Turn samples into a batch: the same nesting, with arrays and numbers stacked along a new first axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.conventions import NEVER_PADDED
from stoker.data.output.memory import Pool
from stoker.data.output.tree import like
from stoker.errors import DataError, UsageError

_NUMBER = bool | int | float | complex | np.number | np.bool_
_ARRAY_MARKS = "__array__", "__array_interface__"  # tensors have the first, Pillow's images the second
_USUAL_KINDS = {dict: "dict", np.ndarray: "array", int: "number", float: "number", str: "other"}


def collate(samples: Sequence[Any], name: Callable[[int], str], pool: Pool, pad: Any = None, path: str = "") -> Any:
    """Stack the samples into a batch. Strings and unknown objects are gathered in a list.

    `name(i)` says where sample i came from, and `path` where in a sample these values stand; both are for errors.
    `pad` is one number, or a dict with one for each field. In that, "" is the sample itself, and None any other field.
    """
    kinds = [_kind(sample) for sample in samples]
    first, kind = samples[0], kinds[0]
    if {"number", "numbers", "array"}.issuperset(kinds) and len(set(kinds)) > 1:
        kind = "array"
    elif "other" in kinds and not {"dict", "sequence", "array"}.intersection(kinds):
        kind = "other"
    else:
        _require_same(kinds, "is of the kind {}", name, path)
    if kind == "dict":
        _require_same([sorted(map(str, sample)) for sample in samples], "has the fields {}", name, path)
        if isinstance(pad, Mapping) and not path and None not in pad and (unknown := pad.keys() - first.keys()):
            raise UsageError(f"pad names {sorted(unknown)}, but {name(0)} has the fields {list(first)}.")
        return {key: collate([s[key] for s in samples], name, pool, pad, f"{path}[{key!r}]") for key in first}
    if kind == "sequence":
        _require_same([len(sample) for sample in samples], "has {} items", name, path)
        columns = enumerate(zip(*samples, strict=True))
        return like(first, (collate(column, name, pool, pad, f"{path}[{i}]") for i, column in columns))
    if kind == "number":
        numbers = np.array(samples)
        wide = numbers.dtype.kind not in "biu" and all(type(sample) is int for sample in samples)
        return list(samples) if wide else numbers  # as floats, integers past int64 would lose digits
    if kind == "other":
        return list(samples)
    if str(getattr(first, "dtype", "")).startswith(("torch.bfloat", "torch.float8")):  # not in NumPy
        import torch

        _require_same([tuple(sample.shape) for sample in samples], "has the shape {}", name, path)
        return torch.stack(list(samples))
    arrays = [np.asarray(sample.detach().cpu() if hasattr(sample, "detach") else sample) for sample in samples]
    if (pad := _pad_at(pad, path)) is not None and len({array.shape for array in arrays}) > 1:
        arrays = [np.atleast_1d(array) for array in arrays]
        if len({array.ndim for array in arrays}) == 1:
            return _padded(arrays, pad, pool)
    _require_same([array.shape for array in arrays], "has the shape {}", name, path)
    out = pool.empty((len(arrays), *arrays[0].shape), np.result_type(*{array.dtype for array in arrays}))
    return np.stack(arrays, out=out)


def _pad_at(pad: Any, path: str) -> Any:
    """Return the number that the value at this path is filled up with, if any. An image needs one of its own."""
    if isinstance(pad, Mapping):
        own = [value for field, value in pad.items() if path.startswith(f"[{field!r}]") or field == path]
        if own:
            return own[0]
        pad = pad.get(None)
    return None if _remedy_if_never_padded(path) else pad


def require_fit(pad: float, dtype: np.dtype[Any]) -> None:
    """Raise UsageError if an array of this type cannot hold the padding."""
    if dtype.kind in "iub" and not (float(pad).is_integer() and np.array(pad).astype(dtype) == pad):
        raise UsageError(f"pad={pad!r} does not fit a field of {dtype}. Choose another value.")


def _remedy_if_never_padded(path: str) -> str | None:
    return next((remedy for field, remedy in NEVER_PADDED.items() if path.endswith(f"[{field!r}]")), None)


def _padded(arrays: list[Any], pad: float, pool: Pool) -> Any:
    longest = map(max, zip(*(array.shape for array in arrays), strict=True))
    # An empty list says nothing of its type.
    dtype = np.result_type(*({array.dtype for array in arrays if array.size} or {arrays[0].dtype}))
    out = pool.empty((len(arrays), *longest), dtype)
    require_fit(pad, dtype)
    out[...] = pad
    for row, array in zip(out, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return out


def _kind(value: Any) -> str:
    if kind := _USUAL_KINDS.get(type(value)):
        return kind
    if isinstance(value, _NUMBER):
        return "number"
    if isinstance(value, np.ndarray):
        return "array"
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, list):
        inner = value
        while isinstance(inner, list) and inner and all(isinstance(item, list) for item in inner):
            inner = inner[0] if len({len(item) for item in inner}) == 1 else [None]
        if all(isinstance(item, _NUMBER) for item in inner):
            return "numbers"
        if inner is not value or all(isinstance(item, str | bytes) for item in value):
            return "other"
    if isinstance(value, tuple | list):
        return "sequence"
    is_array = not isinstance(value, str | bytes) and any(hasattr(type(value), m) for m in _ARRAY_MARKS)
    return "array" if is_array else "other"


def _require_same(traits: list[Any], says: str, name: Callable[[int], str], path: str) -> None:
    other = next((i for i, trait in enumerate(traits) if trait != traits[0]), None)
    if other is None:
        return
    remedy = "Make them alike in a map before batch, or pass your own function as batch(collate=...)."
    if "shape" in says:
        remedy = _remedy_if_never_padded(path) or remedy
    what = f"sample{path}" if path else "the sample"
    raise DataError(
        f"Cannot make a batch: {what} {says.format(traits[0])} in {name(0)}, "
        f"but {says.format(traits[other])} in {name(other)}. {remedy}"
    )
