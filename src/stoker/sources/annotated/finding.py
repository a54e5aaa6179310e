"""Which layout of annotated images a path has, if any."""

from collections.abc import Callable
from pathlib import Path

from stoker.errors import DataError, UsageError
from stoker.sources.annotated import coco_files, pairs
from stoker.sources.collection import Collection
from stoker.sources.layout import inside_wrappers
from stoker.sources.options import Options
from stoker.storage.files import printable

# A layout is given a path, the options, and whether the user has asked for targets by `task` or `format`. It returns
# None unless it can give that task; unasked, also unless it is sure. The cheapest targets come first.
Layout = Callable[[Path, Options, bool], Collection | None]
LAYOUTS: dict[str, Layout] = {"coco": coco_files.find, "masks": pairs.find}
_KNOWN = "a COCO file, a folder with such files, or folders of images and masks whose files pair by name"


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
    for name in sorted(names, key=lambda name: options.task == "segmentation" and name == "coco"):
        for place in dict.fromkeys([path, inside_wrappers(path)]):
            if found := LAYOUTS[name](place, options, is_asked_for):
                return found
    if is_asked_for and not by_pattern:
        wanted = f"task={options.task!r}" if options.task else f"format={options.format!r}"
        raise DataError(f"{printable(path)} has no annotations for {wanted}. Stoker reads {_KNOWN}.")
    return None


def require_targets(found: list[Collection], options: Options) -> None:
    """Raise if a task was given, and any of these datasets has no annotations."""
    for each in (each for each in found if options.task and each.layout not in LAYOUTS):
        raise DataError(f"{each.location} has no annotations for task={options.task!r}. Stoker reads {_KNOWN}.")
