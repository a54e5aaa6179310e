"""Many records in one array, so that compiled code can take them all in one call."""

from collections.abc import Sequence

import numpy as np

from stoker.kernels.crc import Bytes
from stoker.kernels.randomness import Indices


class Packed:
    def __init__(self, data: Bytes, starts: Indices, ends: Indices) -> None:
        self.data, self.starts, self.ends = data.view(), starts, ends
        self.data.flags.writeable = False  # so that kernels are compiled for one kind of array

    @staticmethod
    def of(records: Sequence[bytes]) -> "Packed":
        edges = np.cumsum([0, *map(len, records)])
        return Packed(np.frombuffer(b"".join(records), np.uint8), edges[:-1], edges[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]].tobytes()

    def take(self, indices: Indices) -> "Packed":
        return Packed(self.data, self.starts[indices], self.ends[indices])
