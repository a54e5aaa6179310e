"""The conventional name of a sample's image, and the rules that hold for that field where no operator is involved.

Sources write the field, and the trainer and the tools read it. The operators of `stoker.vision` take its name from
their `Context`. The loader never names it, and only applies the rules below.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.errors import UsageError

IMAGE = "image"

# Fields that `batch(pad=...)` never pads, each with the remedy for values whose shapes differ.
NEVER_PADDED = {
    IMAGE: "Give the images one size first, such as with .map(vision.Resize((224, 224))), and one number of channels."
}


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
