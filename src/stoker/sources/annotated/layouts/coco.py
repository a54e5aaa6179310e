"""Parse a COCO file: one JSON object with "images", "annotations" and "categories"."""

import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from stoker.conventions import KEYPOINTS, MASKS
from stoker.errors import DataError
from stoker.formats.outlines import run_lengths
from stoker.sources.annotated.annotations import Annotations
from stoker.sources.annotated.builder import Builder, stated_size

# Gives the sizes of some of the images of these names.
Measure = Callable[[list[str], list[int]], list[tuple[int, int] | None]]
_FIELDS = {"area": np.float32, "iscrowd": np.int64}
_UNREADABLE = TypeError, ValueError, OverflowError, LookupError
_SIDE = re.compile(r"(?i:left|right)|(?<![A-Za-z])[LlRr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_TAKEN = object()  # stands for an object that is in the builder already


def parse(text: str, name: str, measure: Measure) -> Annotations:
    """Return the annotations in the text of the file `name`. `measure` is asked for the sizes that it leaves out."""
    builder = Builder(name, _FIELDS)

    def take(item: dict[str, Any]) -> Any:
        """Take each object as soon as it is parsed, since as lists of floats they need ten times the memory."""
        if "image_id" not in item or "file_name" in item:
            return item
        _add_object(builder, item)
        return _TAKEN

    whole = _loaded(text, take)
    if whole.get("annotations", []) != [_TAKEN] * len(builder):  # some are odd, or lie elsewhere
        builder, whole = Builder(name, _FIELDS), _loaded(text, None)
        for item in _rows(whole, "annotations"):
            _add_object(builder, item)
    categories = sorted_categories(_rows(whole, "categories"))
    for key, category in categories.items():
        points = category.get("keypoints")
        builder.add_class(key, name_of(category), len(points) if isinstance(points, list) else 0)
    ids = _add_images(builder, _rows(whole, "images"), measure)
    return builder.finish({"image_id": ids}, _flip_order(list(categories.values())))


def _loaded(text: str, take: Callable[[dict[str, Any]], Any] | None) -> dict[str, Any]:
    try:
        whole = json.loads(text, object_hook=take)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not JSON ({error}). Mend it, or export it again.") from None
    if not (isinstance(whole, dict) and "images" in whole):
        raise DataError('it has no "images", so it is no COCO file of annotations. A file of results is a list.')
    return whole


def _rows(whole: dict[str, Any], key: str) -> list[dict[str, Any]]:
    rows = whole.get(key) or []
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise DataError(f'its "{key}" are no list of JSON objects. Mend it, or export it again.')
    return rows


def _key(value: Any) -> Hashable:
    """Return an id in one form, since 7, 7.0 and "7" stand for each other in files that tools have edited."""
    if type(value) is int:
        return value
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,17}", text) else text


def name_of(category: dict[str, Any]) -> str:
    """Return a category's name, or else its id."""
    return str(category["id"] if category.get("name") is None else category["name"])


def sorted_categories(rows: list[dict[str, Any]]) -> dict[Hashable, dict[str, Any]]:
    """Return the categories by their ids, in the order of those."""
    found: dict[Hashable, dict[str, Any]] = {}
    for row in rows:
        if "id" not in row:
            raise DataError(f"the category {row!r:.80} has no id. Give it the one that its objects name.")
        if name_of(other := found.setdefault(_key(row["id"]), row)) != name_of(row):
            raise DataError(
                f"the categories {name_of(other)!r} and {name_of(row)!r} share the id {row['id']}. Mend it."
            )
    return {key: found[key] for key in sorted(found, key=lambda key: (isinstance(key, str), key))}


def _number(value: Any, default: float) -> float:
    try:
        return float(value)
    except _UNREADABLE:
        return default


def _add_object(builder: Builder, item: dict[str, Any]) -> None:
    if "segments_info" in item:
        raise DataError("it has panoptic annotations, which Stoker does not read. Open the file of instances.")
    box: Sequence[float] | None = None
    width = height = 0.0
    if (given := item.get("bbox")) is not None and given != []:
        try:
            x, y, width, height = map(float, given if isinstance(given, list) else ())
            box = x, y, x + width, y + height
        except _UNREADABLE:
            box = (math.inf,) * 4
    fields = _number(item.get("area"), width * height), _number(item.get("iscrowd"), 0) > 0
    image, label = _key(item.get("image_id")), _key(item.get("category_id"))
    builder.add_object(image, label, item.get("id", f"number {len(builder)}"), box, fields)
    if outline := item.get("segmentation"):
        try:
            _add_outline(builder, outline)
        except DataError as error:
            builder.fault("outline that cannot be read", f"is unreadable: {error}", MASKS)
        except _UNREADABLE:
            builder.fault("outline that cannot be read", "has a segmentation that is no polygon and no RLE", MASKS)
    if points := item.get("keypoints"):
        try:
            builder.add_keypoints(
                [float(x) for each in points for x in each] if type(points[0]) is list else _as_numbers(points)
            )
        except _UNREADABLE:
            builder.fault("keypoints that cannot be read", "has keypoints that are no list of numbers", KEYPOINTS)


def _as_numbers(values: Any) -> Any:
    """Return a list whose numbers were written as text as one of numbers, and anything else as it is."""
    return list(map(float, values)) if isinstance(values, list) and values and type(values[0]) is str else values


def _add_outline(builder: Builder, outline: Any) -> None:
    if isinstance(outline, dict):
        height, width = map(int, outline["size"])
        builder.add_runs(run_lengths(outline["counts"]), (height, width))
        return
    for polygon in outline if isinstance(outline[0], list) else [outline]:  # some tools leave out the outer list
        builder.add_polygon(_as_numbers(polygon))


def _add_images(builder: Builder, rows: list[dict[str, Any]], measure: Measure) -> Any:
    """Add the images, and return their ids."""
    names, sizes = [], list[tuple[int, int] | None]()
    for row in rows:
        name = row.get("file_name") or "/".join(str(row.get("coco_url", "")).split("/")[-2:])  # LVIS has only that
        if not (isinstance(name, str) and name and "id" in row) or "\0" in name:
            raise DataError(f'the image {row!r:.120} lacks its "id" or its "file_name". Mend or remove it.')
        names.append(name.replace("\\", "/"))
        sizes.append(stated_size(_number(row.get("height"), 0), _number(row.get("width"), 0)))
    if unknown := [n for n, size in enumerate(sizes) if size is None]:
        for n, size in zip(unknown, measure(names, unknown), strict=True):
            sizes[n] = size
    keys = [_key(row["id"]) for row in rows]
    for key, name, size in zip(keys, names, sizes, strict=True):
        builder.add_image(key, name, size)
    are_numbers = all(isinstance(key, int) and abs(key) < 2**63 for key in keys)
    return np.array(keys, np.int64) if are_numbers else np.array([str(row["id"]) for row in rows])


def _flip_order(categories: list[dict[str, Any]]) -> list[int] | None:
    """Return the keypoint that takes each one's place in a mirror image, if their names say so, alike for all."""
    lists = [each["keypoints"] for each in categories if isinstance(each.get("keypoints"), list) and each["keypoints"]]
    orders = set()
    for names in ([str(name) for name in each] for each in lists):
        index_of = {name.lower(): n for n, name in enumerate(names)}
        mirrored = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower() for name in names)
        orders.add(tuple(index_of.get(name, -1) for name in mirrored))
    order = list(orders.pop()) if len(orders) == 1 else []
    # Names that never mention a side, such as numbers, do not say that none swap.
    return order if sorted(order) == list(range(len(order))) != order else None
