"""`Fields`, which says what a sample's fields are, and the context that it gives to the steps after it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from stoker.conventions import FIXED, IMAGE, MASK, OBJECT_KINDS, USUAL_KINDS
from stoker.data.chunk import Chunk, Stage
from stoker.data.output.memory import BatchMemory
from stoker.data.spec.arguments import whole_number
from stoker.data.spec.kinds import kinds_after
from stoker.data.spec.recipe import Batch, Map, Operator, Placed, Recipe
from stoker.data.spec.steps import ENDLESS
from stoker.errors import UsageError
from stoker.formats.images.depth import DepthNotices
from stoker.vision import arguments

_KINDS = FIXED, IMAGE, MASK, *OBJECT_KINDS


class Fields(Operator):
    """Say what fields are, for all later steps. It changes no sample.

    `Fields(seg="mask")` has "seg" moved as "mask" is, and likewise for "masks", "boxes" and "keypoints".
    `Fields(track="labels")` says that "track" has a value for each object, which is dropped with it.
    `Fields(depth="image")` has "depth" moved and interpolated with the image, but never recoloured or normalised.
    `Fields(original="fixed")` says that "original" is meant to stay as it is when the image is moved or mixed.

    `Fields(image="clip")` says that an "image" of four dimensions is a video, whose frames share their random
    draws. `Fields(image="batch")` says that it is a batch, whose images each have their own. With either, three
    dimensions are grey frames. `Fields(image="image")` says that they are one image, however many channels it has.

    Args:
        mask_fill: What a "mask" is padded with by the operators that have no `mask_fill` of their own. By default 255.
        flip_order: For each keypoint, the one that takes its place in a mirror image, such as `[0, 2, 1]`.
    """

    def __init__(
        self, /, *, mask_fill: float | None = None, flip_order: Sequence[int] | None = None, **kinds: str
    ) -> None:
        for name, kind in kinds.items():
            if name == IMAGE and kind not in ("clip", "batch", "image"):
                raise UsageError(f'Fields takes image="clip", image="batch" or image="image", not image={kind!r}.')
            if name != IMAGE and not (isinstance(kind, str) and kind in _KINDS):
                raise UsageError(f"Fields takes one of {', '.join(map(repr, _KINDS))} for {name}, not {kind!r}.")
        self._kinds, self._settings = kinds, dict[str, Any]()
        if mask_fill is not None:
            self._settings["mask_fill"] = arguments.mask_fill_value(mask_fill)
        if flip_order is not None:
            order = tuple(whole_number("flip_order", each, 0) for each in arguments.listed(flip_order))
            if any(other >= len(order) or order[other] != own for own, other in enumerate(order)):
                raise UsageError(f"flip_order must swap keypoints in pairs, as [0, 2, 1] does, but is {flip_order}.")
            self._settings["flip_order"] = order
        # Operators on either side of a new kind of image draw differently, so they must not be fused.
        self._is_idle = IMAGE not in kinds

    def _after(self, recipe: Recipe) -> Self:
        """Keep the operators on either side apart, if those before have moved targets that this says more about."""
        known, placed = kinds_after(recipe), copy.copy(self)
        if self._settings or any(known.get(name, FIXED) != kind for name, kind in self._kinds.items()):
            functions = (step.function for _, steps in recipe.paths() for step in steps if isinstance(step, Map))
            placed._is_idle &= not any(isinstance(each, Operator) and each._moves_targets for each in functions)
        return placed

    @staticmethod
    def _fuse(chain: Sequence[tuple["Fields", int]]) -> Stage:
        return _Unchanged()

    def __repr__(self) -> str:
        return f"Fields({', '.join(f'{name}={kind!r}' for name, kind in {**self._kinds, **self._settings}.items())})"


class _Unchanged:
    """The stage of a step that only declares something."""

    def chunk_size(self, columns: Mapping[str, Any]) -> int:
        return ENDLESS

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        pass


@dataclass(frozen=True)
class Context:
    """What the earlier steps of a dataset say about the samples that reach an operator."""

    fixed: frozenset[str] = frozenset()  # fields that are meant to stay as they are
    stack_kind: str | None = None  # what four dimensions mean: "clip", "batch", or None if nothing has said
    notices: DepthNotices = field(default_factory=DepthNotices)
    sample_kind: str | None = None  # what one sample is, also within a batch: "clip", "image", or None likewise
    image_field: str = IMAGE  # the field that operators work on
    targets: Mapping[str, str] = field(default_factory=lambda: USUAL_KINDS)  # the kind of each field that is moved
    mask_fill: float | None = None
    flip_order: tuple[int, ...] | None = None
    views: bool = False  # the image may be a tuple of views

    @classmethod
    def after(cls, recipe: Recipe) -> "Context":
        """Return the context of a step that follows this recipe. What the parts of a concat differ in is unknown."""
        paths, notices, views = list[dict[str, Any]](), None, False
        for source, steps in recipe.paths():
            said = dict.fromkeys(["stack_kind", "sample_kind", "mask_fill"])
            said["flip_order"] = getattr(source, "flip_order", None)
            for step in steps:
                function = step.function if isinstance(step, Map) else None
                if isinstance(step, Batch):
                    said["stack_kind"] = "batch"
                elif isinstance(function, Fields):
                    kind = function._kinds.get(IMAGE)
                    said["stack_kind"] = kind if kind in ("clip", "batch") else said["stack_kind"]
                    said["sample_kind"] = kind if kind in ("clip", "image") else said["sample_kind"]
                    said |= function._settings
                elif isinstance(function, InContext) and function._may_warn and function._context:
                    notices, views = function._context.notices, views or function._makes_views
            paths.append(said)
        agreed: dict[str, Any] = {
            name: value for name, value in paths[0].items() if all(each[name] == value for each in paths)
        }
        kinds = kinds_after(recipe)
        fixed = frozenset(name for name, kind in kinds.items() if kind == FIXED)
        targets = {name: kind for name, kind in kinds.items() if kind != FIXED}
        return cls(fixed, notices=notices or DepthNotices(), targets=targets, views=views, **agreed)

    def within_batch(self) -> "Context":
        """Return the context of one sample of the batches that this one describes."""
        return replace(self, stack_kind="clip" if self.sample_kind == "clip" else None)


class InContext(Placed):
    """A step that needs its `Context`. Each dataset holds a copy, so that one step can serve several."""

    _context: Context | None = None
    _makes_views = False

    @property
    def _may_warn(self) -> bool:
        """Whether this step can warn. Later steps then share its record of warnings, so that none is repeated."""
        return True

    def _after(self, recipe: Recipe) -> Self:
        placed = copy.copy(self)
        placed._context = Context.after(recipe)
        return placed
