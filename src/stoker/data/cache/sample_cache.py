"""`Dataset.cache`: keep what the steps so far made of each sample, for as long as it is still right."""

import contextlib
import operator
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.cache.fingerprint import fingerprint
from stoker.data.cache.places import Found, Places
from stoker.data.chunk import Chunk, Rows
from stoker.data.exec.snapshot import Snapshot
from stoker.data.source import Source, value_at
from stoker.data.spec.index_steps import Take
from stoker.data.spec.recipe import Batch, Cache, Filter, Map, Recipe, SampleStep, is_random, is_users
from stoker.data.spec.sources import Columns
from stoker.data.spec.steps import StreamStep
from stoker.errors import UsageError
from stoker.host.locks import fork_safe
from stoker.host.memory import available_memory
from stoker.kernels.array_types import Indices
from stoker.ragged import RaggedColumn
from stoker.storage import record_store, sample_bytes
from stoker.storage.record_store import RecordStore
from stoker.storage.stamps import Stamps, track_every_open, unchanged

_MEMORY_SHARE, _DISK_SHARE = 0.4, 0.8  # of what is free


def cached(recipe: Recipe, folder: Path | None, max_bytes: int | None) -> Recipe:
    """Return the recipe with a cache step added. Raises if its samples are random, or have no fixed index."""
    if recipe.has_iterable:
        raise UsageError("cache knows samples by their index, and an iterable has none. Use stoker.source(list(...)).")
    if recipe.has(Batch | StreamStep) or recipe.has_packed or recipe.follows(Take, Filter):
        raise UsageError(
            "cache keeps single samples. Call it before batch or pack, before any stream step, and before a take "
            "that follows a filter."
        )
    stores = []
    for source, steps in recipe.paths():
        assert isinstance(source, Source)
        sample_steps = [step for step in steps if isinstance(step, SampleStep)]
        for step in sample_steps:
            if isinstance(step, Map | Filter) and (is_random(step.function) or getattr(step.function, "_draws", False)):
                name = getattr(step.function, "__name__", type(step.function).__name__)
                raise UsageError(
                    f"cache() would repeat one random outcome in every epoch: {name} is random. Move it after cache()."
                )
        stores.append(SampleCache(source, sample_steps, folder, max_bytes, len(source) / max(recipe.source_size, 1)))
    return recipe.then(Cache(tuple(stores)))


def _keeps_other_fields(sample: Any, source: Columns, index: int, field: str) -> bool:
    """Return whether a sample has the source's fields, with the source's values in all but one."""
    if not isinstance(sample, dict) or list(sample) != list(source.columns):
        return False
    pairs = ((sample[name], value_at(column, index)) for name, column in source.columns.items() if name != field)
    return all(np.asarray(a).dtype == np.asarray(b).dtype != object and np.array_equal(a, b) for a, b in pairs)


