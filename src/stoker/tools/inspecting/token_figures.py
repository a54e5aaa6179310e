"""The figures on tokens that `stoker inspect` gives."""

from typing import Any

from stoker.data.dataset import Dataset
from stoker.data.plan.order import layout_of
from stoker.data.sequences.figures import figures_of
from stoker.data.spec.orders import can_be_planned
from stoker.data.spec.recipe import Packed


def token_figures(data: Dataset, length: int) -> dict[str, Any] | None:
    """Return a dataset's tokens and lengths, and the padding of rows and buckets of `length`. A stream has none."""
    if not can_be_planned(data._recipe):
        return None
    ways = {"concat": data.pack(length), "best_fit": data.pack(length, "best_fit")}
    found = {}
    for name, way in (ways | {"bucket": data.bucket(length, field="input_ids", long="split")}).items():
        packed = way._recipe.source
        assert isinstance(packed, Packed)
        found[name] = figures_of(layout_of(packed), 0)
    figures = found["concat"]
    kept = sum(min(each, length) * count for each, count in figures.lengths.items())
    return {
        "tokens": figures.tokens,
        "by_source": [figures.by_source[number] for number, _ in enumerate(data._recipe.paths())],
        "documents": figures.documents,
        "empty": figures.lengths[0],
        "lengths": figures.spread(),
        "length": length,
        "longer": figures.longer_than(length),
        "lost_by_cutting": figures.tokens - kept,
        "rows": {name: found[name].units for name in ways},
        "padding": {name: each.padding for name, each in found.items()}
        | {"fixed": 1 - kept / (figures.documents * length) if kept else 0.0},
    }
