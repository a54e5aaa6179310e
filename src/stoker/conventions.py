"""The conventional names of a sample's image and targets, and the rules that hold where no operator is involved.

Sources write the fields, and the trainer and the tools read them. The operators of `stoker.vision` take the names from
their `Context`. The loader only applies the rules below.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.errors import UsageError

IMAGE = "image"

# Each kind of target is named after its usual field. "labels" is any value that each object has.
MASK, MASKS, BOXES, KEYPOINTS, LABELS, FIXED = "mask", "masks", "boxes", "keypoints", "labels", "fixed"
OBJECT_KINDS = BOXES, MASKS, KEYPOINTS, LABELS
USUAL_KINDS = {name: name for name in (MASK, *OBJECT_KINDS)} | {"area": LABELS, "iscrowd": LABELS}

# Fields that `batch(pad=...)` never pads, each with the remedy for values whose shapes differ.
NEVER_PADDED = {
    IMAGE: "Give the images one size first, such as with .map(vision.Resize((224, 224))), and one number of channels."
}


def object_count(sample: Mapping[str, Any], kinds: Mapping[str, str]) -> int | None:
    """Return how many objects a sample has, or None if it has no N x 4 boxes, N x H x W masks or N x K x 3 points.

    Labels alone make no objects, since they may as well be tags or tokens.
    """
    for name, kind in kinds.items():
        if kind in (BOXES, MASKS, KEYPOINTS) and (value := sample.get(name)) is not None:
            shape, inner = tuple(getattr(value, "shape", ())), value
            while isinstance(inner, list) or (shape and isinstance(inner, tuple)):  # nested lists go by their first
                shape, inner = (*shape, len(inner)), inner[0] if inner else None
                shape += tuple(getattr(inner, "shape", ()))
            if shape == (0,) or (shape[1:] == (4,) if kind == BOXES else len(shape) == 3):
                return int(shape[0])
    return None


def extent_of(image: Any) -> tuple[int, int]:
    """Return an image's height and width. Floats have their channels first, and whole numbers have them last."""
    height, width = image.shape[:2] if image.dtype.kind in "iub" else image.shape[-2:]
    return height, width


def sample_check_for(function: Callable[..., Any]) -> Callable[[str, Any], None] | None:
    """Return a check of (step name, sample) for a function that is known to mishandle some samples, or else None."""
    is_torchvisions = any(kind.__module__.startswith("torchvision.") for kind in type(function).__mro__)
    return _refuse_numpy_image if is_torchvisions else None


def _refuse_numpy_image(step: str, sample: Any) -> None:
    if isinstance(sample, dict) and isinstance(sample.get(IMAGE), np.ndarray):
        raise UsageError(
            f"{step} is a torchvision transform, and those fail on NumPy arrays or silently pass them through. "
            "Wrap it in vision.Apply(...), or use the faster operators of stoker.vision."
        )
