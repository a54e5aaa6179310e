"""What YOLO's `data.yaml` or Darknet's `obj.data` says of a dataset, and where the paths in it lead."""

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.sources.annotated.layouts.legends import MOST_CLASSES, names_in, numbered, whole_number
from stoker.sources.annotated.layouts.reading import head_of, split_lines, text_of
from stoker.sources.collection import split_named
from stoker.sources.layout import is_container, split_in
from stoker.sources.options import Options
from stoker.storage.files import reading
from stoker.storage.remote.client import Url

SUFFIXES = ".yaml", ".yml", ".data"
_NOTHING = "", "~", "null", "Null", "NULL", "None"
_MOST_KEYPOINTS = 10_000


@dataclass(frozen=True)
class Settings:
    """A dataset's classes and keypoints, and the folders or lists of each split as they are written."""

    classes: dict[int, str] | None = None
    keypoints: int = 0
    point_length: int = 3
    flip_order: list[int] | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)
    bases: Sequence[Path] = ()  # where the paths may start, the likeliest first
    is_roboflows: bool = False

    @property
    def identity(self) -> object:
        """All that bears on how labels are parsed."""
        return (
            self.classes and numbered(self.classes),
            self.classes and sorted(self.classes),
            self.keypoints,
            self.point_length,
            self.flip_order,
        )


def looks_like_settings(file: Path) -> bool:
    """Whether a file has the key for the classes, and one for a split or the usual name."""
    keys = set(re.findall(r"""(?m)(?:^|[{,])[ \t]*["']?(\w+)["']?[ \t]*[:=]""", head_of(file)))
    has_split = any(map(split_named, keys)) or file.name.lower() in ("data.yaml", "dataset.yaml")
    return has_split and not keys.isdisjoint(("names", "nc"))


def read_settings(file: Path, options: Options) -> Settings:
    """Return the settings in a file. Nothing in it is run, not even its `download`."""
    text = text_of(file, options)
    with reading(file):
        values = _assignments(text) if file.suffix.lower() == ".data" else _yaml(text)
        values = {key: value for key, value in values.items() if value not in _NOTHING}
        stated = _paths(values, "path")[:1]
        bases = [*filter(None, (located(each, [file.parent, file.parent.parent], is_base=True) for each in stated))]
        bases = [options.root] if options.root else [*bases, file.parent]
        splits = {split: _paths(values, key) for key in values if (split := split_named(key))}
        keypoints, length = _keypoint_shape(values)
        names = values.get("names")
        if isinstance(names, str) and (listed := located(names, bases)) and listed.is_file():
            values["names"] = names_in(listed, options)
        order = _flip_order(values, keypoints)
        return Settings(_classes(values), keypoints, length, order, splits, bases, "roboflow" in values)


def _assignments(text: str) -> dict[str, Any]:
    parts = (line.partition("#")[0].partition("=") for line in split_lines(text))
    return {"nc" if key.strip() == "classes" else key.strip(): value.strip() for key, _, value in parts}


def _yaml(text: str) -> dict[str, Any]:
    import yaml

    class Plain(yaml.BaseLoader):  # type: ignore[misc]
        """Gives only text, lists and dicts, so that the class `no` is not False, and refuses a repeated key."""

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
            mapping, seen = super().construct_mapping(node, deep), dict[str, Any]()
            for key, value in node.value:
                if isinstance(value.value, str) and seen.setdefault(key.value, value.value) != value.value:
                    raise DataError(f"line {key.start_mark.line + 1} gives {key.value!r} a second value. Keep one.")
            return dict(mapping)

    try:
        documents = [each for each in yaml.load_all(text, Plain) if each]
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise DataError(f"it is not YAML ({' '.join(str(error).split())}). Mend it.") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise DataError("it should be one mapping, with the keys train, val and names. Mend it.")
    return documents[0]


def _texts(value: Any) -> list[str] | None:
    return value if isinstance(value, list) and all(isinstance(each, str) for each in value) else None


