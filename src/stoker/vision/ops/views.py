"""`Views`: several independently drawn versions of one image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from stoker.data.chunk import Chunk, Stage
from stoker.data.dataset import Dataset
from stoker.data.output.memory import BatchMemory
from stoker.data.spec.recipe import Map, Operator, Recipe
from stoker.errors import UsageError
from stoker.formats.images.encoded import EncodedImages
from stoker.vision.fields import Context, InContext
from stoker.vision.inputs import no_image_error
from stoker.vision.ops.base import ImageOperator
from stoker.vision.targets.parts import run_views
from stoker.vision.targets.stage import field_names


class Views(InContext, Operator):
    """Decode the image once, and take it through several chains of operators, each with draws of its own.

    The "image" becomes a tuple with an item for each chain, and so does each target. After `batch`, each item is a
    batch. Operators that follow work on each view by itself.

    Args:
        *chains: Each is an operator, or a list of them. An empty list gives the image as it is.
    """

    _is_random = _makes_views = True
    _context: Context

    def __init__(self, *chains: ImageOperator | Sequence[ImageOperator]) -> None:
        self._chains: list[list[Any]] = [
            list(chain) if isinstance(chain, list | tuple) else [chain] for chain in chains
        ]
        if not chains:
            raise UsageError("Views takes a chain of operators for each view, as in Views(chain, chain).")
        for step in (step for chain in self._chains for step in chain if not isinstance(step, ImageOperator)):
            raise UsageError(
                f"Views takes lists of operators of stoker.vision that work on one image, not {step!r:.80}. Put other "
                "steps before it, or after it in a function that takes the tuple."
            )
        self._moves_targets = any(step._moves_targets for chain in self._chains for step in chain)

    def _after(self, recipe: Recipe) -> Self:
        placed = super()._after(recipe)
        if placed._context.views:
            raise UsageError("Views cannot follow Views. Give the first one all the chains.")
        placed._chains = []
        for chain in self._chains:
            steps = Dataset(recipe).map(*chain)._recipe.steps[len(recipe.steps) :]
            operators: list[Any] = [step.function for step in steps if isinstance(step, Map)]
            for operator in operators:
                operator._context = replace(operator._context, notices=placed._context.notices)
            placed._chains.append(operators)
            placed._must_be_last = placed._must_be_last or (operators[-1]._must_be_last if operators else "")
        return placed

    @staticmethod
    def _fuse(chain: Sequence[tuple["Views", int]]) -> Stage:
        [(views, salt)] = chain
        salted = ([(step, number) for number, step in enumerate(steps)] for steps in views._chains)
        return _Viewing([ImageOperator._fuse(steps) if steps else None for steps in salted], salt, views._context)

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self._chains))})"


class _Viewing:
    """The stage of `Views`."""

    def __init__(self, stages: list[Stage | None], salt: int, context: Context) -> None:
        self._stages, self._salt, self._context = stages, salt, context

    def chunk_size(self, columns: Mapping[str, Any]) -> None:
        return None

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        if (field := self._context.image_field) not in field_names(chunk):
            raise no_image_error("Views", field, f"{chunk.name(0)} has none")
        column, indices = chunk.table.get(field) or (None, chunk.indices)
        if isinstance(column, EncodedImages):
            chunk.set_field(field, chunk.each("decoding", lambda i: column[int(indices[i])]))
            chunk.clock.lap("decode", len(chunk))
            chunk.sweep()
        if len(chunk):
            run_views(chunk, batch, self._stages, self._salt, self._context, are_apart=False)
