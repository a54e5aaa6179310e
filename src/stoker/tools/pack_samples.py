"""Encodes a sample as one record, in each format that `stoker pack` writes."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from stoker.conventions import IMAGE
from stoker.data.chunk import Chunk
from stoker.data.output.memory import BatchMemory
from stoker.data.spec.recipe import Standalone
from stoker.errors import UsageError
from stoker.formats.example import as_example
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.encoded import CheckedImages, EncodedImages, decode, size_of
from stoker.formats.tar import KEY
from stoker.sources.records.choice import label_among

_EXTENSIONS = {
    b"\xff\xd8": "jpg",
    b"\x89P": "png",
    b"RI": "webp",
    b"GI": "gif",
    b"BM": "bmp",
    b"II": "tif",
    b"MM": "tif",
}


class KeepEncoded(Standalone):
    """A step that gives each sample's image as the bytes of its file, instead of decoding it."""

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        column, indices = chunk.table.get(IMAGE, (None, ()))
        if isinstance(column, EncodedImages):

            def read(i: int) -> bytes:
                data = column.encoded(index := int(indices[i]))
                if isinstance(column, CheckedImages):
                    column.check(index, size_of(data, column.decoding))
                return data

            chunk.set_field(IMAGE, chunk.each("reading", read))
            chunk.clock.lap("read", len(chunk))


@dataclass(frozen=True)
class Encoder:
    """A step that encodes a sample as the members of a tar, or as a `tf.train.Example`."""

    is_tar: bool
    short_side: int | None
    quality: int
    restored: frozenset[str] | None  # of records, the fields that are read back under their names; else all are
    decoding: Decoding  # for images that are resized

    def __call__(self, sample: Any) -> dict[str, Any]:
        """Return a dict of the `record`, its `label` and `key`, and the `types` and `fields` for the description."""
        if not isinstance(sample, Mapping):
            record = {"bin": sample} if self.is_tar else sample
            return {"record": record, "label": None, "types": {}, "fields": {}, "key": None}
        fields = {name: value for name, value in sample.items() if name != KEY}
        image = self._image(fields.get(IMAGE))
        if image is not None:
            del fields[IMAGE]
        elif self.short_side:
            raise UsageError("--short-side resizes images, and this data has none of uint8. Leave it out.")
        restored = set(fields) if self.restored is None else self.restored
        name = label_among([name for name in fields if name == "label" or name not in restored])
        # Records often hold class numbers as floats. Elsewhere a float is a quantity, even where it is whole.
        numbers: Any = int | np.integer if name in restored else int | np.number
        is_whole = name is not None and isinstance(fields[name], numbers) and float(fields[name]).is_integer()
        label = int(fields[name]) if name and is_whole else None
        types: dict[str, Any] = {}
        stored: dict[str, str] = {}
        if self.is_tar:
            content: Any = _members(fields, image, name if is_whole else None, stored)
        else:
            content = as_example(_features(fields, image, types))
            stored = {name: name for name in fields if name != "label"}
        stored = {key: name for key, name in stored.items() if name in restored or (name == "label" and image)}
        return {"record": content, "label": label, "types": types, "fields": stored, "key": sample.get(KEY)}

    def _image(self, image: Any) -> bytes | None:
        """Return an image's encoded bytes, shrunk to `short_side` if need be, or None if it is no 8-bit image."""
        is_uint8 = isinstance(image, np.ndarray) and image.dtype == np.uint8
        is_pixels = is_uint8 and image.ndim == 3 and image.shape[2] in (1, 3, 4)
        if not (is_pixels or isinstance(image, bytes)):
            return None
        if not is_pixels and (not self.short_side or min(size_of(image, self.decoding)) <= self.short_side):
            return bytes(image)
        pixels = image if is_pixels else decode(image, self.decoding)
        result = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.short_side and (scale := self.short_side / min(result.size)) < 1:
            width, height = (max(self.short_side, int(side * scale)) for side in result.size)
            result = result.resize((width, height), Image.Resampling.BILINEAR)
        was_jpeg = not is_pixels and image.startswith(b"\xff\xd8")
        result.save(file := io.BytesIO(), "JPEG" if was_jpeg else "PNG", quality=self.quality, compress_level=3)
        return file.getvalue()


def _members(
    fields: dict[str, Any], image: bytes | None, label: str | None, stored: dict[str, str]
) -> dict[str, bytes]:
    """Return the members of a tar's sample, and add to `stored` the field that each holds."""
    members = {} if image is None else {_EXTENSIONS.get(image[:2], "jpg"): image}
    for field, value in fields.items():
        is_label, name = field == label, re.sub(r"[^\w.-]", "_", field).lower()
        if is_label:
            extension, name, content = "cls", "cls", str(int(value)).encode()
        elif isinstance(value, bytes | str):
            extension, content = ("", value) if isinstance(value, bytes) else ("txt", value.encode())
        elif isinstance(value, np.ndarray | np.generic):
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            extension, content = "npy", file.getvalue()
        else:
            extension, content = "json", _json(name, value)
        name = name if name.rpartition(".")[2] == extension or not extension else f"{name}.{extension}"
        if name in members:
            raise UsageError(f"Two of the fields {list(fields)} would be the member {name!r}. Use --format tfrecord.")
        members[name] = content
        stored |= {} if is_label else {name: field}
    return members


def _json(name: str, value: Any) -> bytes:
    try:
        return json.dumps(value).encode()
    except TypeError as error:
        raise UsageError(f"The field {name!r} cannot be packed in this format ({error}). Choose another.") from error


def _features(fields: dict[str, Any], image: bytes | None, types: dict[str, Any]) -> dict[str, Any]:
    """Return the features of an Example, and add to `types` what restores each one's type and shape."""
    features: dict[str, Any] = {} if image is None else {"image/encoded": [image]}
    for name, value in fields.items():
        name = "image/class/label" if name == "label" and image is not None else name
        texts = value if isinstance(value, list) else [value]
        if texts and all(isinstance(each, bytes | str) for each in texts):
            features[name] = [each if isinstance(each, bytes) else each.encode() for each in texts]
            types |= {name: ("str", None)} if isinstance(texts[0], str) else {}
            continue
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.empty(0, object)
        if array.dtype.kind not in "biuf":
            features[name], types[name] = [_json(name, value)], ("str", None)
        elif name == "image/class/label" and array.dtype == np.float32 and array.shape == (1,):
            features[name], types[name] = array, (None, [1])  # or it would be read as a number
        elif array.dtype in (np.int64, np.float32) and array.ndim < 2:
            features[name], types[name] = array, (None, None)
        else:  # an Example has no other types, and no shapes
            features[name] = [array.tobytes()]
            types[name] = array.dtype.str, [-1, *array.shape[1:]] if array.ndim else []
    return features
