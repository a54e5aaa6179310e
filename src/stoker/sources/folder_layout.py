"""Which folders of a tree of image files are splits, and which are classes."""

import re
from pathlib import Path

from stoker.errors import DataError
from stoker.sources.collection import split_named
from stoker.storage.file_list import known_to_hold_images
from stoker.storage.files import check_depth, entries, has_image, is_misnamed_image, may_list, printable

IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif mpo png apng bmp dib gif tif tiff webp avif ppm pgm pbm pnm "  # noqa: SIM905
    "jp2 j2k jpx tga pcx qoi ico psd sgi dds heic heif".split()
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def holds_images(top: Path) -> bool:
    waiting, seen = [(top, 0)], set[Path]()
    while waiting:
        folder, depth = waiting.pop()
        if (real := folder.resolve()) in seen:
            continue
        if has_image(folder, IMAGE_SUFFIXES):
            return True
        check_depth(top, depth)
        seen.add(real)
        below = (folder / name for name in reversed(entries(folder)[0]))
        waiting += [(each, depth + 1) for each in below if not real.is_relative_to(each.resolve())]
    return False


def class_folders(folder: Path) -> list[str]:
    """Subfolders with images, and empty ones. One that holds only other things, such as `runs`, is no class."""
    names, known = entries(folder)[0], known_to_hold_images(folder)
    filled = {name for name in names if name in known or holds_images(folder / name)}
    return [name for name in names if name in filled or entries(folder / name) == ([], [])] if filled else []


def _split_and_rest(name: str) -> tuple[str | None, str]:
    """The split that a name such as `seg_train` or `train2017` mentions, and the rest of the name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", name)
    splits = [split for word in words if (split := split_named(word))]
    rest = "".join(word.lower() for word in words if not split_named(word))
    return split_named(name) or (splits[0] if len(splits) == 1 else None), "" if split_named(name) else rest


def may_be_split(name: str) -> bool:
    return _split_and_rest(name)[0] is not None


def split_folders(root: Path) -> dict[str, Path]:
    if not may_list(root):
        return {}
    names = entries(root)[0]
    families: dict[str, dict[str, Path]] = {}  # training_set and test_set are of one family
    for name in names:
        split, rest = _split_and_rest(name)
        if split and holds_images(root / name):
            other = families.setdefault(rest, {}).setdefault(split, root / name)
            if other.name != name and not rest:
                raise DataError(
                    f"{printable(root)} has both {other.name} and {name} as its {split} split. "
                    "Rename one, or open the one that you want."
                )
    if "" not in families:
        return next((family for family in families.values() if len(family) > 1 and "train" in family), {})
    splits = families[""]
    if len(splits) == 1:  # "train" is also a vehicle, and may be one class among others
        others = [name for name in names if not split_named(name) and holds_images(root / name)]
        if len(others) > (1 if class_folders(next(iter(splits.values()))) else 0):
            return {}
    return splits


def undoubled(folder: Path) -> Path:
    """Unpacking an archive often leaves `train/train/`."""
    folders, files = entries(folder)
    doubled = folders == [folder.name] and may_be_split(folder.name) and not any(map(is_image, files))
    return folder / folder.name if doubled else folder


def split_in(name: str) -> str | None:
    """The split that a name such as `train-00000-of-01024` mentions."""
    return _split_and_rest(name)[0]


def is_image_file(path: Path) -> bool:
    """By its name, or else by its content."""
    return not path.is_dir() if is_image(path.name) else "://" not in str(path) and is_misnamed_image(str(path))