def _paths(values: dict[str, Any], key: str) -> list[str]:
    value = values.get(key, [])
    if (paths := _texts([value] if isinstance(value, str) else value)) is None:
        raise DataError(f"its {key} should be the path of a folder or of a list of images, or several. Mend it.")
    return [each.strip() for each in paths]


def _classes(values: dict[str, Any]) -> dict[int, str] | None:
    names, count = values.get("names"), whole_number(values.get("nc"), MOST_CLASSES)
    if names is None:
        return {number: str(number) for number in range(count)} or None
    if isinstance(names, str):
        raise DataError(f"its names are {names!r:.80}, which is no list, and no file that is there. Mend it.")
    if isinstance(names, list) and all(isinstance(each, dict) for each in names):  # as in "- 0: cat"
        names = {key: name for each in names for key, name in each.items()}
    numbers = [whole_number(key, MOST_CLASSES) for key in names] if isinstance(names, dict) else range(len(names))
    texts = _texts(list(names.values()) if isinstance(names, dict) else names)
    if not texts or not all(map(str.strip, texts)) or -1 in numbers or len(set(numbers)) < len(texts):
        raise DataError("its names should be a list, or give a name for each number, as in 0: cat. Mend it.")
    if "nc" in values and count not in (len(texts), max(numbers) + 1):
        raise DataError(f"it has {len(texts)} names, but another number of classes. Make them agree.")
    return {number: text.strip() for number, text in zip(numbers, texts, strict=True)}


def _numbers(values: dict[str, Any], key: str) -> list[int]:
    return [whole_number(each, _MOST_KEYPOINTS) for each in _texts(values[key]) or [""]]


def _keypoint_shape(values: dict[str, Any]) -> tuple[int, int]:
    if "kpt_shape" not in values:
        return 0, 3
    if len(shape := _numbers(values, "kpt_shape")) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise DataError("its kpt_shape should be the number of points and then 2 or 3, as in [17, 3]. Mend it.")
    return shape[0], shape[1]


def _flip_order(values: dict[str, Any], keypoints: int) -> list[int] | None:
    if not (keypoints and values.get("flip_idx")):
        return None
    order = _numbers(values, "flip_idx")
    if sorted(order) != list(range(keypoints)) or any(order[other] != own for own, other in enumerate(order)):
        raise DataError(f"its flip_idx should swap the {keypoints} keypoints in pairs, as [0, 2, 1] does. Mend it.")
    return order


def joined(base: Path, parts: Sequence[str]) -> Path:
    """Return the path that these parts lead to. A URL knows no `..` of its own."""
    if not isinstance(base, Url):
        return Path(os.path.normpath(os.path.join(base, *parts)))
    for part in parts:
        base = base.parent if part == ".." else base / part
    return base


def located(written: str, bases: Sequence[Path], is_base: bool = False, inside_first: bool = False) -> Path | None:
    """Return what a path in a dataset's file leads to, if it is there.

    Exports begin paths with `../` or `data/`, or with a folder of another machine, so their ends are tried too. An end
    keeps the folders that name a split and its images.
    """
    written = written.replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".")]
    is_absolute = bool(re.match("/|[A-Za-z]:/", written))
    whole = [joined(base, parts) for base in bases] if not is_absolute else []
    whole += [Path(written)] if is_absolute and not isinstance(bases[0], Url) else []
    last = max((n for n in range(max(0, len(parts) - 3), len(parts)) if split_in(parts[n])), default=len(parts) - 1)
    last -= last > 0 and is_container(parts[last - 1]) and parts[last - 1] != "data"
    ends = [] if is_base else [joined(base, parts[n:]) for n in range(1, last + 1) for base in bases]
    candidates = [*ends, *whole] if inside_first and parts[:1] == [".."] else [*whole, *ends]
    return next(
        (each for each in candidates if (each.exists() if isinstance(each, Url) else os.path.exists(each))), None
    )
