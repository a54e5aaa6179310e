"""`stoker.parse`: encoded records to samples, a whole chunk at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import WHOLE, Chunk, Rows, Stage
from stoker.data.output.memory import BatchMemory
from stoker.data.spec.arguments import one_of, whole_number
from stoker.data.spec.recipe import Operator
from stoker.data.spec.steps import ENDLESS
from stoker.errors import DataError, UsageError, warn
from stoker.formats import example, payloads, tensor_record
from stoker.formats.fields import ABSENT, ParsedFields, Place, Schema
from stoker.formats.framing import MAX_RECORD_BYTES
from stoker.formats.images.decoding import MODES, Decoding
from stoker.formats.images.encoded import EncodedList
from stoker.formats.tar import KEY
from stoker.ragged import RaggedColumn
from stoker.sources.layout import is_image
from stoker.sources.records.choice import FieldChoice, label_among, values_in

IMAGE_FIELDS = "image/encoded", "image", "image_raw", "encoded", "img"
_TITLES = {"example": "tf.train.Example", "tensors": "RecordIO-protobuf record"}
_LEAST_DRAFT = 16  # below it, two scales can give one size


def kind_of(record: Any) -> str | None:
    """Return "members", "example", "tensors", "mxnet", "image" or "json" for a record, or None if it is unknown."""
    if isinstance(record, Mapping):
        return "members"
    if not isinstance(record, bytes):
        raise UsageError(f"stoker.parse takes the bytes of records, not a {type(record).__name__}. Use raw=True.")
    for kind, reader in (("example", partial(example.parse, choose=lambda _: [])), ("tensors", tensor_record.parse)):
        if record[:1] in (b"\x0a", b"\x12"):
            reader(RaggedColumn.of([record]), table := ParsedFields(1, Schema()))
            if not table.malformed[0]:
                return kind
    if payloads.is_mxnet_image(record):
        return "mxnet"
    return "image" if payloads.is_encoded_image(record) else "json" if record.lstrip()[:1] == b"{" else None


def warn_of_images(where: str, names: list[str]) -> None:
    """Tell the user that the first of these images was taken, though any of them could be meant."""
    dotted = " If they are samples of their own, rename them to have a single dot." * all("." in n for n in names)
    warn(
        f"{where} has several images in a sample, and {names[0]!r} is taken, not {names[1:6]}. "
        f"Name the one that you want, as in image={names[0]!r} (--image).{dotted}"
    )


@dataclass(frozen=True, eq=False)
class Parse(Operator):
    """The operator that parses records into fields, and picks out the image and the label."""

    schema: Schema
    decoding: Decoding | None  # None leaves images as the fields that they are
    kind: str | None = None  # None has it recognised in each chunk
    image_field: str | None = None  # likewise
    choice: FieldChoice = field(default_factory=FieldChoice)
    encoding: str | None = None
    has_warned: bool = False  # of several images in a sample
    only: tuple[str, ...] = ()  # the fields of JSON to give, if not all
    _parses = True

    @staticmethod
    def _fuse(chain: Sequence[tuple[Any, int]]) -> Stage:
        if len(chain) > 1:
            raise UsageError("These records are parsed already. Open them with raw=True, or leave parse out.")
        return _Parsing(chain[0][0])

    def table_of(self, records: RaggedColumn | list[Any], place: Place | None = None) -> ParsedFields:
        """Parse records into columns. `place` may give the memory for a column. Bad records are noted in the table."""
        looks = (kind_of(records[i]) for i in range(len(records)))
        kind = self.kind or next(filter(None, looks), "example")
        table = ParsedFields(len(records), self.schema, place if self.choice.label is None else None)
        if kind in _TITLES:
            packed = records if isinstance(records, RaggedColumn) else RaggedColumn.of(records)
            if kind == "example":
                example.parse(packed, table, self._worth_reading)
            else:
                tensor_record.parse(packed, table)
            problem = f"it is no {_TITLES[kind]}, or a damaged one. To get its bytes, use raw=True or leave parse out."
            table.errors |= {i: DataError(problem) for i in np.flatnonzero(table.malformed).tolist()}
        else:
            self._add_one_by_one(table, records, kind)
        table.add_declared()
        self.choice.set_label(table)
        return table

    def _worth_reading(self, names: list[str]) -> list[str]:
        """Return the fields to parse. Of a labelled image, those are its image, its label and the ones asked for."""
        image = self.image_field or IMAGE_FIELDS[0]
        labels = [label_among(names)] if self.choice.label is None else self.choice.labels
        if not (self.decoding and image in names and any(labels)):
            return names
        return [name for name in names if name in {image, *labels, *self.schema.names, *self.choice.kept}]

    def _add_one_by_one(self, table: ParsedFields, records: Any, kind: str) -> None:
        """Parse records of a kind that has no parser for whole chunks."""
        read: Any = {
            "members": self._members,
            "mxnet": payloads.mxnet_image,
            "json": partial(payloads.json_of, encoding=self.encoding),
            "text": lambda line: {"text": payloads.text_of(line, self.encoding)},
            "image": lambda image: {IMAGE: image},
        }[kind]
        samples: list[Any] = [{}] * len(records)
        for i in range(len(records)):
            try:
                sample = read(records[i])
                samples[i] = sample if isinstance(sample, dict) else {"value": sample}
            except DataError as error:
                table.errors[i] = error
        declared = self.schema.names
        for name in self.only or dict.fromkeys(name for sample in samples for name in sample):
            if name in declared:
                table.add_each(name, partial(self._declared, name, samples))
            else:
                table.columns[name] = [sample.get(name, ABSENT) for sample in samples]

    def _members(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Parse a tar's sample. Its image gets one name, since the extension may differ from sample to sample."""
        fields = self.choice.with_named_members(payloads.members(sample, self.schema.max_bytes, self.encoding))
        if not self.decoding:
            return fields
        if self.choice.image is not None:
            images = [self.choice.image] if self.choice.image in fields else []
        else:
            images = self.image_members(fields)
        if images:
            fields[IMAGE_FIELDS[0]] = fields.pop(images[0])
        return fields

    def image_members(self, members: Iterable[str]) -> list[str]:
        """Return those members of a tar's sample that are likeliest to be its image. The first is taken."""
        images = [
            name for name in members if is_image(f".{name}") and self.choice.stored.get(name, name) not in self.asked
        ]
        if len(images) < 2:
            return images
        plain = [name for name in images if "." not in name]
        named = [name for name in images if name.rpartition(".")[0] in IMAGE_FIELDS]
        return sorted(plain or named or images, key=lambda name: name.endswith("png"))

    @property
    def asked(self) -> set[str]:
        """The fields that the user has named, other than the image."""
        return {*self.schema.names, *self.choice.kept, *self.choice.labels}

    def _declared(self, name: str, samples: list[Any], i: int) -> Any:
        """Return one sample's value of a field, in the dtype and shape that the user declared."""
        return self.schema.converted(name, samples[i].get(name, ABSENT))

    def image_in(self, table: ParsedFields) -> str | None:
        """Return the column that holds encoded images to decode, if there is one."""
        for name, column in table.columns.items() if self.decoding else ():
            if isinstance(column, list) and name not in self.schema.dtypes:
                sure = name == (self.image_field or IMAGE_FIELDS[0]) or (self.kind == "mxnet" and name == IMAGE)
                likely = (name in IMAGE_FIELDS or name.endswith("-ref")) and not (self.image_field or self.choice.image)
                if sure or (likely and any(map(payloads.is_encoded_image, column))):
                    return name
        return None

    def labels_of(self, records: list[Any]) -> list[Any]:
        """Return the label of each record, or `ABSENT` where it has none."""
        table = replace(self, schema=Schema()).table_of(records)
        name = self.choice.label_in(list(table.columns))
        return [ABSENT] * len(records) if name is None else values_in(table.columns[name])


