"""The steps that choose and arrange positions. Each defines its order by index and, if it has one, on a stream.

The orders, cursors and words here are part of a stored loader state: see `docs/stored-formats.md`.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.spec import steps
from stoker.data.spec.steps import ENDLESS, IndexStep, Pairs, Stream, StreamPass, cursor_list, cursor_number
from stoker.kernels import randomness
from stoker.kernels.array_types import Indices, Keys
from stoker.kernels.keys import derive_key


@dataclass(frozen=True)
class Shuffle(IndexStep):
    """Permutes indices in runs of `block`, or a stream one bufferful at a time, so that resuming rereads only one.

    A stream's cursor is [the number of the bufferful, the cursor before it, how many of its items have been given].
    """

    block: int
    buffer: int

    def order_text(self, is_stream: bool) -> str:
        return f"shuffle({self.block}, {self.buffer})" if is_stream else f"shuffle({self.block})"

    def trace(self, positions: Indices, keys: Keys, length: int, salt: int) -> tuple[Indices, Keys]:
        return randomness.shuffle(positions, keys, salt, length, self.block), keys

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        first, start, done = cursor or (0, None, 0)
        for number, held in enumerate(steps.batched(stream.read(key, start, run), self.buffer), first):
            steps.require_reached(done, len(held), "a shuffle buffer")
            keys = np.full(len(held), derive_key(key, -4, number), np.uint64)
            order = randomness.shuffle(np.arange(len(held)), keys, 0, len(held), 1).tolist()
            for place in range(done, len(held)):
                yield held[order[place]][0], [number, start, place + 1]
            start, done = held[-1][1], 0
        steps.require_reached(done, 0, "a shuffle buffer")

    def check_cursor(self, stream: Stream, cursor: Any) -> None:
        number, start, done = cursor_list(cursor, 3)
        cursor_number(done, self.buffer)
        if cursor_number(number) or start is not None:
            stream.check_cursor(start)


@dataclass(frozen=True)
class Take(IndexStep):
    """Keeps the first `count` positions. A stream's cursor is [how many have been taken, the cursor after the last]."""

    count: int
    counts_items = True

    def order_text(self, is_stream: bool) -> str:
        return f"take({self.count})"

    def length_after(self, length: int) -> int:
        return min(self.count, length)

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        taken, inner = cursor or (0, None)
        for number, (item, after) in zip(range(taken, self.count), stream.read(key, inner, run), strict=False):
            yield item, [number + 1, after]

    def check_cursor(self, stream: Stream, cursor: Any) -> None:
        taken, inner = cursor_list(cursor, 2)
        cursor_number(taken, self.count)
        stream.check_cursor(inner)


@dataclass(frozen=True)
class Repeat(IndexStep):
    """Makes `times` passes, each with a key of its own. A stream's cursor is [the pass, the cursor within it]."""

    times: int

    def order_text(self, is_stream: bool) -> str:
        return "repeat()" if self.times == ENDLESS else f"repeat({self.times})"

    def length_after(self, length: int) -> int:
        return min(self.times * length, ENDLESS)

    def trace(self, positions: Indices, keys: Keys, length: int, salt: int) -> tuple[Indices, Keys]:
        return positions % length, randomness.derive_each(keys, positions // length)

    def transform(self, stream: Stream, key: int, cursor: Any, run: StreamPass) -> Pairs:
        first, inner = cursor or (0, None)
        for number in range(first, self.times):
            empty = inner is None
            for item, after in stream.read(derive_key(key, number), inner, run):
                empty = False
                yield item, [number, after]
            if empty and self.times == ENDLESS:
                return
            inner = None

    def check_cursor(self, stream: Stream, cursor: Any) -> None:
        number, inner = cursor_list(cursor, 2)
        cursor_number(number, self.times - 1)
        stream.check_cursor(inner)


@dataclass(frozen=True, eq=False)
class Weighted(IndexStep):
    """Draws positions with replacement. `Dataset.sample` refuses streams, so it never meets one."""

    weights: NDArray[np.float64]

    @cached_property
    def _cumulative(self) -> NDArray[np.float64]:
        return np.cumsum(self.weights)

    def order_text(self, is_stream: bool) -> str:
        return f"sample(#{zlib.crc32(self.weights.astype('<f4').data):08x})"

    def trace(self, positions: Indices, keys: Keys, length: int, salt: int) -> tuple[Indices, Keys]:
        return randomness.choose(positions, keys, salt, self._cumulative), keys


@dataclass(frozen=True, eq=False)
class Select(IndexStep):
    """Keeps these positions, in this order. `Dataset.split` puts it first and refuses streams."""

    indices: Indices

    def order_text(self, is_stream: bool) -> str:
        return f"split({len(self.indices)} #{zlib.crc32(self.indices.astype('<i8').data):08x})"

    def length_after(self, length: int) -> int:
        return len(self.indices)

    def trace(self, positions: Indices, keys: Keys, length: int, salt: int) -> tuple[Indices, Keys]:
        return self.indices[positions], keys
