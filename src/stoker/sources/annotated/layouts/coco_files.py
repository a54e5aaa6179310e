"""Find COCO files and their images: in the official layout, and as Roboflow, CVAT and FiftyOne export them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stoker.data.subsets import merge_classes
from stoker.errors import DataError, StokerError, UsageError, warn
from stoker.sources.annotated.annotations import POSES, Annotations
from stoker.sources.annotated.layouts import coco
from stoker.sources.annotated.layouts.places import are_classes, files_beside, files_in, folders_in
from stoker.sources.annotated.layouts.reading import Reader
from stoker.sources.annotated.samples import AnnotatedSamples, of_annotations
from stoker.sources.collection import Collection, Usage
from stoker.sources.layout import is_container, split_in
from stoker.sources.options import Options
from stoker.storage.files import printable, read_range, reading, version_of

_PEEKED_BYTES, _MOST_FILES = 1 << 20, 32
_KIND = re.compile(r"(instances|person_keypoints|keypoints|image_info|stuff)_")
_BLANK = r"[\ufeff\ufffd\s]*"  # with a byte-order mark of any encoding
_TARGETS = '"bbox"', '"segmentation"', '"keypoints"'


def find(path: Path, options: Options, is_asked_for: bool) -> Collection | None:
    """Return the dataset of a COCO file, or of the folder that holds some."""
    if not path.is_dir():
        ends = _ends_of(path) if path.suffix.lower() == ".json" else "{"
        is_damaged = is_asked_for and not re.match(rf"{_BLANK}[{{\[]", ends)  # the parser says how
        if not (options.format == "coco" or is_damaged or _looks_like_coco(ends)):
            return None
        return _collection(path, {"train": [path]}, options)
    by_split: dict[str, list[Path]] = {}
    for file, split in _candidates(path):
        # A file that cannot be read must not keep the folder from being opened as something else.
        with contextlib.suppress(*[DataError] * (not is_asked_for)):
            if _looks_like_coco(ends := _ends_of(file)) and '"segments_info"' not in ends:
                by_split.setdefault(split, []).append(file)
    if not by_split or (not is_asked_for and are_classes(path)):
        return None
    return _collection(
        path, {split: _preferred(files, options) for split, files in by_split.items()}, options, by_split
    )


def _candidates(root: Path) -> Iterator[tuple[Path, str]]:
    """Yield the JSON files in the places where exports put them, each with its split."""
    names = folders_in(root)
    inner = [name for name in names if name.lower().startswith("annot") or split_in(name)]
    for folder in (root, *(root / name for name in inner)):
        files = files_in(folder, ".json")
        for name in files if len(files) <= _MOST_FILES else ():  # or else each image has its own
            own = split_in(folder.name) if folder != root else None
            yield folder / name, own or split_in(name[: -len(".json")]) or "train"


def _ends_of(file: Path) -> str:
    """Return the beginning and the end of a file as text, which is enough to see what kind it is."""
    size = version_of(file)[0]
    with reading(file):
        data = read_range(file, 0, min(size, _PEEKED_BYTES))
        data += read_range(file, max(_PEEKED_BYTES, size - _PEEKED_BYTES), size) if size > _PEEKED_BYTES else b""
    return data.replace(b"\0", b"").decode(errors="replace")  # only ASCII is looked for, which UTF-16 has too


def _looks_like_coco(ends: str) -> bool:
    """Whether it has objects that refer to images and categories, or else those two and no objects."""
    if not re.match(rf"{_BLANK}\{{", ends) or not re.search(r'"(images|annotations|categories)"\s*:\s*\[', ends):
        return False
    has_lists = all(re.search(rf'"{key}"\s*:\s*\[\s*\{{', ends) for key in ("images", "categories"))
    if '"image_id"' not in ends:
        return has_lists and '"file_name"' in ends and '"category_id"' not in ends
    is_whole = len(ends) < _PEEKED_BYTES // 4
    return '"category_id"' in ends and any(key in ends for key in _TARGETS) and ('"images"' in ends or not is_whole)


def _preferred(files: list[Path], options: Options) -> list[Path]:
    """Return the files of one split that suit the task best. The official layout has one for each kind of target."""
    word = "keypoints" if options.task == POSES else "instances"
    named = [file for file in files if word in file.name.lower()]
    return named or [file for file in files if "keypoints" not in file.name.lower()] or files


def _collection(
    path: Path, chosen: dict[str, list[Path]], options: Options, seen: dict[str, list[Path]] | None = None
) -> Collection:
    used = {file: split for split, files in chosen.items() for file in files}
    usage = [
        Usage(printable(file), file in used, f"the {split} split's objects" if file in used else "for another task")
        for split, files in (seen or chosen).items()
        for file in files
    ]
    others = [files[0] for files in chosen.values() if len(files) == 1] if len(chosen) > 1 else []
    loaders = {split: partial(_load, files, others, options) for split, files in chosen.items()}
    return Collection(printable(path), dict(loaders), layout="coco", usage=usage)


def _load(files: list[Path], of_splits: list[Path], options: Options) -> AnnotatedSamples:
    """Return the source of one split. It shares its classes with the files `of_splits`."""
    if len(files) > 1:
        names = ", ".join(printable(file) for file in files)
        raise UsageError(f"Several files have annotations for this split: {names}. Open the one that you want.")
    [file] = files
    annotations = _read(file, options)
    if not len(annotations.sizes):
        raise DataError(f"{printable(file)} lists no images. Export it again.")
    lists = [tuple(annotations.classes if other == file else _classes_in(other, options)) for other in of_splits]
    if len(set(lists)) > 1:
        annotations = annotations.with_classes(list(merge_classes(sorted(lists, key=lambda each: -len(each))) or ()))
    images, is_found = files_beside(annotations.names(), _image_folders(file, options))
    if not is_found:
        warn(
            f"The images of {printable(file)}, such as {images.name(0)}, are not there, nor in the other usual places. "
            "Say where their paths start with root=."
        )
    return of_annotations(annotations, images, options, printable(file))


def _read(file: Path, options: Options) -> Annotations:
    reader = Reader(options)

    def measure(names: list[str], wanted: list[int]) -> list[tuple[int, int] | None]:
        images = files_beside(names, _image_folders(file, options))[0]
        return [reader.size(images.path(index)) for index in wanted]

    def parse() -> Annotations:
        with reading(file):
            return coco.parse(reader.decoded(file.read_bytes()), printable(file), measure)

    return reader.cached(file, ("coco", str(options.root)), [str(file)], parse)


def _classes_in(file: Path, options: Options) -> list[str]:
    """Return another split's classes. They lie at one end of its file, which is spared the parsing."""
    with contextlib.suppress(StokerError, ValueError, TypeError, LookupError):
        ends = _ends_of(file)
        [start] = (found.end() for found in re.finditer(r'"categories"\s*:\s*(?=\[)', ends))
        rows, end = json.JSONDecoder().raw_decode(ends, start)
        if ends[start:end].isascii():  # or else its encoding matters
            return list(map(coco.name_of, coco.sorted_categories(rows).values()))
    return _read(file, options).classes


def _image_folders(file: Path, options: Options) -> list[Path]:
    """Return the folders where a file's image names may start, the likeliest first."""
    if options.root is not None:
        return [options.root]
    here, stem = file.parent, os.path.splitext(file.name)[0]
    tag, split = _KIND.sub("", stem), split_in(stem)
    tops = [here.parent, here] if here.name.lower().startswith("annot") else [here]
    containers = [top / name for top in tops for name in folders_in(top) if is_container(name)]
    named = [
        top / name for top in (*tops, *containers) for name in folders_in(top) if split and split_in(name) == split
    ]
    by_tag = [top / tag for top in (*tops, *containers)]
    return [*by_tag, *named, *(each / "images" for each in named), *tops[::-1], *containers, here.parent]
