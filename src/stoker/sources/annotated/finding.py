"""Which layout of annotated images a path has, if any."""

import re
from collections.abc import Callable
from pathlib import Path

from stoker.errors import DataError, UsageError, warn
from stoker.sources.annotated.layouts import coco_files, pairs, voc_files, yolo_files
from stoker.sources.annotated.layouts.places import files_in, folders_in
from stoker.sources.collection import Collection
from stoker.sources.layout import inside_wrappers, split_in
from stoker.sources.options import Options
from stoker.storage.files import printable

# A layout is given a path, the options, and whether the user has asked for targets by `task` or `format`. It returns
# None unless it can give that task; unasked, also unless it is sure. The cheapest targets come first.
Layout = Callable[[Path, Options, bool], Collection | None]
LAYOUTS: dict[str, Layout] = {
    "coco": coco_files.find,
    "yolo": yolo_files.find,
    "voc": voc_files.find,
    "masks": pairs.find,
}
_KNOWN = "COCO's JSON, Pascal VOC's folders, YOLO's data.yaml, and folders of images and masks that pair by name"
_TABLES, _MOST_TABLES = (".csv", ".tsv", ".jsonl", ".manifest", ".lst", ".csv.gz", ".parquet"), 32
_FOR_TABLES = re.compile("meta|annot|label|split", re.IGNORECASE)
_HELD_OUT = re.compile(r"(val(id(ation)?)?|test)([-_]?(list|ids|split))?\.\w+", re.IGNORECASE)
_NO_TABLE = re.compile("readme|licen[cs]e|labelmap|class", re.IGNORECASE)


def find(path: Path, options: Options, by_pattern: bool) -> Collection | None:
    """Return the annotated dataset at a path. Raises if the user has asked for one, and there is none."""
    is_asked_for = options.task is not None or options.format in LAYOUTS
    means_labels = options.names_columns or options.label is not None or options.label_pattern is not None
    if means_labels or options.raw or options.format not in (None, *LAYOUTS):
        if is_asked_for:
            raise UsageError("task= takes targets from annotations. Leave out label, image, columns, raw and format.")
        return None
    if by_pattern and not (is_asked_for or path.is_dir()):  # a pattern for images may well match their annotations
        return None
    names = [options.format] if options.format else list(LAYOUTS)
    # Stored masks are cheaper than any that must be drawn from objects.
    for name in sorted(names, key=lambda name: options.task == "segmentation" and name in ("coco", "yolo")):
        for place in dict.fromkeys([path, inside_wrappers(path)]):
            if found := LAYOUTS[name](place, options, is_asked_for):
                return found
    if is_asked_for and not by_pattern:
        wanted = f"task={options.task!r}" if options.task else f"format={options.format!r}"
        raise DataError(f"{printable(path)} has no annotations for {wanted}. Stoker reads {_KNOWN}.")
    return None


def warn_of_unused_lists(path: Path, found: Collection, options: Options) -> None:
    """Warn if all images count as training data, though a file beside them is named after another split."""
    if options.format or not path.is_dir() or list(found.splits) != ["train"]:
        return
    tops, used = dict.fromkeys([path, inside_wrappers(path)]), {each.what for each in found.usage}
    inner = [top / name for top in tops for name in folders_in(top) if name.lower().startswith(("split", "meta"))]
    lists = (
        top / name for top in (*tops, *inner) for name in files_in(top, ".txt", ".csv") if _HELD_OUT.fullmatch(name)
    )
    if file := next((file for file in lists if printable(file) not in used), None):
        warn(
            f"{printable(file)} is not used, so all images of {found.location} count as training data. Such lists are "
            f'read from a data.yaml, or from VOC\'s ImageSets. Pass format="{found.layout}" if that is meant.'
        )


def may_yield_to_table(path: Path, found: Collection, options: Options) -> bool:
    """Whether targets were found unasked, in a folder that also has tables. Labels in those come first."""
    if options.task or options.format or not path.is_dir():
        return False
    used, tops = {each.what for each in found.usage}, dict.fromkeys([path, inside_wrappers(path)])
    lists = (".json",) if found.layout == "yolo" else (".json", ".txt")
    files = [top / name for top in tops for name in files_in(top, *_TABLES, *lists)[:_MOST_TABLES]]
    inner = [top / name for top in tops for name in folders_in(top) if split_in(name) or _FOR_TABLES.match(name)]
    files += [folder / name for folder in inner for name in files_in(folder, *_TABLES)[:_MOST_TABLES]]
    return any(printable(file) not in used and not _NO_TABLE.match(file.name) for file in files)


def refuse_targets(found: list[Collection], command: str) -> None:
    """Raise if any of these datasets has boxes or masks, which a command for classes cannot use."""
    for each in (each for each in found if each.layout in LAYOUTS):
        raise DataError(
            f"{each.location} has boxes or masks (as {each.layout}), and no labels for whole images. {command} only "
            "classifies. Load it with stoker.open in a script of your own: see docs/guides/targets.md. If it also has "
            "class folders or a table, say so with --format folder or --label."
        )


def require_targets(found: list[Collection], options: Options) -> None:
    """Raise if a task was given, and any of these datasets has no annotations."""
    for each in (each for each in found if options.task and each.layout not in LAYOUTS):
        raise DataError(f"{each.location} has no annotations for task={options.task!r}. Stoker reads {_KNOWN}.")
