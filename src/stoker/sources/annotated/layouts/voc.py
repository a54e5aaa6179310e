"""Parse Pascal VOC: an XML file of objects for each image, and masks in which each object has its number."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from stoker.conventions import MASKS
from stoker.errors import DataError
from stoker.formats.images.masks import IGNORED, VOC_COLOURS, Legend, decode_mask
from stoker.formats.outlines import runs_of
from stoker.sources.annotated.annotations import Annotations, Problem
from stoker.sources.annotated.builder import Builder, stated_size
from stoker.sources.annotated.layouts.reading import Reader
from stoker.storage.files import printable, reading

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_BACKGROUNDS = "background", "_background_", "__background__", "__ignore__"
_FLAGS = {"": 0, "0": 0, "0.0": 0, "false": 0, "no": 0, "unspecified": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
# What is taken from the near corner and from the far one, to make pixel 0 cover 0 to 1.
_FROM_ONE, _AS_WRITTEN, _BOTH_FROM_ONE = (1, 0), (0, 0), (1, 1)
_READINGS = {
    _FROM_ONE: "corners are pixels that count from 1, so 1 is taken from xmin and ymin",
    _AS_WRITTEN: "corners have fractions or count from 0, and are taken as they are",
    _BOTH_FROM_ONE: "corners are Roboflow's, so 1 is taken from each",
}
_OBJECT_NUMBERS = Legend("VOC's palette", tuple(map(str, range(len(VOC_COLOURS)))), VOC_COLOURS)


class Files(NamedTuple):
    """The paths of one image's files. Those that it lacks, or that the task does not need, are ""."""

    image: str
    xml: str
    objects: str = ""
    classes: str = ""


class _Object(NamedTuple):
    name: str
    corners: list[float] | None
    difficult: str
    polygon: list[float]
    is_turned: bool


class Document(NamedTuple):
    """What one XML file says."""

    size: tuple[int, int] | None = None
    objects: tuple[_Object, ...] = ()
    shift: tuple[int, int] | None = None  # None if its whole numbers may count from 0 or from 1
    is_official: bool = False


def document_of(text: str) -> Document:
    """Return what an XML file says, or raise a DataError. The boxes of an object's parts are no objects."""
    if "<!ENTITY" in text:
        raise DataError("it declares entities, which are never expanded. Remove them.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"it is not XML ({error}). Mend it, or export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"its root is <{root.tag}>, where Pascal VOC has <annotation>. Export it in that format.")
    elements = root.findall("object")
    if len(elements) < sum(1 for _ in root.iter("object")):
        raise DataError("it has an <object> that does not lie directly in <annotation>. Move it there.")
    objects, origin = tuple(map(_object_of, elements)), _text(root, "source/database") + " " + _text(root, "folder")
    is_official = bool(re.search(r"VOC ?20\d\d", origin)) and all(each.name in CLASSES for each in objects)
    has_fractions = any(re.search("[.,]", corner.text or "") for corner in root.iterfind("object/bndbox/*"))
    shift = (
        _BOTH_FROM_ONE if "roboflow" in origin else _FROM_ONE if is_official else _AS_WRITTEN if has_fractions else None
    )
    size = stated_size(_number(_text(root, "size/height")), _number(_text(root, "size/width")))
    return Document(size, objects, shift, is_official)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(text: str) -> float:
    try:
        return float(text if re.fullmatch(r"\d+,\d{3}", text) else text.replace(",", "."))  # 1,234 may be either
    except ValueError:
        return math.inf


def _object_of(element: ElementTree.Element) -> _Object:
    boxes, polygon = element.findall("bndbox"), element.find("polygon")
    corners = [_number(_text(box, side)) for box in boxes for side in ("xmin", "ymin", "xmax", "ymax")]
    numbered = [] if polygon is None else [each for each in polygon if re.fullmatch(r"[xy]\d{1,9}", each.tag)]
    numbered.sort(key=lambda each: (int(each.tag[1:]), each.tag))
    turns = (each for each in element.iterfind("attributes/attribute") if _text(each, "name") == "rotation")
    return _Object(
        _text(element, "name"),
        [math.inf] * 4 if len(boxes) > 1 else corners or None,
        _text(element, "difficult").lower(),
        [_number((each.text or "").strip()) for each in numbered],
        any(_number(_text(each, "value") or "0") % 180 != 0 for each in turns),
    )


