"""The base class of the operators that are fused into passes over images."""

from __future__ import annotations

import contextlib
import inspect
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stoker.data.chunk import Stage
from stoker.data.spec.recipe import Operator
from stoker.kernels.compiler.processes import expect
from stoker.vision.fields import Context, InContext
from stoker.vision.fusion import FusedStage
from stoker.vision.rehearsal import rehearsals
from stoker.vision.sample_checks import GeometricStep
from stoker.vision.targets.parts import InBatches, InViews
from stoker.vision.targets.sample import Targets
from stoker.vision.targets.stage import TargetStage, TargetStep
from stoker.vision.window import Chain, Window


class ImageOperator(InContext, Operator):
    """An operator that works on the image of each sample, by adding instructions or a `Pass` to a `Chain`.

    A new geometric operator is best a `WarpOperator`.
    """

    _moves_pixels = False
    _drops = False  # it drops objects
    _keeps_shape = False  # it is meant to keep the image's size and type, so `RandomApply` takes it
    _arguments: dict[str, Any]  # of the constructor, by name, for `repr`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        operator = super().__new__(cls)
        with contextlib.suppress(TypeError):  # `__init__` says what is wrong, and a copy is made without arguments
            given = inspect.signature(operator.__init__).bind(*args, **kwargs)  # type: ignore[misc]
            given.apply_defaults()
            operator._arguments = {name: value for name, value in given.arguments.items() if name != "inplace"}
        return operator

    def __init__(self) -> None:
        """Take no arguments, unless a subclass does."""

    @property
    def _may_warn(self) -> bool:
        return self._moves_targets or self._is_random

    @property
    def _moves_targets(self) -> bool:  # type: ignore[override]
        return self._moves_pixels or self._drops

    @abstractmethod
    def _add_to(self, chain: Chain, salt: int) -> None:
        """Append this operator's work. Its random draws must depend on `salt`."""

    def _edit(self, targets: Targets) -> None:
        """Change a sample's targets, after they have followed this operator's passes."""

    @staticmethod
    def _fuse(chain: Sequence[tuple[ImageOperator, int]]) -> Stage:
        operators = [operator for operator, _ in chain]
        context = next((each for each in operators if each._may_warn), operators[0])._context or Context()
        lowered, geometric, steps = Chain(), list[GeometricStep](), list[TargetStep]()
        for operator, salt in chain:
            size = lowered.least_size if all(lowered.least_size) else None
            name, own_context = type(operator).__name__, operator._context or context
            if operator._moves_pixels and (size or not geometric):
                geometric.append(GeometricStep(name, own_context, size))
            if operator._moves_targets:
                operator._add_to(alone := Chain(), salt)
                is_float = any(isinstance(each, Window) and (each.scaling or each.casting) for each in lowered.passes)
                steps.append(TargetStep(name, own_context, alone.passes, operator._edit, operator._drops, is_float))
            operator._add_to(lowered, salt)
        name, passes = " + ".join(type(operator).__name__ for operator in operators), lowered.passes or [Window()]
        is_random = any(each._is_random for each in operators)

        def stage_in(own: Context) -> TargetStage:
            return TargetStage(FusedStage(passes, name, own, geometric, is_random), steps)

        stage: Stage = stage_in(context)
        if context.stack_kind == "batch":
            stage = InBatches(stage_in(context), stage_in(context.within_batch()))
        if context.views:
            stage = InViews(stage, context)
        expect(stage, rehearsals(passes))
        return stage

    def __repr__(self) -> str:
        shown = (
            f"{name}=<array of shape {value.shape}>" if isinstance(value, np.ndarray) else f"{name}={value!r}"
            for name, value in self._arguments.items()
            if name != "mask_fill" or value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"
