"""How the shards of one split are read. The first records decide how all are parsed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.data.source import Classes, value_at
from stoker.errors import DataError, UsageError, warn
from stoker.formats import tar
from stoker.formats.fields import ABSENT, ParsedFields, Schema
from stoker.formats.framing import ReaderConfig
from stoker.formats.payloads import is_mxnet_image
from stoker.sources.layout import is_image
from stoker.sources.options import Options
from stoker.sources.records import sidecars
from stoker.sources.records.ambiguity import candidate_images, warn_of_other_labels, warn_of_splits
from stoker.sources.records.choice import FieldChoice, label_among, text_of_label, values_in
from stoker.sources.records.index import SUFFIX, label_texts_in
from stoker.sources.records.parsing import Parse, kind_of, warn_of_images
from stoker.sources.records.shard import Shard
from stoker.sources.records.sources import map_shards
from stoker.storage.files import is_there

SAMPLE_BY_ADVICE = 'Say what a sample is with sample_by="line", "paragraph" or "document" (--sample-by).'
_SAMPLE_SIZE, _SAMPLE_BYTES = 64, 4 << 20


def first_records(shard: Shard, config: ReaderConfig, count: int = _SAMPLE_SIZE) -> Iterator[Any]:
    """Yield a shard's first few records. Damage ends them in silence, and is reported when the data is read."""
    try:
        for record, cursor in islice(shard.records(replace(config, max_corrupt=0)), count):
            yield record
            if cursor.position > _SAMPLE_BYTES:
                return
    except DataError:
        return


def common_description(shards: Sequence[Shard]) -> sidecars.Description:
    """Return what `stoker pack` left beside these shards, which must be the same in all their folders."""
    described = sidecars.description_beside(shards[0].path)
    for shard in {str(each.path.parent): each for each in shards}.values():
        if shard.path.parent != shards[0].path.parent and sidecars.description_beside(shard.path) != described:
            raise DataError(
                f"{shards[0].name} and {shard.name} were packed with other classes or types. "
                "Give their folders as a list, which merges classes by name."
            )
    return described


class Reading(NamedTuple):
    """The shards of one split, how their records are framed and parsed, and the shards of the other splits."""

    shards: list[Shard]
    config: ReaderConfig
    parser: Parse | None
    classes: Classes | None
    others: list[list[Shard]]


def reading_of(split: str, splits: dict[str, list[Shard]], options: Options, tables: Sequence[str] = ()) -> Reading:
    """Return how one split is read. `tables` names the unused files beside the shards that may hold labels."""
    shards = splits[split]
    if other := next((shard for shard in shards if shard.framing != shards[0].framing), None):
        raise DataError(
            f"{shards[0].name} is {shards[0].framing}, but {other.name} is {other.framing}. "
            "Open each kind by itself, and join them with stoker.concat."
        )
    others = [own for name, own in splits.items() if name != split and own[0].framing == shards[0].framing]
    described, shards = common_description(shards), map_shards(Shard.fetched, shards)
    config, records = _config_and_records(shards, options)
    parser, classes = _parser(shards[0], records, options, described), described.classes
    if parser is not None and records and not options.raw:
        parser = _with_labels(parser, records, [shards, *others], config)
        fields = {name: values_in(column) for name, column in _all_fields(parser, records).columns.items()}
        if images := candidate_images(parser, records, fields):
            warn_of_images(shards[0].name, images)
            parser = replace(parser, has_warned=True)
        warn_of_other_labels(shards[0], parser, fields, tables)
        warn_of_splits(shards[0], parser, fields)
        label = label_among(list(fields)) if options.label is None else options.label
        if label != label_among(list(fields)):
            classes = None  # those that were packed belong to another field
        classes = parser.choice.classes or classes
        if not classes and isinstance(label, str):
            classes = sidecars.tfds_classes(shards[0].path, label)
        if parser.kind == "json" and options.columns and options.label is None and not parser.image_field:
            parser = replace(parser, only=tuple(dict.fromkeys([*parser.choice.columns, *sorted(options.schema.names)])))
    if shards[0].framing in ("lines", "jsonl"):
        _warn_of_lines(shards[0], records, options)
    return Reading(shards, config, parser, classes, others)


def _warn_of_lines(shard: Shard, lines: list[bytes], options: Options) -> None:
    """Warn if the first lines of text suggest that a line is not what the user takes for a sample."""
    text = "\n".join(line.decode(shard.encoding or "utf-8", "replace").strip() for line in lines).strip()
    if len(lines) == 1 and "\r" in text and options.sample_by != "document":
        warn(f"{shard.name} ends its lines with a carriage return alone, and so is one line. Save it with newlines.")
    elif "\n\n" in text and options.format is None and options.sample_by is None:
        warn(f"{shard.name} has blank lines between others, and each line is taken for a sample. {SAMPLE_BY_ADVICE}")


def _config_and_records(shards: list[Shard], options: Options) -> tuple[ReaderConfig, list[Any]]:
    """How the records of these shards are framed, and the first of them."""

    def first(config: ReaderConfig) -> list[Any]:
        return next(filter(None, (list(first_records(shard, config)) for shard in shards)), [])

    if len({shard.newline for shard in shards}) > 1:
        raise DataError(f"{shards[0].name} and the files with it differ in their encoding. Save all as UTF-8.")
    records = first(plain := replace(options.reader, newline=shards[0].newline))
    by_mxnet = options.format == "mxnet" or shards[0].path.suffix == ".rec"
    by_mxnet |= shards[0].framing == "recordio" and any(map(is_mxnet_image, records))
    config = replace(
        plain,
        magic_between_parts=by_mxnet if options.multipart == "auto" else options.multipart == "mxnet",
        dots_in_keys=shards[0].framing == "webdataset" and _has_dots_in_keys(shards[0], plain, records),
    )
    return config, records if config == plain else first(config)


