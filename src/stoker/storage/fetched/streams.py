"""Compressed remote shards, which are read from start to end. They are kept on the disk in chunks."""

import io
from collections.abc import Sequence
from functools import partial
from typing import BinaryIO, cast

import numpy as np

from stoker.storage.fetched.fetching import Fetcher
from stoker.storage.fetched.ranges import RemoteRecords, read_exactly
from stoker.storage.remote.client import Url
from stoker.storage.remote.remote_file import CHUNK_BYTES, RemoteFile


class RemoteStreams:
    """Opens these files so that what is read of them is kept, as far as the budget allows."""

    def __init__(self, urls: Sequence[Url]) -> None:
        self._urls = urls
        starts = [np.arange(0, url.size, CHUNK_BYTES) for url in urls]
        sizes = [np.diff(own, append=url.size) for own, url in zip(starts, urls, strict=True)]
        self._firsts = np.cumsum([0, *map(len, starts)]).tolist()
        files = np.repeat(np.arange(len(urls)), list(map(len, starts)))
        self._chunks = RemoteRecords(urls, files, np.concatenate(starts), np.concatenate(sizes))
        self._chunks.is_kept, self._chunks.unit = self._chunks.is_pinned, "chunks"
        self._fetcher: Fetcher | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_fetcher": None}

    def open(self, number: int, checks: bool = True) -> BinaryIO:
        """Open one of the files. With `checks`, raises `StorageError` if it has been replaced, even if it is kept."""
        fetcher = self._fetcher = self._fetcher or Fetcher(self._chunks)
        url, session = self._urls[number], fetcher.session
        if session.cache is not None and url.size:
            session.cache.refresh()
            if checks:
                session.count(len(read_exactly(url, 0, 1)))  # type: ignore[arg-type]
        return cast(
            BinaryIO, io.BufferedReader(RemoteFile(partial(self._read, fetcher, number), url.size, jumps=False))
        )

    def _read(self, fetcher: Fetcher, number: int, start: int, _end: int) -> bytes:
        return self._chunks.record(self._firsts[number] + start // CHUNK_BYTES, fetcher.session)

    def describe(self) -> list[str]:
        """Return a line for `Loader.explain`, if anything has been read."""
        return [self._fetcher.describe()] if self._fetcher else []
