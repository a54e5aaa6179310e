"""Gather images and objects as a parser meets them, then mend and check them all alike."""

import math
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.conventions import BOXES, KEYPOINTS, LABELS, MASKS
from stoker.kernels.array_types import Indices
from stoker.kernels.targets.outlines import END_PART, FIFTHS, FIRST_PART, IS_RUNS
from stoker.sources.annotated.annotations import NO_IMAGE, Annotations, Problem, joined_names
from stoker.storage.files import printable

_FARTHEST = 1 << 20  # pixels; drawing walks along each edge
_UNSOUND = np.iinfo(np.int32).min  # stands for a coordinate that is beyond that, or no number
_AT_ONCE = 1 << 20  # coordinates that are held as floats
_ROUNDING = 0.02  # pixels; files give two decimals, and a far edge is the sum of two of them
_NO_BOX = (math.nan,) * 4
_MEND = "Correct or remove it."
_LONGEST_SIDE = 1 << 24


def stated_size(height: float, width: float) -> tuple[int, int] | None:
    """Return the size that a file gives an image, unless it can be none. Tools write 0 where they do not know it."""
    return (int(height), int(width)) if 1 <= height < _LONGEST_SIDE > width >= 1 else None


class Builder:
    """Takes the images, classes and objects of one split, in any order. Objects name the other two by their keys.

    Coordinates are in pixels, with pixel 0 covering 0 to 1. `fields` has the type of each further field of objects.
    `file` is what messages say the objects are in; without it, their names must say so themselves.
    """

    def __init__(self, file: str = "", fields: Mapping[str, DTypeLike] | None = None) -> None:
        self._file, self._types = file, dict(fields or {})
        self._images: list[tuple[Hashable, str, tuple[int, int]]] = []
        self._classes: dict[Hashable, tuple[int, int]] = {}  # the label, and the number of keypoints
        self._class_names: list[str] = []
        self._image_slots: dict[Hashable, int] = {}
        self._class_slots: dict[Hashable, int] = {}
        self._names: list[object] = []
        self._slots, self._boxes, self._fields = array("q"), array("d"), array("d")
        self._outlines, self._edges, self._run_sizes = array("q"), array("q", [0]), dict[int, tuple[int, int]]()
        self._numbers, self._corners = array("i"), array("d")
        self._points, self._point_ends = array("f"), array("q", [0])
        self._noted: list[tuple[int, Problem]] = []  # of objects, by their number
        self._problems: list[Problem] = []

    def __len__(self) -> int:
        return len(self._names)

    def add_image(self, key: Hashable, file_name: str, size: tuple[int, int] | None) -> int:
        """Add an image of this height and width, and return its index. None says that its file cannot be read."""
        if size is None:
            found = f"the size of {printable(file_name)} is not given, and the image cannot be read"
            self.add_problem(Problem("image of no known size", len(self._images), found, "Restore or remove it.", True))
        self._images.append((key, file_name, size or (_LONGEST_SIDE, _LONGEST_SIDE)))
        return len(self._images) - 1

    def add_class(self, key: Hashable, name: str, keypoints: int = 0) -> None:
        """Add the next class. `keypoints` is how many its objects have, if that is known."""
        self._classes[key] = len(self._class_names), keypoints
        self._class_names.append(name)

    def add_problem(self, problem: Problem) -> None:
        """Record what is wrong with an image or a file."""
        self._problems.append(problem)

    def add_unreadable(self, image: int, file: str, error: Exception) -> None:
        """Record that an image's own file of objects cannot be read. The error's last sentence is its remedy."""
        found, _, remedy = str(error).rpartition(". ")
        self.add_problem(Problem("file that cannot be read", image, f"{file}: {found}", remedy, True))

    def add_object(
        self, image: Hashable, label: Hashable, name: object, box: Sequence[float] | None, fields: Sequence[float] = ()
    ) -> None:
        """Add an object with its x1, y1, x2 and y2. The methods below add to the latest object."""
        self._names.append(name)
        self._slots.append(self._image_slots.setdefault(image, len(self._image_slots)))
        self._slots.append(self._class_slots.setdefault(label, len(self._class_slots)))
        self._boxes.extend(_NO_BOX if box is None else box)
        self._fields.extend(fields)
        self._outlines.extend((len(self._edges) - 1, len(self._edges) - 1, 0))
        self._point_ends.append(len(self._points))

    def add_polygon(self, corners: list[float]) -> None:
        """Add a part of the object: x, y, x, y and so on. Raises TypeError, and adds nothing, if one is no number."""
        if len(corners) % 2:
            self.fault("polygon with an odd count of numbers", f"has a polygon of {len(corners)} numbers", MASKS)
        elif len(corners) < 6:
            self.note("polygon of under three corners", f"has a polygon of {len(corners)} numbers", "left out", MASKS)
        else:
            self._corners.fromlist(corners)
            self._end_part()
            if len(self._corners) > _AT_ONCE:
                self._round_corners()

    def add_runs(self, runs: Indices, size: tuple[int, int]) -> None:
        """Give the object run lengths that go down the columns of an image of this size, beginning with background."""
        if not len(runs) or runs.min() < 0 or not runs.max() <= runs.sum() == size[0] * size[1] < 2**31:
            found = f"has run lengths that add up to {runs.sum():,}, for {size[0]} x {size[1]} pixels"
            self.fault("run lengths that do not fill the image", found, MASKS)
            return
        self._round_corners()
        self._numbers.frombytes(runs.astype(np.int32).tobytes())
        self._end_part()
        self._outlines[-1], self._run_sizes[len(self) - 1] = 1, size

    def add_keypoints(self, values: list[float]) -> None:
        """Give the object its x, y and visibility for each point. Raises as `add_polygon` does."""
        self._points.fromlist(values)
        self._point_ends[-1] = len(self._points)

    def note(self, kind: str, found: str, outcome: str, about: str = BOXES) -> None:
        """Record a blemish of the object. `found` follows its name."""
        self._noted.append((len(self) - 1, Problem(kind, NO_IMAGE, found, outcome, False, about)))

    def fault(self, kind: str, found: str, about: str = BOXES) -> None:
        """Record what makes the object ambiguous."""
        self._noted.append((len(self) - 1, Problem(kind, NO_IMAGE, found, _MEND, True, about)))

    def _end_part(self) -> None:
        self._edges.append(len(self._numbers) + len(self._corners))
        self._outlines[-2] += 1

    def _round_corners(self) -> None:
        corners = np.array(self._corners)
        fifths = np.where(abs(corners) <= _FARTHEST, FIFTHS * corners + 0.5, _UNSOUND)
        self._numbers.frombytes(fifths.astype(np.int32).tobytes())
        self._corners = array("d")

    def finish(
        self, of_images: Mapping[str, Any] | None = None, flip_order: list[int] | None = None, notes: Sequence[str] = ()
    ) -> Annotations:
        """Return the annotations. `of_images` has further fields of the samples, each with a value for every image."""
        self._round_corners()
        sizes = np.array([size for _, _, size in self._images], np.int64).reshape(-1, 2)
        images, labels = self._resolved()
        limits = np.append(sizes[:, ::-1], [[1, 1]], axis=0)[images]  # each object's image's width and height
        is_sound = (images >= 0) & (labels >= 0)
        outlines = self._checked_outlines(limits, images >= 0)
        points = self._checked_points(labels, limits, is_sound)
        boxes = self._checked_boxes(outlines, points, limits, is_sound)
        is_bare = is_sound & (outlines[:, FIRST_PART] == outlines[:, END_PART]) & bool(self._numbers)
        is_bare[[number for number, problem in self._noted if problem.about == MASKS]] = False
        self._mark(is_bare, "object without an outline", lambda _: "has no outline, though others have", about=MASKS)
        order = np.flatnonzero(is_sound)[np.argsort(images[is_sound], kind="stable")]
        fields = np.array(self._fields).reshape(len(self), len(self._types))
        further = {name: fields[order, n].astype(kind) for n, (name, kind) in enumerate(self._types.items())}
        return Annotations(
            file_names=joined_names(name for _, name, _ in self._images),
            sizes=sizes,
            starts=np.searchsorted(images[order], np.arange(len(sizes) + 1)),
            of_images={name: np.asarray(values) for name, values in (of_images or {}).items()},
            of_objects={BOXES: boxes[order].astype(np.float32), LABELS: labels[order], **further},
            keypoints=points[order],
            outlines=outlines[order],
            edges=_frozen(self._edges, np.int64),
            numbers=_frozen(self._numbers, np.int32),
            classes=self._class_names,
            flip_order=flip_order,
            problems=[*self._problems, *(self._named(number, each, images) for number, each in self._noted)],
            notes=list(notes),
        )

    def _named(self, number: int, problem: Problem, images: Indices) -> Problem:
        name = f"object {self._names[number]}" + (f" of {self._file}" if self._file else "")
        return problem._replace(image=int(images[number]), detail=f"{name} {problem.detail}")

    def _mark(self, which: Any, kind: str, found: Any, outcome: str = "", about: str = BOXES) -> None:
        """Record a problem of these objects, which `found(number)` describes. Without an outcome, it is a fault."""
        for number in np.flatnonzero(which).tolist():
            self._noted.append((number, Problem(kind, NO_IMAGE, found(number), outcome or _MEND, not outcome, about)))

    def _resolved(self) -> tuple[Indices, Indices]:
        """Return each object's image and label, or -1."""
        index_of: dict[Hashable, int] = {}
        for index, (key, name, _) in enumerate(self._images):
            if (first := index_of.setdefault(key, index)) != index:
                found = f"{self._images[first][1]} and {name} both have the id {key} in {self._file}"
                remedy = "Give each its own, since their objects cannot be told apart."
                self._problems += (
                    Problem("image whose id is not its own", n, found, remedy, True) for n in (first, index)
                )
        slots, keys = np.array(self._slots).reshape(-1, 2), (list(self._image_slots), list(self._class_slots))
        images = np.array([index_of.get(key, NO_IMAGE) for key in keys[0]], np.int64)[slots[:, 0]]
        labels = np.array([self._classes.get(key, (-1,))[0] for key in keys[1]], np.int64)[slots[:, 1]]
        self._mark(images < 0, "object of no listed image", lambda n: f"is of image {keys[0][slots[n, 0]]}", "left out")
        is_unknown = (labels < 0) & (images >= 0)
        self._mark(is_unknown, "unknown class", lambda n: f"has the class {keys[1][slots[n, 1]]}, which is not listed")
        return images, labels

    def _checked_outlines(self, limits: Indices, has_image: NDArray[np.bool_]) -> Indices:
        """Return the outlines, without those that cannot be drawn."""
        outlines, is_bad = np.array(self._outlines).reshape(-1, 3), np.zeros(len(self), bool)
        parts = np.searchsorted(self._edges, np.flatnonzero(_frozen(self._numbers, np.int32) == _UNSOUND), "right") - 1
        is_bad[np.searchsorted(outlines[:, END_PART], parts, "right")] = True
        found = "has a corner that is no number, or a million pixels away"
        self._mark(is_bad, "polygon far outside the image", lambda _: found, about=MASKS)
        differs = np.zeros(len(self), bool)
        differs[list(self._run_sizes)] = [list(size[::-1]) != limits[n].tolist() for n, size in self._run_sizes.items()]
        self._mark(
            differs & has_image,
            "mask of another size",
            lambda n: "has a mask of {} x {}, in an image of {} x {}".format(*self._run_sizes[n], *limits[n, ::-1]),
            about=MASKS,
        )
        outlines[is_bad | differs] = 0
        return outlines

    def _checked_points(self, labels: Indices, limits: Indices, is_sound: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Return the keypoints, objects x K x 3. Those that an object or its class lacks are zero."""
        given = np.diff(self._point_ends)
        counts = np.array([*(count for _, count in sorted(self._classes.values())), 0], np.int64)
        usual = np.bincount(given[given > 0]).argmax() // 3 if given.any() else 0
        wanted = 3 * np.where(counts > 0, counts, usual)[labels]
        differs = is_sound & (given > 0) & (given != wanted)
        self._mark(
            differs,
            "wrong count of keypoints",
            lambda n: f"has {given[n]} numbers as keypoints, where {wanted[n]} belong",
            about=KEYPOINTS,
        )
        kept = np.where(is_sound & ~differs, given, 0)
        flat = np.zeros((len(self), kept.max(initial=0)), np.float32)
        flat[np.arange(flat.shape[1]) < kept[:, None]] = np.array(self._points)[np.repeat(kept > 0, given)]
        points = flat.reshape(len(self), flat.shape[1] // 3, 3)
        is_nan = ~np.isfinite(points).all(axis=2)
        points[is_nan] = 0
        is_out = ((points[..., :2] < 0) | (points[..., :2] > limits[:, None])).any(axis=2) & (points[..., 2] > 0)
        points[is_out, 2] = 0
        found, which = "has a keypoint outside its image", (is_out | is_nan).any(axis=1)
        self._mark(which, "keypoint outside the image", lambda _: found, "made invisible", KEYPOINTS)
        return points

    def _checked_boxes(self, outlines: Indices, points: Any, limits: Indices, is_sound: NDArray[np.bool_]) -> Any:
        """Return the boxes, clipped. An object whose box cannot be used is no longer marked as sound."""
        boxes = np.array(self._boxes).reshape(-1, 4)
        is_missing = is_sound & np.isnan(boxes).all(axis=1)
        for n in np.flatnonzero(is_missing).tolist():
            boxes[n] = self._box_around(outlines[n].tolist(), points[n], int(limits[n, 1]))
        is_made = is_missing & ~np.isnan(boxes[:, 0])
        self._mark(is_made, "object without a box", lambda _: "has no box", "given one around its outline or points")

        def found(n: int) -> str:
            corners = "from ({:g}, {:g}) to ({:g}, {:g})".format(*boxes[n])
            return f"has a box {corners}, in an image {limits[n, 0]} wide and {limits[n, 1]} high"

        with np.errstate(invalid="ignore"):
            clipped, sides = boxes.clip(0, np.tile(limits, 2)), boxes[:, 2:] - boxes[:, :2]
            cases = [
                (
                    ~np.isfinite(boxes).all(axis=1),
                    "box that cannot be read",
                    lambda _: "has no box of four numbers",
                    "",
                ),
                ((sides < 0).any(axis=1), "box of negative size", found, ""),
                ((sides == 0).any(axis=1), "box of no area", found, "left out"),
                ((clipped[:, 2:] <= clipped[:, :2]).any(axis=1), "box outside the image", found, ""),
            ]
            for which, *said in cases:
                self._mark(is_sound & which, *said)  # type: ignore[arg-type]
                is_sound &= ~which
            is_over = is_sound & (abs(clipped - boxes) > _ROUNDING).any(axis=1)
        self._mark(is_over, "box over the image's edge", found, "clipped")
        return clipped

    def _box_around(self, outline: list[int], points: Any, height: int) -> Any:
        """Return the box around an object's outline or else its keypoints, or NaNs if it has neither."""
        numbers = np.array(self._numbers[self._edges[outline[FIRST_PART]] : self._edges[outline[END_PART]]])
        if outline[IS_RUNS]:
            ends = np.cumsum(numbers)
            first, last = (each[numbers[1::2] > 0] for each in (ends[:-1:2], ends[1::2] - 1))
            wraps = first // height < last // height  # such a run reaches the bottom and the top
            rows = np.where(wraps, 0, first % height), np.where(wraps, height, last % height + 1)
            corners = np.column_stack([np.append(first // height, last // height + 1), np.append(*rows)])
        else:
            corners = numbers.reshape(-1, 2) / FIFTHS if len(numbers) else points[points[:, 2] > 0, :2]
        return (*corners.min(axis=0), *corners.max(axis=0)) if len(corners) else _NO_BOX


def _frozen(values: "array[Any]", dtype: DTypeLike) -> NDArray[Any]:
    """Return a read-only view, as a mapped file gives, so that both share a kernel."""
    return np.frombuffer(memoryview(values).toreadonly(), dtype)