def _has_dots_in_keys(shard: Shard, config: ReaderConfig, records: list[Any]) -> bool:
    """Whether members such as `cat.0.jpg` and `cat.0.cls` are samples, which WebDataset's rule would make one."""
    if records and not any(tar.labelled_prefixes(record)[1:] for record in records):
        return False
    if is_there(shard.path.with_name(shard.path.name + SUFFIX)):  # which says where its samples lie
        return False
    samples = list(first_records(shard, replace(config, dots_in_keys=True)))
    are_whole = all(
        tar.labelled_prefixes(each) == [""] and any(is_image(f".{name}") for name in each) for each in samples
    )
    starts = [re.sub(r"\.[^/]*$", "", each[tar.KEY]) for each in samples]
    return are_whole and any(one == other for one, other in pairwise(starts))


def _choice(options: Options, described: sidecars.Description) -> FieldChoice:
    if any(isinstance(name, int) for name in (options.image, *options.label_columns, *options.columns)):
        raise UsageError("The fields of records have no order. Give image=, label= and columns= as names.")
    names: Any = options.image, options.label, options.columns
    return FieldChoice(names[0], names[1], names[2], stored=described.fields)


def _parser(shard: Shard, records: list[Any], options: Options, described: sidecars.Description) -> Parse | None:
    """Return the parser that fits the first records, or None for payloads of no known kind, which stay bytes."""
    kinds = [kind for record in records[:3] if (kind := kind_of(record))]
    kind = {"lines": "text", "jsonl": "json"}.get(shard.framing) or next(iter(kinds), None)
    kind = "mxnet" if options.format == "mxnet" else kind
    schema, choice = options.schema, _choice(options, described)
    if kind is None and records and not (schema.names or choice.image or choice.labels or choice.columns):
        return None
    stored = described.schema
    if stored.names and records:  # a split without labels has none of their type
        present = Parse(Schema(), None, kind).table_of(records).columns
        stored = Schema(*({n: v for n, v in each.items() if n in present} for each in (stored.dtypes, stored.shapes)))  # type: ignore[arg-type]
    schema = replace(schema, dtypes={**stored.dtypes, **schema.dtypes}, shapes={**stored.shapes, **schema.shapes})
    image_field = choice.image if kind != "members" and options.decoding else None
    parser = Parse(schema, options.decoding, kind, image_field, choice, shard.encoding)
    if not records:
        return parser
    as_columns = replace(choice, label=None, columns=(*choice.columns, *choice.labels))
    table = replace(parser, choice=as_columns).table_of(records)
    varying = {name: (-1,) for name, column in table.columns.items() if kind == "example" and _varies(column)}
    image_field = parser.image_in(table)
    if len(table.errors) < len(records):
        lacking = [("columns", name) for name in choice.columns if name not in table.columns]
        has_image = image_field and any(isinstance(each, bytes) for each in values_in(table.columns[image_field]))
        if lacking := [("image", choice.image)] if choice.image and options.decoding and not has_image else lacking:
            raise _no_such_field(shard, parser, records, *lacking[0])
    # Whether these are images is settled here, or it would depend on which records meet in a chunk.
    decoding = options.decoding if image_field or len(table.errors) == len(records) else None
    schema = replace(schema, shapes={**varying, **schema.shapes})
    return replace(parser, schema=schema, decoding=decoding, image_field=image_field)


def _varies(column: Any) -> bool:
    """Whether a field is a list, even in a record where it happens to have one value or none."""
    values = [each for each in column if each is not ABSENT] if isinstance(column, list) else [value_at(column[0], 0)]
    sizes = {len(each) if isinstance(each, list) else np.size(each) for each in values}
    return len(sizes) > 1 and all(isinstance(each, list) or np.ndim(each) < 2 for each in values)


def _all_fields(parser: Parse, records: list[Any]) -> ParsedFields:
    """Parse every field of these records as it is stored, whatever the user chose."""
    every_field = FieldChoice(stored=parser.choice.stored)
    return Parse(Schema(), None, parser.kind, None, every_field, parser.encoding).table_of(records)


def _no_such_field(shard: Shard, parser: Parse, records: list[Any], argument: str, name: str) -> UsageError:
    names = [each for each in _all_fields(parser, records).columns if each != tar.KEY]
    what = "encoded image in a field" if argument == "image" else "field"
    return UsageError(f"{shard.name} has no {what} {name!r}. Check {argument}=; its fields are {names[:30]}.")


def _with_labels(parser: Parse, records: list[Any], splits: list[list[Shard]], config: ReaderConfig) -> Parse:
    """Check the fields that `label=` names in the first of these splits, and number texts alike in all of them."""
    choice = parser.choice
    if not choice.labels:
        return parser
    plain = replace(parser, schema=Schema(), decoding=None, choice=replace(choice, label=None, columns=choice.labels))

    def lacking(some: list[Any]) -> list[str]:
        found = plain.table_of(some).columns if some else {}
        return [name for name in choice.labels if name not in found]

    if absent := lacking(records):
        if all(lacking(list(first_records(own[0], config))) for own in splits[1:]):
            raise _no_such_field(splits[0][0], parser, records, "label", absent[0])
        warn(f"{splits[0][0].name} has no {absent[0]!r}, as other splits do, and so no labels. Pass label=() for it.")
        return replace(parser, choice=replace(choice, label=()))
    if not any(text_of_label(each) is not None for each in parser.labels_of(records)):
        return parser
    texts = map_shards(
        partial(label_texts_in, config=config, parser=parser), [shard for own in splits for shard in own]
    )
    return replace(parser, choice=replace(choice, classes=tuple(sorted(set[str]().union(*texts)))))
