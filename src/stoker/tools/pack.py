"""Writes any source as shards of records. The folder appears whole, or not at all."""

import contextlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.dataset import Dataset
from stoker.data.loader import Loader
from stoker.data.spec.recipe import Recipe
from stoker.data.spec.sources import Columns
from stoker.errors import DataError, StokerError, UsageError, as_storage_error
from stoker.formats import framing, tar
from stoker.formats.images.decoding import Decoding
from stoker.host.atomic import replacing, write_text
from stoker.host.progress import progress
from stoker.sources.opening import every_split, find, open_split
from stoker.sources.options import Options
from stoker.sources.records.choice import FieldChoice
from stoker.sources.records.index import SUFFIX, index_bytes
from stoker.sources.records.parsing import Parse
from stoker.sources.records.sidecars import DESCRIPTION, DESCRIPTION_VERSION
from stoker.tools.pack_samples import Encoder, KeepEncoded

SUFFIXES = {"webdataset": ".tar", "tfrecord": ".tfrecord", "recordio": ".recordio"}
_AT_ONCE = 32


@dataclass(frozen=True)
class Packing:
    """The options of `stoker pack`."""

    format: str
    seed: int | None  # None keeps the order
    shard_bytes: int
    short_side: int | None
    quality: int
    skip: bool
    bits: int | None = None  # that the values of deep images use


def pack(data: list[str], out: Path, packing: Packing, options: Options) -> dict[str, tuple[int, int]]:
    """Pack every split into the new folder `out`, and return each one's numbers of samples and shards."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} is already there. Choose another folder, or delete it.")
    found = find(data, options)
    partial = out.absolute().with_name(f".{out.absolute().name}.{os.getpid()}.partial")
    types: dict[str, Any] = {}
    fields: dict[str, str] = {}
    written: dict[str, dict[str, int]] = {}
    with (
        as_storage_error(f"Cannot write {out}", "Free some space, or choose another folder."),
        contextlib.ExitStack() as cleanup,
    ):
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for split in every_split(found):
            samples = open_split(found, split)
            if _keeps_records(samples, packing):
                fields |= _parser_of(samples).choice.stored
                samples = open_split(find(data, replace(options, raw=True)), split)
            else:
                _warn_of_other_fields(samples)
            with progress(split, None if samples._recipe.is_stream else len(samples)) as advance:
                records = _records(samples, packing, types, fields, advance)
                written[split] = _write_split(records, partial, _file_name(split, list(written)), packing)
        if not any(written.values()):
            raise DataError(f"{found[0].location} holds no samples. Check the path.")
        description = {
            "version": DESCRIPTION_VERSION,
            "classes": open_split(found, every_split(found)[0]).classes,
            "dtypes": {name: dtype for name, (dtype, _) in types.items() if dtype is not None},
            "shapes": {name: shape for name, (_, shape) in types.items() if shape is not None},
            "fields": fields,
            "splits": written,
        }
        write_text(partial / DESCRIPTION, json.dumps(description))
        partial.rename(out)
    return {split: (sum(shards.values()), len(shards)) for split, shards in written.items()}


def _file_name(split: str, earlier: list[str]) -> str:
    """Return a safe and distinct prefix for a split's shards, since a table may call a split anything."""
    name = re.sub(r"[^\w-]", "_", split)[:100]
    return name if name == split.lower() == split else f"{name.lower()}_{len(earlier)}"


def _parser_of(samples: Dataset) -> Any:
    return getattr(next(iter(samples._recipe.steps), None), "function", None)


def _warn_of_other_fields(samples: Dataset) -> None:
    parser = _parser_of(samples)
    if isinstance(parser, Parse) and parser.kind == "example" and parser.image_field and parser.choice == FieldChoice():
        every = Dataset(Recipe(samples._recipe.source)).map(replace(parser, decoding=None))
        with contextlib.suppress(StokerError, StopIteration):
            if len(names := list(next(iter(every)))) > len(next(iter(samples))):
                message = (
                    "Of the fields %s, only the image and label are packed. --format tfrecord keeps all, unresized."
                )
                logging.getLogger("stoker").warning(message, names)


