"""Parse YOLO's label files. A row is a class and a box, a polygon, or a box with keypoints, in shares of the sides."""

import math
import re

from stoker.errors import DataError
from stoker.sources.annotated.annotations import Annotations, Problem
from stoker.sources.annotated.builder import Builder
from stoker.sources.annotated.layouts.legends import MOST_CLASSES
from stoker.sources.annotated.layouts.reading import Reader, split_lines
from stoker.sources.annotated.layouts.sides import Pair
from stoker.sources.annotated.layouts.yolo_settings import Settings
from stoker.storage.files import printable

_FARTHEST = 1.5  # a larger coordinate is no share of a side
_VISIBLE = 2.0
_ROW = re.compile(r"^[ \t]*\d+(\.0*)?([ \t]+-?([01]|[01]?[.,]\d+|\d(\.\d+)?[eE][-+]\d+)){4}(\s|$)", re.MULTILINE)


def has_rows(head: str) -> bool:
    """Whether the beginning of a file has a row that reads like YOLO's."""
    return _ROW.search(head) is not None


def parse(pairs: list[Pair], settings: Settings, reader: Reader) -> Annotations:
    """Return the annotations of these images. Without names, the classes are the numbers up to the largest."""
    builder, largest = Builder(), -1
    for pair in pairs:
        index = builder.add_image(pair.image, pair.image, size := reader.size(pair.image))
        if not pair.file:
            found = f"{printable(pair.image)} has no label file"
            builder.add_problem(Problem("image without a label file", index, found, "taken to have no objects"))
        elif size is not None:
            largest = max([largest, *_add_rows(builder, index, pair, size, settings, reader)])
    classes = dict(enumerate(map(str, range(largest + 1)))) if settings.classes is None else settings.classes
    for number in range(max(classes, default=-1) + 1):
        # No row can name a number that the names leave out.
        key = number if number in classes else ("gap", number)
        builder.add_class(key, classes.get(number, str(number)), settings.keypoints)
    return builder.finish(flip_order=settings.flip_order)


def _add_rows(
    builder: Builder, index: int, pair: Pair, size: tuple[int, int], settings: Settings, reader: Reader
) -> list[int]:
    """Add the objects of one file, and return their classes."""
    file, seen = printable(pair.file), dict[tuple[float, ...], int]()
    try:
        lines = split_lines(reader.text(pair.file))
    except DataError as error:
        builder.add_unreadable(index, file, error)
        return []
    for number, line in ((n, line) for n, line in enumerate(lines, 1) if line and not line.startswith("#")):
        name = f"on line {number} of {file}"
        try:
            row = _numbers(line, settings)
        except DataError as error:
            builder.add_problem(Problem("row that cannot be read", index, f"object {name} {error}", "Mend it.", True))
            continue
        if (first := seen.setdefault(row, number)) == number:
            _add_object(builder, pair.image, name, row, size, settings)
        else:
            builder.add_problem(Problem("repeated object", index, f"object {name} repeats line {first}", "left out"))
    return [int(row[0]) for row in seen]


def _numbers(line: str, settings: Settings) -> tuple[float, ...]:
    """Return a row's numbers, or raise a DataError that goes on from the object's name."""
    try:  # spaces divide the numbers, so a comma between digits is a decimal one
        row = tuple(map(float, (re.sub(r"(?<=\d),(?=\d)", ".", line) if "," in line else line).split()))
    except ValueError:
        raise DataError(f"is {line!r:.60}, where numbers with spaces between them belong") from None
    if not all(map(math.isfinite, row)) or not (row[0].is_integer() and 0 <= row[0] < MOST_CLASSES):
        raise DataError(f"is {line!r:.60}, where a class from 0 and then finite numbers belong")
    if settings.keypoints and len(row) not in (5, wanted := 5 + settings.keypoints * settings.point_length):
        raise DataError(f"has {len(row)} numbers, where kpt_shape needs {wanted}")
    if not settings.keypoints and (len(row) < 5 or len(row) % 2 == 0):
        raise DataError(
            f"has {len(row)} numbers. A box has 5 and a polygon an odd count; keypoints need kpt_shape in a data.yaml, "
            "and a score or a track's number cannot be told from a coordinate"
        )
    if (farthest := max(row[1:5] if settings.keypoints else row[1:], key=abs)) > _FARTHEST or farthest < -_FARTHEST:
        raise DataError(f"has the coordinate {farthest:g}, where a share of the image's side, from 0 to 1, belongs")
    return row


def _add_object(
    builder: Builder, image: str, name: str, row: tuple[float, ...], size: tuple[int, int], settings: Settings
) -> None:
    (height, width), label = size, int(row[0])
    if len(row) > 5 and not settings.keypoints:
        corners = list(row[1:])
        corners[::2], corners[1::2] = xs, ys = [x * width for x in row[1::2]], [y * height for y in row[2::2]]
        builder.add_object(image, label, name, (min(xs), min(ys), max(xs), max(ys)))
        builder.add_polygon(corners)
        return
    x, y, across, down = row[1] * width, row[2] * height, row[3] * width / 2, row[4] * height / 2
    builder.add_object(image, label, name, (x - across, y - down, x + across, y + down))
    points: list[float] = []
    for at in range(5, len(row), settings.point_length):
        x, y = row[at : at + 2]
        # Without a visibility, a point that was not labelled is at the origin or before it.
        visibility = row[at + 2] if settings.point_length == 3 else _VISIBLE * (min(x, y) >= 0 and x + y > 0)
        points += x * width, y * height, visibility
    if settings.keypoints:
        builder.add_keypoints(points or [0.0] * 3 * settings.keypoints)