class _Parsing:
    """The stage that runs a `Parse` on each chunk. It remembers the last chunk's layout, to parse the next faster."""

    def __init__(self, operator: Parse) -> None:
        self._operator = operator
        self._layout: example.Layout | None = None
        self._watches = bool(operator.decoding) and operator.choice.image is None and not operator.has_warned

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parsing, (self._operator,)

    def chunk_size(self, columns: Mapping[str, Any]) -> int | None:
        return None if self._operator.image_field else ENDLESS

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        def place(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            array = batch.claim(name, shape, dtype) if batch else None
            if array is None:
                return np.empty((len(chunk), *shape), dtype), np.arange(len(chunk))
            return array, chunk.slots

        encoded: Any = chunk.table.pop(WHOLE, None)
        records = chunk.whole_samples() if encoded is None else encoded.column.take(encoded.indices)
        if (layout := self._layout) is not None:
            table = ParsedFields(len(chunk), self._operator.schema, place)
            if layout.read(records if isinstance(records, RaggedColumn) else RaggedColumn.of(records), table):
                chunk.samples, chunk.table = None, {name: Rows(*column) for name, column in table.columns.items()}
                chunk.clock.lap("parse", len(chunk))
                return
        table = self._operator.table_of(records, place)
        if self._watches and KEY in table.columns:
            self._watch_images(records)
        is_plain = not self._operator.image_field and self._operator.choice.label is None
        self._layout = example.Layout.of(table) if is_plain else None
        for i, error in table.errors.items():
            chunk.fail(i, "parsing", error)
        columns, rows = self._as_images(table, len(chunk)), np.arange(len(chunk))
        partial_fields = [n for n, c in columns.items() if isinstance(c, list) and any(each is ABSENT for each in c)]
        chunk.table = {name: Rows(*c) if isinstance(c, tuple) else Rows(c, rows) for name, c in columns.items()}
        chunk.samples = None if columns and not partial_fields else [{} for _ in rows]
        for name in partial_fields:
            for sample, value in zip(chunk.samples or (), columns[name], strict=True):
                sample |= {} if value is ABSENT else {name: value}
            del chunk.table[name]
        chunk.clock.lap("parse", len(chunk))

    def _watch_images(self, records: Any) -> None:
        """Warn once of a sample with several images. Only the first records were checked when the data was opened."""
        for record in (record for record in records if isinstance(record, Mapping) and len(record) > 2):
            if self._watches and (images := self._operator.image_members(record))[1:]:
                self._watches = False
                warn_of_images(f"The tar with the key {record.get(KEY)!r}", images)

    def _as_images(self, table: ParsedFields, size: int) -> dict[str, Any]:
        """Return the table's columns, with the image and the label first and under their usual names."""
        columns: dict[str, Any] = dict(table.columns)
        name = self._operator.image_field or self._operator.image_in(table)
        if name is None or self._operator.decoding is None:
            return columns
        found = columns.pop(name, None)  # a record without one is bad, also in a chunk where none has one
        first: dict[str, Any] = {
            IMAGE: EncodedList(found if isinstance(found, list) else [ABSENT] * size, self._operator.decoding)
        }
        choice = self._operator.choice
        if (label := choice.label_in(list(columns))) is None:
            return first | columns | first
        asked = table.schema.names | choice.kept
        first["label"] = columns[label] if label in choice.columns else columns.pop(label)
        if KEY not in table.columns:  # what else describes the image is left out, unless it was asked for
            columns = {name: column for name, column in columns.items() if name in asked}
        return first | {name: c for name, c in columns.items() if name != KEY or name in asked} | first


def schema_of(dtypes: Any, shapes: Any, defaults: Any, max_bytes: int = MAX_RECORD_BYTES) -> Schema:
    """Check the arguments `dtypes`, `shapes` and `defaults`, and return them as a `Schema`."""
    for title, given in {"dtypes": dtypes, "shapes": shapes, "defaults": defaults}.items():
        if not (given is None or (isinstance(given, Mapping) and all(isinstance(name, str) for name in given))):
            raise UsageError(f"{title} must be a dict by the names of fields, not {given!r:.80}.")
    types = {name: _dtype(name, value) for name, value in (dtypes or {}).items()}
    sides = {name: _shape(name, value) for name, value in (shapes or {}).items()}
    return Schema(types, sides, dict(defaults or {}), max_bytes)


def _dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if value is None or dtype.kind not in "biufcU":
        raise UsageError(f'The type of {name!r} must be a number type such as "float64", or "str", not {value!r}.')
    return dtype


def _shape(name: str, value: Any) -> tuple[int, ...]:
    sides = [-1 if side is None else side for side in (value if np.iterable(value) else [value])]
    if not all(isinstance(side, int) and (side > 0 or side == -1) for side in sides) or sides.count(-1) > 1:
        raise UsageError(f"The shape of {name!r} must be whole numbers, of which one may be -1, not {value!r}.")
    return tuple(sides)


def parse(
    dtypes: Mapping[str, Any] | None = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    mode: Literal["RGB", "L", "RGBA"] | None = "RGB",
    exif: bool = True,
    draft: int | None = None,
) -> Operator:
    """Return the step for `Dataset.map` that parses the bytes of records into dicts, as `stoker.open` does.

    It is for the records of `stoker.pipe` and of `stoker.open(..., raw=True)`. It recognises `tf.train.Example`,
    `SequenceExample`, RecordIO-protobuf, MXNet's images, WebDataset's samples, JSON objects and encoded images. A
    record with an encoded image gives `{"image": ..., "label": ...}`. One that cannot be parsed is a bad sample.

    Args:
        dtypes: Types by the name of the field. For bytes, the type of the array that they are, or "str" for text;
            for numbers, the type to convert them to.
        shapes: Shapes by the name of the field, such as `(28, 28)`; -1 stands for a length that varies. Without
            one, a single value is a number and several are an array.
        defaults: The value of each field for the records that lack it.
        mode: The Pillow mode that encoded images are converted to. With None they stay bytes, under their own names.
        exif: Whether to turn encoded images upright, as their EXIF orientation says.
        draft: Decode large JPEGs at a half, a quarter or an eighth of their size, as long as both sides keep this
            length, which must be at least 16. It is faster, and loses detail.

    Raises:
        UsageError: A type, a shape or another argument is invalid.

    Examples:
        ```python
        records = stoker.open("train.tfrecord", raw=True)
        samples = records.map(stoker.parse({"pixels": "uint8"}, shapes={"pixels": (28, 28)}))
        ```
    """
    return Parse(schema_of(dtypes, shapes, defaults), decoding_of(mode, exif, draft))


def decoding_of(mode: str | None, exif: bool, draft: int | None = None, bits: int | None = None) -> Decoding | None:
    """Check the arguments that say how images are decoded. `mode=None` gives None, for no decoding."""
    side = 0 if draft is None else min(whole_number("draft", draft, _LEAST_DRAFT), 1 << 16)
    return None if mode is None else Decoding(one_of("mode", mode, list(MODES)), bool(exif), draft=side, bits=bits)