def _keeps_records(samples: Dataset, packing: Packing) -> bool:
    """Return whether the records can be copied with every field, since both formats hold the same payloads."""
    parser = _parser_of(samples)
    kinds = ("members",) if packing.format == "webdataset" else ("example", "tensors")
    if getattr(parser, "kind", None) not in kinds or packing.short_side or parser.schema.dtypes:
        return False
    return bool(parser.choice == FieldChoice(stored=parser.choice.stored) and not parser.encoding)


def _records(
    samples: Dataset, packing: Packing, types: dict[str, Any], fields: dict[str, str], advance: Callable[[int], None]
) -> Iterator[Any]:
    """Yield the encoded samples, adding to `types` and `fields` what a reader needs in order to restore them."""
    are_columns = all(isinstance(source, Columns) for source, _ in samples._recipe.paths())
    if packing.short_side and any(getattr(source, "kinds", None) for source, _ in samples._recipe.paths()):
        raise UsageError("--short-side would resize the images and not their targets. Leave it out.")
    choice = getattr(_parser_of(samples), "choice", FieldChoice())
    restored = None if are_columns else frozenset({*choice.kept, *["label"] * bool(choice.labels)})
    samples = samples if packing.seed is None else samples.shuffle()
    encode = Encoder(
        packing.format == "webdataset", packing.short_side, packing.quality, restored, Decoding(bits=packing.bits)
    )
    batches = samples.map(KeepEncoded()).map(encode, threadsafe=True).batch(_AT_ONCE, collate=list)
    options: Any = {"seed": packing.seed or 0, "world_size": 1, "on_error": "skip" if packing.skip else "raise"}
    with Loader(batches, pad=False, **options) as loader:
        for batch in loader:
            for encoded in batch:
                for name, kind in encoded["types"].items():
                    if types.setdefault(name, kind) != kind:
                        raise DataError(
                            f"The field {name!r} differs in type from sample to sample, or is blank in some. "
                            "Use --format webdataset."
                        )
                fields |= encoded["fields"]
                yield encoded
            advance(len(batch))


def _write_split(records: Iterator[Any], folder: Path, split: str, packing: Packing) -> dict[str, int]:
    """Write one split's shards, and return the number of records in each by its name."""
    keys = count()
    shards: dict[str, int] = {}
    for first in records:
        name = f"{split}-{len(shards):05d}{SUFFIXES[packing.format]}"
        shards[name] = _write_shard(chain([first], records), folder / name, keys, packing)
    return shards


def _write_shard(records: Iterable[Any], path: Path, keys: Iterator[int], packing: Packing) -> int:
    """Write records to one shard until it is full, and its index beside it. Return their number."""
    sizes, labels, previous = [], [], ""
    with replacing(path) as file, replacing(path.with_name(path.name + SUFFIX)) as index:
        for encoded in records:
            record, key = encoded["record"], f"{next(keys):09d}"
            # Neighbours with one key would be read as one sample, and a key ends at its first dot.
            own = encoded["key"] and re.sub(r"\.(?=[^/]*$)", "_", str(encoded["key"]))
            key = previous = own if own and own != previous else key
            if packing.format == "webdataset":
                framed = tar.as_members(key, record)
            else:
                framed = (framing.as_tfrecord if packing.format == "tfrecord" else framing.as_recordio)(record)
            sizes.append(file.write(framed))
            labels.append(encoded["label"])
            if file.tell() >= packing.shard_bytes:
                break
        file.write(tar.END * (packing.format == "webdataset"))
        known = {} if None in labels else {"labels": np.array(labels)}
        index.write(index_bytes(file.tell(), sizes=np.array(sizes), gaps=np.zeros(len(sizes), np.int64), **known))
    return len(sizes)
