"""Chooses training and validation samples from records: files, streams and pipes."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from stoker.classifier.settings import Settings
from stoker.classifier.splits import HELD_OUT, Splits, hold_out
from stoker.conventions import IMAGE, USUAL_KINDS, object_count
from stoker.data.dataset import Dataset, source
from stoker.data.spec.recipe import Recipe
from stoker.data.spec.sources import RecordStream, Reiterable
from stoker.errors import DataError, UsageError
from stoker.formats.framing import ReaderConfig
from stoker.host.sagemaker import job_root
from stoker.sources.opening import find, open_split, splits_of
from stoker.sources.options import Options
from stoker.sources.records.choice import label_among
from stoker.sources.records.parsing import Parse
from stoker.sources.records.pipe import Pipe, open_channel
from stoker.sources.records.sources import StreamedRecords, numbered_classes

PIPE = "pipe:"
_PREVIEW_RECORDS, _PREVIEW_BYTES = 2000, 64 << 20
_MOST_HELD, _MOST_HELD_BYTES = 10_000, 256 << 20


def _content(record: Any) -> bytes:
    return record if isinstance(record, bytes) else b"".join(v for v in record.values() if isinstance(v, bytes))


class _Wrapper(RecordStream):
    """A base for streams that read another stream."""

    def __init__(self, stream: RecordStream) -> None:
        self._stream = stream
        if hasattr(stream, "shards"):  # by which a shuffle knows to check their length
            self.shards: Any = stream.shards


class _Peeked(_Wrapper):
    """A stream whose first records are read ahead into `head`. Its first pass repeats them, so no pipe is used up."""

    def __init__(self, stream: RecordStream) -> None:
        super().__init__(stream)
        self._check: Callable[[], None] = lambda: None
        self.head: list[tuple[Any, str]] = []
        self._rest: Iterator[tuple[Any, str]] | None = stream.records(0, lambda: self._check())
        self.is_all, size = True, 0
        for found in self._rest:
            self.head.append(found)
            if len(self.head) == _PREVIEW_RECORDS or (size := size + len(_content(found[0]))) > _PREVIEW_BYTES:
                self.is_all = False
                break

    def records(self, key: int | None, check: Callable[[], None]) -> Iterator[tuple[Any, str]]:
        rest, self._rest, self._check = self._rest, None, check
        yield from self._stream.records(key, check) if rest is None else chain(self.head, rest)


class _HoldingOut(_Wrapper):
    """Keeps every tenth record of the first pass for validation, up to a limit, and leaves those out ever after."""

    def __init__(self, stream: RecordStream) -> None:
        super().__init__(stream)
        self._passes = 0
        self.held: list[Any] = []
        self._digests: Counter[bytes] = Counter()

    def records(self, key: int | None, check: Callable[[], None]) -> Iterator[tuple[Any, str]]:
        self._passes, left, size = self._passes + 1, self._digests.copy(), 0
        for number, (record, name) in enumerate(self._stream.records(key, check)):
            has_room = self._passes == 1 and len(self.held) < _MOST_HELD and size < _MOST_HELD_BYTES
            if has_room and number % round(1 / HELD_OUT) == 1:
                self.held.append(record)
                self._digests[_digest(record)] += 1
                size += len(_content(record))
            elif left and left[digest := _digest(record)]:
                left[digest] -= 1
            else:
                yield record, name


class _Held(RecordStream):
    """The records that `_HoldingOut` has kept, as a stream."""

    def __init__(self, records: list[Any]) -> None:
        self._records = records

    def records(self, key: int | None, check: Callable[[], None]) -> Iterator[tuple[Any, str]]:
        for number, record in enumerate(self._records):
            yield record, f"held-out record {number}"


def _digest(record: Any) -> bytes:
    return hashlib.sha1(_content(record), usedforsecurity=False).digest()


def _with_source(data: Dataset, stream: RecordStream) -> Dataset:
    return Dataset(Recipe(Reiterable(stream, True, data._recipe.source.classes), data._recipe.steps))


def _pipe(location: str, settings: Settings, options: Options) -> Dataset:
    root = job_root(settings.root)
    channel = Pipe(
        location.removeprefix(PIPE), options.format, root / "pipe_state", root / "input/data", ReaderConfig()
    )
    # Every rank looks at the first records, before there is a loader to say that they share the pipe.
    return open_channel(channel.shared_by_ranks(), root / "input/config").map(Parse(options.schema, options.decoding))


def _opened(locations: list[str], settings: Settings, options: Options) -> dict[str, Dataset]:
    if any(location.startswith(PIPE) for location in locations):
        if len(locations) > 1:
            raise UsageError("A pipe cannot be joined with other data. Give one pipe:CHANNEL.")
        return {"train": _pipe(locations[0], settings, options)}
    found = find(locations, options)
    if len(found) > 1:
        raise UsageError("Records cannot be joined with other datasets here. Pack them in one go, or give one pattern.")
    return {split: open_split(found, split) for split in splits_of(found)}


def record_splits(settings: Settings, options: Options) -> Splits:
    """Open the records that the settings name, find their classes, and choose the validation data."""
    train, *others = (opened := _opened(settings.data, settings, options)).values()
    name, stream = settings.data[0], getattr(train._recipe.source, "items", None)
    classes, preview = train.classes, train
    if isinstance(stream, RecordStream):
        peeked = _Peeked(stream)
        preview = Dataset(Recipe(source([record for record, _ in peeked.head])._recipe.source, train._recipe.steps))
        train = _with_source(train, peeked)
    if not preview:
        raise DataError(f"{name} holds no records. Check the data.")
    if not isinstance(first := preview[0], Mapping) or label_among(list(first)) is None:
        raise DataError(f"{name} has no labels. Training needs records with a field such as label or labels.")
    if IMAGE in first and "label" not in first and object_count(first, USUAL_KINDS) is not None:
        raise DataError(f"{name} has labels for objects, and none for whole images. stoker train only classifies.")
    if classes is None and settings.classes is None and isinstance(stream, RecordStream):
        if isinstance(stream, StreamedRecords):
            classes = list(numbered_classes(stream.labels()) or ())
        elif peeked.is_all:
            labels = np.array([sample[label_among(list(sample))] for sample in preview])
            classes = list(numbered_classes(labels) or ())
        else:
            raise UsageError(
                f"{name} is a stream, which cannot tell how many classes there are. Say so with --classes."
            )
    classes = _with_count(classes or [], settings.classes, name)
    if settings.val:
        given = _opened(settings.val, settings, replace(options, format=None))
        val = next((data for split, data in given.items() if split != "train"), next(iter(given.values())))
        if shared := _files_of(next(iter(opened.values()))) & _files_of(val):
            raise UsageError(f"--val includes training data, such as {min(shared)}. Give other data, or leave it out.")
        if val.classes and not all(map(str.isdecimal, val.classes)) and val.classes != classes[: len(val.classes)]:
            raise DataError(f"{settings.val[0]} numbers its classes otherwise than {name}. Pack both in one go.")
        return Splits(train, val, classes, f"from {', '.join(settings.val)}", preview)
    if others:
        return Splits(train, others[0], classes, f"the {list(opened)[1]} split", preview)
    if isinstance(stream, RecordStream):
        holding = _HoldingOut(peeked)
        origin = f"every tenth record of the first pass, up to {_MOST_HELD:,}, held out of the stream"
        return Splits(_with_source(train, holding), _with_source(train, _Held(holding.held)), classes, origin, preview)
    return replace(hold_out(train, classes, name), preview=preview)


def _files_of(data: Dataset) -> set[str]:
    source: Any = getattr(data._recipe.source, "items", data._recipe.source)
    if isinstance(source, Pipe):
        return {PIPE + source.channel}
    return {shard.name if "://" in shard.name else os.path.realpath(shard.name) for shard in source.shards}


def _with_count(classes: list[str], count: int | None, name: str) -> list[str]:
    """Return the classes, extended with numbered ones up to the `count` of `--classes`."""
    if count is not None and count < len(classes):
        raise UsageError(f"--classes is {count}, but {name} has the label {len(classes) - 1}. Raise it.")
    classes = [*classes, *map(str, range(len(classes), count or 0))]
    if len(classes) < 2:
        raise DataError(f"{name} needs one class number, from 0 up, in each record, and two classes or more.")
    return classes


class CheckedLabels:
    """A step for batches that refuses labels out of range, which would otherwise fail an assertion on the device."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        given = np.asarray(batch["label"])
        labels = given.astype(np.int64) if given.dtype.kind in "biuf" and given.ndim == 1 else None
        if labels is None or (labels != given).any() or labels.min() < 0 or labels.max() >= self._classes:
            raise DataError(f"its labels are not all whole numbers from 0 to {self._classes - 1}. Check --classes.")
        return {IMAGE: batch[IMAGE if IMAGE in batch else "features"], "label": labels}
