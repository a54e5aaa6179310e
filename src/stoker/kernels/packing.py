"""Arithmetic on lengths: which pieces share a row or a bucket, and whose turn it is in a mix.

Saved loader states depend on these exact results.
"""

import numpy as np

from stoker.kernels.array_types import Indices
from stoker.kernels.jit import helper, kernel
from stoker.kernels.randomness import below

CHECKPOINT_EVERY = 256
_SWEEPS, _NEIGHBOURS = 4, 6
_MOST_PADDING = 0.045


@kernel
def best_fit(sizes: Indices, length: int) -> Indices:
    """Return the row of each piece by best-fit decreasing. `sizes` fall, from at most `length` to at least 1.

    As sizes only fall, the rows that can take the piece at hand form a stack with the tightest on top. The others
    wait in a list for each amount of room, until the sizes have come down to that.
    """
    count = len(sizes)
    rows, room = np.empty(count, np.int64), np.empty(count, np.int64)
    stack, following = np.empty(count, np.int64), np.empty(count, np.int64)
    waiting = np.full(length + 1, -1, np.int64)
    top, opened, level = 0, 0, length
    for i in range(count):
        while level > sizes[i]:
            level -= 1
            row = waiting[level]
            while row >= 0:
                stack[top], top, row = row, top + 1, following[row]
        if top == 0:
            stack[0], room[opened], top, opened = opened, length, 1, opened + 1
        rows[i] = row = stack[top - 1]
        room[row] -= sizes[i]
        if room[row] < sizes[i]:
            top -= 1
            following[row], waiting[room[row]] = waiting[room[row]], row
    return rows


@kernel
def count_pieces(lengths: Indices, length: int) -> Indices:
    """Return how many pieces have each size up to `length`, if documents are split there. The first counts nothing."""
    counts = np.zeros(length + 1, np.int64)
    for size in lengths:
        if size > length:
            counts[length] += size // length
            size %= length
        counts[size] += 1
    return counts


@kernel
def count_best_fit(wanted: Indices) -> int:
    """Return how many rows `best_fit` makes of the pieces that `count_pieces` has counted."""
    length, count = len(wanted) - 1, int(wanted[-1])
    having = np.zeros(length + 1, np.int64)  # rows by their room
    stack, top = np.empty(length + 1, np.int64), 0
    for size in range(length - 1, 0, -1):
        if having[size]:
            stack[top], top = size, top + 1
        left = wanted[size]
        while left:
            if top == 0:
                having[length] = -(-left // (length // size))
                stack[0], top, count = length, 1, count + having[length]
            room = stack[top - 1]
            filled = min(having[room], left // (room // size))
            having[room % size] += filled
            left -= filled * (room // size)
            is_last = left > 0 and having[room] > filled
            having[room] -= filled + is_last
            if having[room] == 0:
                top -= 1
            if is_last:
                having[room - left * size] += 1
                stack[top], top, left = room - left * size, top + 1, 0
    return count


@kernel
def exchange(sizes: Indices, rows: Indices, count: int, length: int, key: int) -> None:
    """Move pieces between the `count` rows at random, wherever they fit. No row is added or emptied."""
    room = np.full(count, length, np.int64)
    for i in range(len(sizes)):
        room[rows[i]] -= sizes[i]
    for draw in range(_SWEEPS * len(sizes)):
        i = draw % len(sizes)
        own, other = rows[i], below(key, 2 * draw, count)
        if sizes[i] <= room[other] and room[own] + sizes[i] < length:
            room[own] += sizes[i]
            room[other] -= sizes[i]
            rows[i] = own = other
        j = i + 1 + below(key, 2 * draw + 1, _NEIGHBOURS)  # only pieces of like size can swap in full rows
        if j < len(sizes) and sizes[i] - sizes[j] <= room[rows[j]]:
            room[own] += sizes[i] - sizes[j]
            room[rows[j]] -= sizes[i] - sizes[j]
            rows[i], rows[j] = rows[j], own


@kernel
def bucket_starts(lengths: Indices, breadths: Indices, counts: Indices, limit: int) -> Indices:
    """Return where each batch starts among samples of falling length, such that none has over `limit` with padding.

    There are `counts[i]` samples of each size. Batches are as full as can be, unless that pads too much. Each is then
    allowed ever less padding.
    """
    samples = 0
    for each in counts:
        samples += each
    starts, allowed = np.empty(samples, np.int64), limit
    while True:
        batches = done = total = padded = i = taken = 0
        while done < samples:
            length, breadth, size, used = lengths[i], 0, 0, 0
            while i < len(lengths):
                wider, own = max(breadth, breadths[i]), lengths[i] * breadths[i]
                slot, more = length * wider, counts[i] - taken
                spare = allowed - (size * slot - used)
                if (size + more) * slot > limit:
                    more = limit // slot - size
                if more * (slot - own) > spare:
                    more = spare // (slot - own) if spare > 0 else 0
                more = max(more, 0 if size else 1)
                if more:
                    breadth, size, used, taken = wider, size + more, used + more * own, taken + more
                if taken < counts[i]:
                    break
                i, taken = i + 1, 0
            starts[batches], batches, done = done, batches + 1, done + size
            total, padded = total + used, padded + size * length * breadth
        if padded - total <= _MOST_PADDING * padded:
            return starts[:batches]
        allowed = allowed * 3 // 4


@helper
def _next_turn(counts: Indices, step: int, quotas: Indices, period: int) -> int:
    """Return the source of draw `step`, counted from 1, after each has had `counts`.

    Of those that are behind, it is the one that would first fall too far behind. Every count then stays within less
    than 1 of its share (Tijdeman, "The chairman assignment problem", 1980).
    """
    margin, best = max(2, 2 * len(quotas) - 2), -1
    for i in range(len(quotas)):
        if margin * (step * quotas[i] - counts[i] * period) >= period and (
            best < 0 or (margin * (counts[i] + 1) - 1) * quotas[best] < (margin * (counts[best] + 1) - 1) * quotas[i]
        ):
            best = i
    return best


@kernel
def mix_checkpoints(quotas: Indices, period: int, checkpoints: Indices) -> None:
    """Fill each row of `checkpoints` with the sources' counts after so many times `CHECKPOINT_EVERY` draws."""
    counts = np.zeros(len(quotas), np.int64)
    for row in range(len(checkpoints)):
        for i in range(len(quotas)):
            checkpoints[row, i] = counts[i]
        for step in range(row * CHECKPOINT_EVERY, (row + 1) * CHECKPOINT_EVERY):
            counts[_next_turn(counts, step + 1, quotas, period)] += 1


@kernel(nogil=False)
def mix_draws(positions: Indices, quotas: Indices, period: int, checkpoints: Indices) -> Indices:
    """Return two rows: the source at each position, and how many draws that source has had before."""
    draws, counts, step = np.empty((2, len(positions)), np.int64), np.zeros(len(quotas), np.int64), 0
    for n in range(len(positions)):
        wanted = positions[n] % period
        if not step <= wanted < step + CHECKPOINT_EVERY:
            step = wanted - wanted % CHECKPOINT_EVERY
            for i in range(len(quotas)):
                counts[i] = checkpoints[wanted // CHECKPOINT_EVERY, i]
        while step <= wanted:
            step += 1
            source = _next_turn(counts, step, quotas, period)
            draws[0, n], draws[1, n] = source, positions[n] // period * quotas[source] + counts[source]
            counts[source] += 1
    return draws
