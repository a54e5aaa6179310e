"""A shard of the cache of tokens and lengths: what a run of samples gave. `docs/stored-formats.md` has the layout."""

import contextlib
import json
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.host.atomic import replacing
from stoker.storage.stamps import Stamps, unchanged

VERSION = 1
_TRAILER = struct.Struct("<QQI")  # where the sizes start, where the notes start, and the CRC-32 of both


@dataclass
class Shard:
    """Each row of `sizes` has a number for each sample, and the first is their lengths. `tokens` are not read back."""

    sizes: NDArray[np.int32]
    tokens: list[NDArray[Any]] = field(default_factory=list)
    bad: list[int] = field(default_factory=list)  # the samples that cannot be read, by their index in the source
    problem: str = ""  # of the first of those
    fields: dict[str, list[Any]] = field(default_factory=dict)  # as `merged_fields` describes
    stamps: Stamps = field(default_factory=dict)  # of the files that the steps opened
    changes_itself: bool = False  # whether running the steps changes their fingerprint

    @staticmethod
    def joined(parts: Sequence["Shard"]) -> "Shard":
        """Return one shard for these, which follow each other."""
        return Shard(
            np.concatenate([part.sizes for part in parts], axis=1),
            [tokens for part in parts for tokens in part.tokens],
            [index for part in parts for index in part.bad],
            next((part.problem for part in parts if part.problem), ""),
            merged_fields([part.fields for part in parts]),
            {path: stamp for part in parts for path, stamp in part.stamps.items()},
            any(part.changes_itself for part in parts),
        )

    def write(self, path: Path) -> None:
        """Write it, so that it is there whole or not at all."""
        notes = {name: value for name, value in vars(self).items() if name not in ("sizes", "tokens")}
        sizes, text = self.sizes.astype("<i4").tobytes(), json.dumps(notes).encode()
        with replacing(path) as file:
            start = sum(file.write(tokens.data.cast("B")) for tokens in self.tokens if len(tokens))
            file.write(sizes + text + _TRAILER.pack(start, start + len(sizes), zlib.crc32(sizes + text)))

    @staticmethod
    def read(path: Path, count: int, token_bytes: int) -> "Shard | None":
        """Return the shard of so many samples, or None if it is missing, damaged or out of date."""
        with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            end = file.seek(-_TRAILER.size, 2)
            start, middle, checksum = _TRAILER.unpack(file.read())
            if start <= middle <= end and zlib.crc32(data := file.read(end - file.seek(start))) == checksum:
                sizes = np.frombuffer(data[: middle - start], "<i4").reshape(-1, count)
                shard = Shard(sizes, [], **json.loads(data[middle - start :]))
                if start == int(sizes[0].sum(dtype=np.int64)) * token_bytes and unchanged(shard.stamps):
                    return shard
        return None


def merged_fields(accounts: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """Add up accounts of fields. An entry is [the samples in which it has a value for each token, its dtype, shape]."""
    merged: dict[str, list[Any]] = {}
    for name, entry in (item for account in accounts for item in account.items()):
        count, dtype, shape = known = merged.setdefault(name, [0, *entry[1:]])
        if entry[0]:
            dtype = np.promote_types(dtype, entry[1]).name if count and dtype != entry[1] else entry[1]
            known[:] = count + entry[0], dtype, shape if count else entry[2]
    return merged
