"""The global generators of `random`, NumPy and torch, seeded for each call of a user's code.

In the training process they are borrowed and given back, which is safe only while the loop waits. So the
first batch is watched, and code that drew nothing in it is afterwards left alone, free to run ahead.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

ALL = frozenset(["random", "numpy.random", "torch"])

Seeded = Callable[[int, Callable[[Any], Any], Any], Any]  # (key, function, argument)


class Generator(NamedTuple):
    seed: Callable[[int], object]
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def snapshot(self) -> bytes:
        return pickle.dumps(self.get())


def generators(names: Iterable[str] = ALL) -> dict[str, Generator]:
    """Those of the names that are loaded. Their states are plain values, arrays and bytes."""
    found = {
        "random": Generator(random.seed, random.getstate, random.setstate),
        # Without the third word, NumPy would draw the very numbers that `random` does.
        "numpy.random": Generator(
            lambda key: np.random.seed([key >> 32, key & 0xFFFFFFFF, 1]),
            lambda: np.random.get_state(legacy=False),
            np.random.set_state,
        ),
    }
    if (own := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
        found["torch"] = of_torch(own)
    return {name: found[name] for name in names if name in found}


def of_torch(generator: Any) -> Generator:
    torch = sys.modules["torch"]
    return Generator(
        generator.manual_seed,
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


class Draws:
    """Which generators one loader's code uses. With `owned`, nothing else in this process draws from them."""

    def __init__(self, watching: bool = True, owned: bool = False) -> None:
        self.watching, self.owned = watching, owned
        self.used: frozenset[str] = frozenset()
        self.drawn = 0  # counts the watched calls that drew

    @property
    def borrows(self) -> bool:
        return self.watching or bool(self.used)

    @contextlib.contextmanager
    def borrowed(self, alone: bool) -> Iterator[Seeded | None]:
        """`alone` says that no other thread runs the user's code meanwhile."""
        if not (self.borrows and (alone or self.owned)):
            yield None
            return
        chosen = generators(ALL if self.watching else self.used)
        saved = [] if self.owned else [(each, each.get()) for each in chosen.values()]
        seeders = [each.seed for each in chosen.values()]

        def seeded(key: int, function: Callable[[Any], Any], argument: Any) -> Any:
            for seed in seeders:
                seed(key)
            if not self.watching:
                return function(argument)
            before = {name: each.snapshot() for name, each in chosen.items()}
            try:
                return function(argument)
            finally:
                moved = {name for name, each in chosen.items() if each.snapshot() != before[name]}
                self.used, self.drawn = self.used | moved, self.drawn + bool(moved)

        try:
            yield seeded
        finally:
            for each, state in saved:
                each.set(state)
