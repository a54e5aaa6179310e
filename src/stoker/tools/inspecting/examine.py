"""Gathers the facts that `stoker inspect` needs about each sample, on the loader's threads."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import Chunk
from stoker.data.output.memory import BatchMemory
from stoker.data.output.tree import leaves
from stoker.data.spec.recipe import Standalone
from stoker.formats.images import pillow
from stoker.formats.images.encoded import CheckedImages, EncodedImages, decode, size_of
from stoker.sources.records.choice import label_among
from stoker.tools.inspecting.target_figures import TargetFacts, facts_of_targets

_MOST_PIXELS = 1 << 16  # of one image, for its mean and deviation


class SampleFacts(NamedTuple):
    """What is kept of one sample. The fields from `size` on are for images only."""

    name: str
    digest: bytes  # of its pixels, or else of its fields besides the label
    label: int | None
    fields: tuple[tuple[str, str], ...]
    size: tuple[int, int] | None = None
    format: str = ""
    moments: Any = None  # each channel's mean, and its mean square
    has_colour: bool = False
    targets: TargetFacts | None = None


class Examine(Standalone):
    """A step that decodes each sample, and replaces it by its `SampleFacts` under the key "facts"."""

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        column, indices = chunk.table.get(IMAGE, (None, ()))
        if isinstance(column, EncodedImages):
            chunk.set_field(
                IMAGE, chunk.each("reading", lambda i: (column.encoded(index := int(indices[i])), column, index))
            )
            chunk.sweep()
        if isinstance(column, CheckedImages):  # a fault explains why a target cannot be read, so it comes first
            held = chunk.table[IMAGE]
            chunk.each("reading", lambda i: _check(*held.column[int(held.indices[i])]))
            chunk.sweep()
        samples = chunk.whole_samples()
        chunk.samples = chunk.each("decoding", lambda i: {"facts": _facts_of(chunk.name(i), samples[i])})


def _check(data: bytes, column: CheckedImages, index: int) -> None:
    column.check(index, size_of(data, column.decoding))


def _facts_of(name: str, sample: Any) -> SampleFacts:
    fields = dict(sample) if isinstance(sample, Mapping) else {"record": sample}
    image, format = fields.get(IMAGE), "array"
    if isinstance(image, tuple):
        data, column, _ = image
        fields[IMAGE] = image = decode(data, column.decoding, name)
        format = "{0.format} {0.mode}".format(pillow.opened(data))
    kinds = tuple((str(field), _kind(value, field == IMAGE)) for field, value in fields.items())
    targets = facts_of_targets(fields)
    given = fields.pop(label_among(list(fields)) or "label", None)
    label = int(given) if isinstance(given, int | np.number) and float(given).is_integer() else None
    if not (isinstance(image, np.ndarray) and image.ndim == 3 and image.size):
        fields.pop("__key__", None)
        return SampleFacts(name, _digest(leaves(fields)), label, kinds)
    has_levels = image.dtype in (np.uint8, np.uint16)
    planes = np.moveaxis(image, 2, 0) if has_levels else image
    every = int(np.sqrt(planes[0].size / _MOST_PIXELS)) + 1
    values = planes[:, ::every, ::every].astype(np.float64, order="C").reshape(len(planes), -1)
    values /= np.iinfo(image.dtype).max if has_levels else 1
    moments = np.array([values.mean(axis=1), np.einsum("cp,cp->c", values, values) / values.shape[1]])
    colour = bool((values[1:] != values[0]).any())
    size = planes.shape[1], planes.shape[2]
    return SampleFacts(name, _digest([image]), label, kinds, size, format, moments, colour, targets)


def _kind(value: Any, any_size: bool) -> str:
    if isinstance(value, np.ndarray):
        return str(value.dtype) if any_size else f"{value.dtype} {' x '.join(map(str, value.shape))}"
    return type(value).__name__


def _digest(values: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for value in values:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(repr((value.dtype, value.shape)).encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            digest.update(ascii(value).encode())
    return digest.digest()[:16]