def parse(items: list[Files], listed: list[str] | None, legend: Legend | None, reader: Reader) -> Annotations:
    """Return the annotations of these images. `listed` has the classes, if a file names them."""
    builder, documents = Builder(fields={"difficult": np.int64}), list[Document]()
    for index, item in enumerate(items):
        try:
            documents.append(document_of(reader.text(item.xml)) if item.xml else Document())
        except DataError as error:
            builder.add_unreadable(index, printable(item.xml), error)
            documents.append(Document())
    usual, shifts = _usual_shift(documents), Counter[tuple[int, int]]()
    used = {each.name for document in documents for each in document.objects}
    for index, (item, document) in enumerate(zip(items, documents, strict=True)):
        builder.add_image(index, item.image, size := document.size or reader.size(item.image))
        shifts[shift := document.shift or usual] += bool(document.objects)
        planes: list[Any] = []
        try:
            planes = _planes_of(item.objects, reader) if item.objects and size else []
            if planes and not item.xml:
                used.update(_add_from_masks(builder, index, item, planes, legend, reader))
                continue
            planes = _matched(planes, document, item) if item.objects and size else []
        except DataError as error:
            found, _, remedy = str(error).rpartition(". ")
            builder.add_problem(Problem("mask of objects that cannot be used", index, found, remedy, True, MASKS))
            continue
        for number, each in enumerate(document.objects):
            name = f"{number + 1} ({each.name or 'no name'}) of {printable(item.xml)}"
            _add_object(builder, index, name, each, shift, planes[number] if planes else None)
    if listed is None:
        is_official = any(each.is_official for each in documents) and used <= set(CLASSES)
        listed = list(CLASSES) if is_official else sorted(used - {""})
    for name in (name for name in dict.fromkeys(listed) if name not in _BACKGROUNDS or name in used):
        builder.add_class(repr(name), name)
    return builder.finish(notes=[f"in {count:,} file(s), {_READINGS[shift]}" for shift, count in (+shifts).items()])


def _usual_shift(documents: list[Document]) -> tuple[int, int]:
    """Return how whole numbers count. Boxes that touch the edge show it, since they begin at the first pixel."""
    undecided = (each for document in documents if document.shift is None for each in document.objects)
    counts = Counter(near for each in undecided for near in (each.corners or ())[:2])
    return _AS_WRITTEN if counts[0] > counts[1] else _FROM_ONE


def _add_object(builder: Builder, image: int, name: str, found: _Object, shift: tuple[int, int], plane: Any) -> None:
    box = found.corners and [corner - shift[n // 2] for n, corner in enumerate(found.corners)]
    builder.add_object(image, repr(found.name), name, box, [_FLAGS.get(found.difficult, 0)])
    if found.difficult not in _FLAGS:
        builder.fault("flag that cannot be read", f"has {found.difficult!r:.40} as difficult, where 0 or 1 belongs")
    if found.is_turned:
        builder.fault("rotated box", "has a rotation, and boxes must be upright")
    if plane is not None:
        builder.add_runs(runs_of(plane), plane.shape)
    elif found.polygon:
        builder.add_polygon([each - shift[0] for each in found.polygon])


def _planes_of(path: str, reader: Reader) -> list[Any]:
    """Return a mask for each object that an image of their numbers has, in the order of those."""
    with reading(path):
        numbers = decode_mask(reader.data(path), reader.exif, _OBJECT_NUMBERS, only_colours=True)
    return [numbers == number for number in np.unique(numbers).tolist() if number not in (0, IGNORED)]


def _box_around(plane: Any) -> list[float]:
    [columns], [rows] = plane.any(axis=0).nonzero(), plane.any(axis=1).nonzero()
    return [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]


def _matched(planes: list[Any], document: Document, item: Files) -> list[Any]:
    """Return the mask of each object. VOC numbers them in the order of the XML file, but other tools need not."""
    mask, xml, remedy = printable(item.objects), printable(item.xml), "Export both again."
    if len(planes) != len(document.objects):
        raise DataError(f"{mask} has {len(planes)} objects, but {xml} has {len(document.objects)}. {remedy}")
    if not planes:
        return []
    boxes = np.array([each.corners or [0.0] * 4 for each in document.objects]).clip(-1, 1 << 24)[:, None]
    around = np.array(list(map(_box_around, planes)), float)[None]
    shared = (np.minimum(boxes, around)[..., 2:] - np.maximum(boxes, around)[..., :2]).clip(0).prod(axis=2)
    own, theirs = ((each[..., 2:] - each[..., :2]).clip(0).prod(axis=2) for each in (boxes, around))
    order = (shared / (own + theirs - shared)).argmax(axis=1)
    for chosen in (order, np.arange(len(planes))):
        lies_inside = 2 * shared[np.arange(len(planes)), chosen] >= theirs[0, chosen]
        if len(set(chosen.tolist())) == len(planes) and lies_inside.all():
            return [planes[n] for n in chosen]
    raise DataError(f"the objects of {mask} do not lie in the boxes of {xml}. {remedy}")


def _add_from_masks(
    builder: Builder, image: int, item: Files, planes: list[Any], legend: Legend | None, reader: Reader
) -> list[str]:
    """Add objects that no XML file describes, each with the commonest class under it, and return those classes."""
    if not (item.classes and legend):
        raise DataError(f"{printable(item.objects)} has objects of no known class. Add their XML file.")
    with reading(item.classes):
        classes = decode_mask(reader.data(item.classes), reader.exif, legend)
    if classes.shape != planes[0].shape:
        raise DataError(f"{printable(item.objects)} and {printable(item.classes)} differ in size. Export both again.")
    names, known = [], dict(enumerate(legend.classes))
    for number, plane in enumerate(planes, 1):
        values, counts = np.unique(classes[plane], return_counts=True)
        names.append(name := known.get(value := int(values[counts.argmax()]), str(value)))
        builder.add_object(image, repr(name), f"{number} of {printable(item.objects)}", _box_around(plane), [0])
        builder.add_runs(runs_of(plane), plane.shape)
    return names
