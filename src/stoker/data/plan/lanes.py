"""Plan a stream that is dealt out in lanes, so that each rank reads and filters only its own part.

A lane is the whole pipeline over some of the shards. The epoch takes an item from each lane in turn, so position p is
item p // lanes of lane p % lanes. A global batch is sorted by lane before the ranks share it, which keeps each rank
to the same few lanes. The cursor is [the positions delivered, the number of lanes], and so fits any rank.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from stoker.data.plan.ranks import RankShare
from stoker.data.plan.stream_plan import StreamPlan
from stoker.data.plan.streams import Item, has_lanes
from stoker.data.spec.index_steps import Repeat, Take
from stoker.data.spec.orders import is_endless
from stoker.data.spec.recipe import Filter, Recipe
from stoker.data.spec.sources import Reiterable
from stoker.data.spec.steps import ENDLESS, Pairs, Stream, StreamPass, Transformed, cursor_list, cursor_number
from stoker.errors import UsageError

MOST_LANES = 1 << 20
ORDER_TEXT = ", in lanes"


class LanePlan(StreamPlan):
    """One rank's batches of a stream in this many lanes."""

    _checks_batch_shuffle = False

    def __init__(self, recipe: Recipe, shard: RankShare, lanes: int) -> None:
        self._lanes, self._ranks = lanes, shard
        super().__init__(recipe, RankShare(pad=shard.pad and shard.world_size > 1), fuse=True)

    def _grouped(self, stream: Stream, samples: Recipe, size: int, drop_last: bool) -> Stream:
        limit = ENDLESS
        while isinstance(stream, Transformed) and isinstance(take := stream.step, Take):  # it counts for all ranks
            stream, limit = stream.stream, min(limit, take.count)
        stream.lane(0, 1)  # raises if it cannot be dealt out
        if self._shard.pad and not _lanes_never_end(samples):
            raise UsageError(
                f"With share_shards, each of the {self._ranks.world_size} ranks would run out at another step, and the "
                "others would wait for it. Fix the number of steps with .repeat().batch(n).take(steps), or pass "
                "pad=False to evaluate."
            )
        return _Lanes(stream, self._lanes, self._ranks, size, drop_last, limit)


def _lanes_never_end(samples: Recipe) -> bool:
    """Whether the samples repeat without end, but for a last `take`, which counts for all lanes."""
    repeats = [number for number, step in enumerate(samples.steps) if step == Repeat(ENDLESS)]
    later = Recipe(samples.source, samples.steps[max(repeats, default=0) :])
    return (bool(repeats) or is_endless(Recipe(samples.source))) and not later.follows(Filter, Take)


@dataclass(eq=False)
class _Lanes(Stream):
    """This rank's items of each global batch, as a list, up to `limit` positions."""

    stream: Stream
    lanes: int
    ranks: RankShare
    size: int
    drop_last: bool
    limit: int

    def read(self, key: int, cursor: Any, run: StreamPass) -> Pairs:
        start, lanes = cursor or (0, self.lanes)
        stride, readers, empty = self.size * self.ranks.world_size, dict[int, _Reader](), 0
        # After so many steps this rank's lanes come round again, so if all of those steps were empty, it has finished.
        period = lanes // math.gcd(lanes, stride)
        while start < self.limit:
            stop = min(start + stride, self.limit)
            if empty >= period and stop < self.limit:  # only a short last batch could still be from other lanes
                start = self.limit if self.limit == ENDLESS else self.limit - (self.limit - start) % stride
                continue
            share, group = self.ranks.share(stop - start), []
            positions = start + np.argsort(np.arange(start, stop) % lanes, kind="stable")[share.start : share.stop]
            for number, lane in (divmod(position, lanes) for position in positions.tolist()):
                if lane not in readers:
                    readers[lane] = _Reader(self.stream.lane(lane, lanes).read(key, None, run))
                if (item := readers[lane].item(number)) is not None:
                    group.append(item)
                elif self.ranks.pad and self.ranks.world_size > 1:
                    raise UsageError(
                        f"Lane {lane} of {lanes} has no samples in one of its passes, so this rank cannot keep step. "
                        "Remove empty shards, check the filter, or pass a smaller number as share_shards."
                    )
            empty = 0 if group else empty + 1
            is_short = len(group) < self.size or stop - start < stride
            yield [] if is_short and self.drop_last else group, [stop, lanes]
            start = stop

    def check_cursor(self, cursor: Any) -> None:
        position, lanes = cursor_list(cursor, 2)
        cursor_number(position, self.limit)
        cursor_number(lanes, MOST_LANES, least=1)


class _Reader:
    """One lane, whose items are asked for in rising order."""

    def __init__(self, pairs: Iterator[tuple[Item, Any]]) -> None:
        self._pairs, self._next = pairs, 0

    def item(self, number: int) -> Item | None:
        """Return the item of this number, or None if the lane has ended. Those before it are passed over."""
        pair = next(islice(self._pairs, number - self._next, None), None)
        self._next = number + 1
        return pair and pair[0]


def describe_sharing(plan: object, recipe: Recipe, world_size: int) -> list[str]:
    """Return a line for `Loader.explain` on how much of a stream each rank reads."""
    if world_size == 1 or not isinstance(plan, StreamPlan):
        return []
    if isinstance(plan, LanePlan):
        return [f"The stream is dealt out among the {world_size} ranks, and this one reads only its own lanes."]
    repeated = ["reads the whole stream"] * recipe.has_iterable
    repeated += ["runs the steps up to the last filter on every sample"] * recipe.has(Filter)
    if not repeated:
        return []
    can_share = all(has_lanes(source.items) for source, _ in recipe.paths() if isinstance(source, Reiterable))
    remedy = " Loader(share_shards=True) gives each its own part." * can_share
    return [f"Each of the {world_size} ranks {' and '.join(repeated)}, to use 1/{world_size} of it.{remedy}"]
