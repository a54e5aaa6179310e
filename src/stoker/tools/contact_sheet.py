"""Shows some of the training images, as they are and as `stoker train` would augment them."""

import base64
import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image

from stoker.classifier.image_stats import default_preprocessing
from stoker.conventions import IMAGE
from stoker.data.dataset import Dataset, source
from stoker.data.loader import Loader, names_in_last_batch, without_limit_on_skipping
from stoker.errors import DataError
from stoker.report.data.inspection import ContactSheet, Row
from stoker.vision.preprocessing import PHOTO_SIDE, SMALL_SIDE, describe, operators, usual_augmentation

_ROWS, _DRAWS, _SHOWN_SIDE = 12, 3, 224
_LOOKED_AT = 200  # for one of each class


def contact_sheet(data: Dataset, images: dict[str, Any]) -> ContactSheet:
    """Return the contact sheet of a dataset. `images` is the inspection's summary of its images."""
    size = images["height"]["median"], images["width"]["median"]
    sizing = default_preprocessing(size if images["distinct_sizes"] == 1 else None, min(size), PHOTO_SIDE, [], [])
    augment = usual_augmentation(images["has_colour"], min(size))
    steps = sizing.steps(augment, fitted=sizing.resize is None)[:-1]
    rows = []
    for number, (name, sample) in enumerate(_some_of(data)):
        copies = source([{IMAGE: sample[IMAGE]}]).repeat(_DRAWS).map(*operators(steps))
        with Loader(copies, seed=number, workers=0, world_size=1) as drawn:
            after = [_as_url(each[IMAGE]) for each in drawn]
        label = sample.get("label")
        is_known = isinstance(label, int) and 0 <= label < len(data.classes or ())
        title = (data.classes or [])[label] if is_known else "" if label is None else str(label)
        rows.append(Row(name, title, _as_url(sample[IMAGE]), after))
    return ContactSheet(f"{augment}: {describe(steps)}".removesuffix(": "), max(size) <= SMALL_SIDE, rows)


def _some_of(data: Dataset) -> list[tuple[str, Any]]:
    """Return some samples with their names, from as many classes as there is room for."""
    firsts: dict[str, tuple[str, Any]] = {}
    others: list[tuple[str, Any]] = []
    loader = Loader(data.shuffle(buffer=_LOOKED_AT).take(_LOOKED_AT), world_size=1, pad=False, on_error="skip")
    without_limit_on_skipping(loader)
    with loader, contextlib.suppress(DataError):  # the inspection has reported it
        for sample in loader:
            if isinstance(sample.get(IMAGE), np.ndarray):
                entry = " ".join(names_in_last_batch(loader)()), sample
                if firsts.setdefault(str(sample.get("label")), entry) is not entry and len(others) < _ROWS:
                    others.append(entry)
            if len(firsts) >= min(_ROWS, len(data.classes or [0])) and len(firsts) + len(others) >= _ROWS:
                break
    return [*firsts.values(), *others][:_ROWS]


def _as_url(pixels: Any) -> str:
    """Return a thumbnail of an image as a data URL."""
    if pixels.dtype != np.uint8:  # floats state no range, and 16-bit images often use a small part of theirs
        values = pixels.astype(np.float32) if pixels.dtype == np.uint16 else np.moveaxis(pixels, 0, 2)
        values = np.nan_to_num(values, posinf=0, neginf=0)
        pixels = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    format = "png" if max(image.size) <= SMALL_SIDE else "jpeg"
    image.save(file := io.BytesIO(), format, quality=88)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