class SampleCache:
    """The samples of one source after some steps. A record is (stamps of the files read, [sample] or [])."""

    def __init__(
        self, source: Source, steps: Sequence[SampleStep], folder: Path | None, max_bytes: int | None, share: float
    ) -> None:
        self._source, self._steps, self._folder = source, steps, folder
        self._max_bytes, self._share = max_bytes, share
        self._has_users_code = source.is_users or any(map(is_users, steps))
        self._store: RecordStore | None = None
        self._fingerprint = self._source_fingerprint = ""
        # Code that changes its own state, such as a count of calls, would look different in every epoch.
        self._changes_itself: bool | None = None
        self._snapshot: Snapshot | None = None  # of the steps as they were fingerprinted
        self._read_once: Stamps | None = None  # files that the first sample opened for all
        self._places: dict[RecordStore, dict[str, Places]] = {}  # for each field that has been viewed
        self._opening = fork_safe(threading.RLock())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None, "_places": {}, "_changes_itself": True}  # nobody changes a copy

    def serves(self, source: Source | None, steps: Sequence[SampleStep]) -> bool:
        """Whether this is the cache of this very source after these very steps."""
        same_steps = len(steps) == len(self._steps) and all(map(operator.is_, steps, self._steps))
        return source is self._source and same_steps

    def _fingerprint_steps(self) -> str:
        steps = [getattr(step, "function", step) for step in self._steps if not isinstance(step, Cache)]
        kinds = [type(step) for step in self._steps if not isinstance(step, Cache)]
        return fingerprint((kinds, steps, self._source if self._source.is_users else None))

    def renew(self) -> RecordStore:
        """Return the store for a new epoch. It is a new one if the steps' code or data have changed."""
        with self._opening:
            if self._store is None or not self._changes_itself:
                current = self._fingerprint_steps()
                if self._store is None or current != self._fingerprint:
                    self._store, self._fingerprint, self._places = self._open(current), current, {}
                self._snapshot = self._take_snapshot()
            return self._store

    def _take_snapshot(self) -> Snapshot:
        steps = [step.function for step in self._steps if is_users(step)]
        items = getattr(self._source, "_items", None) if self._source.is_users else None
        return Snapshot({"steps": steps, "source": items}, 0)

    def _open(self, work: str) -> RecordStore:
        path, limit = None, self._max_bytes
        if self._folder is not None:
            self._source_fingerprint = self._source_fingerprint or fingerprint(
                None if self._source.is_users else self._source
            )
            path = self._folder / f"{fingerprint((work, self._source_fingerprint))}.v{record_store.VERSION}.samples"
        if limit is None and path is None:
            limit = int(_MEMORY_SHARE * available_memory())
        elif limit is None and path is not None:
            there = next(folder for folder in path.parents if folder.exists())
            limit = int(_DISK_SHARE * shutil.disk_usage(there).free) + (path.stat().st_size if path.exists() else 0)
        return RecordStore(path, len(self._source), int((limit or 0) * self._share))

    def lacking(self, indices: Indices) -> Indices:
        """Return those of these samples that have no record."""
        store = self._store or self.renew()
        return np.array([index for index in indices.tolist() if not store.has(index)], np.int64)

    def fill(self, chunk: Chunk, make: Callable[[Chunk, None], Chunk], viewed: str | None) -> None:
        """Give the chunk its samples. `make` runs the steps for those that are not kept.

        The field `viewed` is only read by the next step, and then replaced, so it need not be copied.
        """
        store = self._store or self.renew()
        if viewed is not None and self._fill_with_views(store, chunk, viewed):
            return
        indices = chunk.indices.tolist()
        records = [self._read(store, index, viewed) for index in indices]
        missing = np.array([i for i, record in enumerate(records) if record is None], np.int64)
        chunk.clock.lap("read cache", len(indices) - len(missing))
        if len(missing):
            if self._has_users_code:
                track_every_open()
            fresh = Chunk(chunk.source, chunk.indices[missing], chunk.keys[missing], chunk.slots[missing], chunk.task)
            fresh.files, fresh.fetched = {}, chunk.fetched
            samples = make(fresh, None).whole_samples()
            made = dict(zip(fresh.slots.tolist(), samples, strict=True))
            failed = {failure.slot for failure in fresh.failures}
            chunk.failures += fresh.failures
            self._detect_self_changes()
            if self._read_once is None:
                first, *others = (fresh.files.get(slot, {}) for slot in chunk.slots[missing].tolist())
                self._read_once = first if len(first) > min(map(len, others), default=1) else {}
            # What was made after a change in mid-epoch does not belong under this fingerprint.
            room = store.has_room() and (self._changes_itself or not (self._snapshot and self._snapshot.changes()))
            for i, slot in zip(missing.tolist(), chunk.slots[missing].tolist(), strict=True):
                records[i] = self._read_once | fresh.files.get(slot, {}), [made[slot]] if slot in made else []
                if room and slot not in failed:
                    store.put(indices[i], sample_bytes.encode(records[i], trusted=store.path is None))
            chunk.clock.lap("write cache", len(missing) * room)
        chunk.samples = []
        for i, (stamps, samples) in enumerate(record for record in records if record is not None):
            chunk.samples += samples or [None]
            if not samples:
                chunk.drop(i)
            if chunk.files is not None:  # on its way into a later cache
                chunk.files.setdefault(int(chunk.slots[i]), {}).update(stamps)
        chunk.sweep()

    def _fill_with_views(self, store: RecordStore, chunk: Chunk, field: str) -> bool:
        """Give the chunk columns instead of samples, if the cache is in memory and only one field needs it.

        The other fields must be arrays, which are then taken from the source.
        """
        source = self._source
        if store.path is not None or self._has_users_code or chunk.files is not None or not isinstance(source, Columns):
            return False
        known = self._places.setdefault(store, {})
        if field not in known:
            others = [column for name, column in source.columns.items() if name != field]
            if field not in source.columns or not all(isinstance(column, np.ndarray) for column in others):
                return False
            if isinstance(source.columns[field], np.ndarray) and not self._steps:
                return False
            known.setdefault(field, Places(len(source)))
        places = known[field].of(chunk.indices, lambda index: self._locate(store, source, index, field))
        if places is None:
            return False
        chunk.table = {name: Rows(column, chunk.indices) for name, column in source.columns.items()}
        column, count = RaggedColumn(store.contents_mapped(), places[0], places[1], places[2:].T), len(chunk.indices)
        chunk.table[field] = Rows(column, np.arange(count))
        chunk.clock.lap("read cache", count)
        return True

    def _locate(self, store: RecordStore, source: Columns, index: int, field: str) -> Found | None:
        """Return the record's stamps, and the field's start, end and shape in the mapped store, if it lies there."""
        if (record := self._read(store, index, field)) is None or not record[1]:
            return None
        stamps, [sample] = record
        if self._steps and not _keeps_other_fields(sample, source, index, field):
            return None
        array, mapped = sample.get(field), store.contents_mapped()
        if not (isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] <= 4):
            return None
        start = array.ctypes.data - mapped.ctypes.data  # another thread may have mapped it anew since
        end = start + array.size
        return (stamps, (start, end, *array.shape)) if 0 <= start < end <= len(mapped) else None

    def _detect_self_changes(self) -> None:
        if self._changes_itself is None:
            self._changes_itself = True
            with contextlib.suppress(RuntimeError):  # another thread is changing it at this very moment
                self._changes_itself = self._has_users_code and self._fingerprint_steps() != self._fingerprint

    @staticmethod
    def _read(store: RecordStore, index: int, viewed: str | None) -> Any:
        data = store.get(index) if viewed is None else store.view(index)
        try:
            record = None if data is None else sample_bytes.decode(data, store.path is None, viewed)
            return record if record is not None and unchanged(record[0]) else None
        except (ValueError, TypeError, LookupError, AttributeError):  # not written by us
            return None

    def describe(self) -> str:
        """Return a sentence for `Loader.explain` on how full the cache is."""
        count, size = self._store.contents() if self._store else (0, 0)
        where = "memory" if self._folder is None else self._folder
        return f"The cache in {where} holds {count:,} of {len(self._source):,} samples, in {size / 2**20:,.0f} MiB."
