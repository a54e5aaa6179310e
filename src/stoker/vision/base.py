"""What all image operators share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.data.piece import Stage
from stoker.data.recipe import Operator
from stoker.vision.fusion import Fused
from stoker.vision.window import Chain


class ImageOperator(Operator):
    _moves_pixels = False
    _arguments: dict[str, Any]

    @abstractmethod
    def _add_to(self, chain: Chain, salt: int) -> None:
        """Append this operator's work. Its random draws must depend on `salt`."""

    @staticmethod
    def _fuse(chain: Sequence[tuple[ImageOperator, int]]) -> Stage:
        lowered = Chain()
        for operator, salt in chain:
            operator._add_to(lowered, salt)
        names = [type(operator).__name__ for operator, _ in chain]
        mover = next((type(operator).__name__ for operator, _ in chain if operator._moves_pixels), None)
        return Fused(lowered.passes, " + ".join(names), mover)

    def __repr__(self) -> str:
        shown = (
            f"{name}=<array of shape {value.shape}>" if isinstance(value, np.ndarray) else f"{name}={value!r}"
            for name, value in self._arguments.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"
