"""The stored form of a loader's position. `docs/stored-formats.md` describes it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.data.plan.order import layout_of, schedule_of
from stoker.data.plan.stream_plan import Plan
from stoker.data.source import Source
from stoker.data.spec.index_steps import Shuffle
from stoker.data.spec.recipe import Batch, Filter, Mixed, Packed, Recipe
from stoker.data.spec.steps import CursorError, StreamStep
from stoker.errors import UsageError

VERSION = 1


@dataclass
class Position:
    """Where a loader stands."""

    seed: int
    epoch: int = 0
    cursor: Any = None  # None at the start of the epoch

    def next_epoch(self) -> "Position":
        return Position(self.seed, self.epoch + 1)


def describe_order(recipe: Recipe, world_size: int) -> str:
    """Return the `order` of a state: a text that names everything that a cursor depends on.

    Maps, workers, the batch size and the world size are free to change.
    """
    if isinstance(source := recipe.source, Packed):
        tokens = layout_of(source).documents.source_tokens
        words = [describe_order(source.documents, 1), f"{tokens} tokens", source.packing.order_text()]
    elif isinstance(source, Mixed):
        turns = zip(source.parts, schedule_of(source).quotas.tolist(), strict=True)
        words = [f"mix({'; '.join(f'{quota} of {describe_order(part, 1)}' for part, quota in turns)}; {source.until})"]
    elif recipe.parts:
        words = [f"concat({'; '.join(describe_order(part, 1) for part in recipe.parts)})"]
    else:
        words = [f"{len(recipe.source)} samples" if isinstance(recipe.source, Source) else "iterable"]
    # If so, the cursor counts whole batches of a stream, which cannot be cut again.
    counts_batches = recipe.is_stream and recipe.follows(Shuffle | Filter | Batch | StreamStep, Batch)
    for step in recipe.steps:
        if isinstance(step, Batch) and counts_batches:
            words.append(f"batch({step.size * (world_size if step is recipe.around_batch()[1] else 1)})")
        else:
            words.append(step.order_text(recipe.is_stream))
    return ", ".join(filter(None, words))


def to_state(position: Position, order: str) -> dict[str, Any]:
    """Return the position in its stored form."""
    return {"version": VERSION, "order": order, **copy.deepcopy(vars(position))}


def from_state(state: Any, order: str, plan: Plan) -> Position:
    """Return the position that a stored state holds. Raises if it is malformed, or does not fit this order and plan."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(f"This loader state has version {version}, from a later Stoker. Upgrade to load it.")
    if (
        version != VERSION
        or not all(type(state.get(name)) is int for name in ("version", "seed", "epoch"))
        or state["epoch"] < 0
        or not isinstance(state.get("order"), str)
        or "cursor" not in state
    ):
        raise UsageError(f"This is not what Loader.state_dict() returns: {state!r:.200}. Pass that, unchanged.")
    require_same_order(state["order"], order)
    try:
        if (cursor := state["cursor"]) is not None:
            plan.check_cursor(cursor)
    except CursorError as error:
        raise UsageError(
            f"The cursor {cursor!r:.200} does not fit this data: {error}. Pass what Loader.state_dict() returned, "
            "unchanged, or start without the state."
        ) from None
    return Position(state["seed"], state["epoch"], copy.deepcopy(cursor))


def require_same_order(saved: str, order: str) -> None:
    """Raise if a state's order is not this loader's."""
    if saved != order:
        raise UsageError(
            f"This state was saved from other data: [{saved}], where this loader has [{order}]. "
            "Build the same dataset again, or start without the state."
        )
