"""The files that name classes: plain lists, and those that say which value or colour of a mask is which class."""

import csv
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.errors import DataError
from stoker.formats.images.masks import Legend
from stoker.sources.annotated.layouts.places import files_in
from stoker.sources.annotated.layouts.reading import lines_of
from stoker.sources.options import Options
from stoker.storage.files import printable, reading

MOST_CLASSES = 65_536
_TABLES = re.compile(r"_classes\.csv|(labels?_)?class_dict\w*\.csv", re.IGNORECASE)
_LISTS = re.compile(r"(classes|class_names|labels|labelmap)\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_LABEL_MAP = re.compile(r"([^:]+):\s*(\d+\s*,\s*\d+\s*,\s*\d+)?\s*(:[^:]*){0,2}")
_Entry = tuple[int, str, list[str]]  # a line's number, its class, and its one value or three levels


def legend_near(masks: Path, root: Path, options: Options) -> Legend | None:
    """Return the legend that lies with these masks, or in a folder above them up to `root`."""
    folder = masks
    while True:
        for name in files_in(folder, ".csv", ".txt"):
            if legend := _legend_in(folder / name, options):
                return legend
        if folder == root or not folder.is_relative_to(root):
            return None
        folder = folder.parent


def _legend_in(file: Path, options: Options) -> Legend | None:
    name = file.name.lower()
    if name == "class_names.txt":  # labelme's, which begins with the background
        return Legend(printable(file), tuple(each for each in names_in(file, options) if each != "__ignore__"))
    if not (name in ("labelmap.txt", "label_colors.txt") or _TABLES.fullmatch(name)):
        return None
    lines = lines_of(file, options)
    with reading(file):
        entries = list(_table(lines) if name.endswith(".csv") else _map_lines(lines))
        return _legend_of(printable(file), entries) if entries else None


def _map_lines(lines: list[str]) -> Iterator[_Entry]:
    """Yield the entries of CVAT's `name:r,g,b::`, or of CamVid's `r g b name`."""
    rows = [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]
    if not any(":" in line or line[0].isdigit() for _, line in rows):  # only names, which need not begin at 0
        return
    for number, line in rows:
        if found := _LABEL_MAP.fullmatch(line):
            yield number, found[1].strip(), found[2].split(",") if found[2] else []
        elif found := re.fullmatch(r"(\d+)\s+(\d+)\s+(\d+)\s+(.+)", line):
            yield number, found[4], list(found.groups()[:3])
        else:
            raise DataError(f"line {number} is {line!r:.80}, and should read like cat:128,0,0:: with its colour.")


def _table(lines: list[str]) -> Iterator[_Entry]:
    """Yield the entries of Roboflow's `Pixel Value, Class`, or of `name, r, g, b`. Any other table has none."""
    for start, line in enumerate(lines, 1):
        delimiter = max(",;\t|", key=line.count)
        header = [re.sub("[^a-z]", "", cell.lower()) for cell in line.split(delimiter)]
        wanted = next(
            (each for each in (["pixelvalue"], list("rgb"), ["red", "green", "blue"]) if set(each) <= set(header)), []
        )
        named = [n for n, cell in enumerate(header) if cell in ("class", "name", "classname", "classnames", "label")]
        if wanted and named:
            rows = csv.reader(
                (f"{each}\n" for each in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
            )
            try:
                for row in rows:
                    cells = [*(cell.strip() for cell in row), *[""] * len(header)]
                    if any(cells[len(header) :]):
                        raise DataError(f"line {start + rows.line_num} has more cells than the header. Quote its name.")
                    if any(cells):
                        yield start + rows.line_num, cells[named[0]], [cells[header.index(each)] for each in wanted]
            except csv.Error as error:
                raise DataError(f"line {start + rows.line_num} is not CSV ({error}). Check its quotes.") from None
            return


def _legend_of(file: str, entries: list[_Entry]) -> Legend:
    by_value, colours = dict[int, str](), list[tuple[int, ...]]()
    for place, (line, name, cells) in enumerate(entries):
        numbers = [whole_number(cell, MOST_CLASSES if len(cells) == 1 else 256) for cell in cells]
        if not name or -1 in numbers:
            raise DataError(f"line {line} gives the class {name!r} the value {', '.join(cells)!r:.40}. Mend it.")
        if by_value.setdefault(value := numbers[0] if len(numbers) == 1 else place, name) != name:
            raise DataError(f"line {line} gives {name!r} the value {value}, which {by_value[value]!r} has. Mend it.")
        colours += [tuple(numbers)] if len(numbers) == 3 else []
    if 0 < len(colours) < len(entries):
        raise DataError("some of its classes have a colour, and some have none. Give each its colour.")
    return Legend(file, tuple(numbered(by_value)), tuple(colours))


def whole_number(text: object, limit: int) -> int:
    """Return the number from 0 to below `limit` that a text spells, as 7 or 7.0, or else -1."""
    found = re.fullmatch(r"\s*\+?([0-9]{1,9})([.,]0*)?\s*", text) if isinstance(text, str) else None
    return int(found[1]) if found and int(found[1]) < limit else -1


def numbered(names: Mapping[int, str]) -> list[str]:
    """Return each name at the place of its number. A number without a name stands for itself."""
    return [names.get(number, str(number)) for number in range(max(names, default=-1) + 1)]


def list_among(*folders: Path | None) -> Path | None:
    """Return the first list of classes in these folders."""
    files = (each / name for each in folders if each for name in files_in(each, ".txt", ".names", ".labels"))
    return next((file for file in files if _LISTS.fullmatch(file.name)), None)


def names_in(file: Path, options: Options) -> list[str]:
    """Return the classes of a list with one on each line."""
    lines = lines_of(file, options)
    if file.name.lower() == "labelmap.txt":
        with reading(file):
            if entries := list(_map_lines(lines)):
                return [name for _, name, _ in entries]
    while lines and not lines[-1]:
        lines.pop()
    if not all(lines):
        found = f"line {lines.index('') + 1} is blank, so the numbers of the classes after it are in doubt"
        raise DataError(f"{printable(file)}: {found}. Remove it, or write a name there.")
    if not lines:
        raise DataError(f"{printable(file)} names no class. Write one on each line, or remove it.")
    return lines
