"""The random draws of torchvision's commonest transforms, from torch's generator and in the library's order.

Decoding an image empties the processor's caches, and after that every different operator of torch's costs tens of
microseconds. The library uses nine to draw a crop and a flip, and these functions use two.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.fetch import FusedFetch

T = TypeVar("T")
_ATTEMPTS = 10
_EXP_ERROR = 1e-6  # relative; several times what `torch.exp` may be off by in float32


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Draws:
    """Draws into tensors of its own, for one batch."""

    def __init__(self) -> None:
        with torch.inference_mode(False):  # tensors made in that mode could not be written to outside it
            self._real, self._whole = torch.empty(1), torch.empty(1, dtype=torch.int64)
        self._values = self._real.numpy().data, self._whole.numpy().data
        self._log_ratios: dict[Any, list[float]] = {}

    @staticmethod
    def of(owner: FusedFetch) -> "Draws | None":
        """Return the fetch's instance, or None unless torch draws float32 on the CPU by default."""
        if torch.get_default_dtype() is not torch.float32:
            return None
        if Draws not in owner.cache:
            owner.cache[Draws] = Draws() if torch.empty(1).is_cpu else None
        draws: Draws | None = owner.cache[Draws]
        return draws

    def _uniform(self, low: float, high: float) -> float:
        self._real.uniform_(low, high)
        return self._values[0][0]

    def below(self, end: int) -> int:
        """Return `torch.randint(0, end, ())`."""
        self._whole.random_(0, end)
        return self._values[1][0]

    def is_below(self, p: float) -> bool:
        """Return `torch.rand(1) < p`, which compares in float32."""
        drawn, real = self._uniform(0.0, 1.0), self._values[0]
        real[0] = p  # type: ignore[call-overload]
        return drawn < real[0]

    def _log_ratio(self, step: Any) -> list[float]:
        stored = vars(step).get("_log_ratio")  # v2 works it out when the step is made
        key = tuple(step.ratio) if stored is None else id(stored)
        if key not in self._log_ratios:
            self._log_ratios[key] = (torch.log(torch.tensor(step.ratio)) if stored is None else stored).tolist()
            self._log_ratios[key, "kept alive"] = stored
        return self._log_ratios[key]

    def box(self, step: Any, height: int, width: int) -> Box:
        """Return the box that a `RandomResizedCrop` takes from an image of this size."""
        log_ratio = self._log_ratio(step)
        for _ in range(_ATTEMPTS):
            area = height * width * self._uniform(step.scale[0], step.scale[1])
            ratio = math.exp(self._uniform(log_ratio[0], log_ratio[1]))
            sides = math.sqrt(area / ratio), math.sqrt(area * ratio)
            if abs(sides[0] % 1 - 0.5) < sides[0] * _EXP_ERROR or abs(sides[1] % 1 - 0.5) < sides[1] * _EXP_ERROR:
                ratio = torch.exp(self._real).item()
                sides = math.sqrt(area / ratio), math.sqrt(area * ratio)
            rows, columns = round(sides[0]), round(sides[1])
            if 0 < rows <= height and 0 < columns <= width:
                return Box(self.below(height - rows + 1), self.below(width - columns + 1), rows, columns)
        rows = round(width / min(step.ratio)) if width / height < min(step.ratio) else height
        columns = round(height * max(step.ratio)) if width / height > max(step.ratio) else width
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def checked(check: Check, fast: Callable[[], T], as_written: Callable[[], T]) -> T:
    """Do as `Check.run` does, for functions that draw. Both must also leave torch's generator in the same state."""
    if check.has_failed:
        return as_written()
    if not check.is_due():
        return fast()
    before, expected = torch.get_rng_state(), as_written()
    after = torch.get_rng_state()

    def again() -> T:
        torch.set_rng_state(before)
        try:
            result = fast()
            if not torch.equal(torch.get_rng_state(), after):
                raise ValueError("it made other random draws than the library's own code")
        finally:
            torch.set_rng_state(after)
        return result

    return check.compare(again, lambda: expected)
