"""Where the documents of a text file lie: its lines, its paragraphs, or the whole of it."""

from collections.abc import Callable, Iterator

import numpy as np

from stoker.formats.framing import Cursor, blank_bytes, check_size, rest_of_line
from stoker.kernels.array_types import Indices

SAMPLE_BY = "line", "paragraph", "document"
START, END, LINE = range(3)  # the columns of a table of spans. An end includes the newline, and lines count from 1.
_BLOCK_BYTES = 1 << 20


def spans_in(cursor: Cursor, unit: str, encoding: str | None) -> Indices:
    """Read a file, and return a row for each document. `unit` is one of `SAMPLE_BY`, or "jsonl" for filled lines."""
    blank = blank_bytes(cursor.config.newline)

    def is_blank(line: bytes) -> bool:
        if unit == "jsonl":
            return not line.strip(blank)
        return not line.decode(encoding or "utf-8", "replace").strip("\ufeff \t\r")

    blocks = _lines(cursor, is_blank if unit in ("jsonl", "paragraph") else None)
    spans = np.concatenate([np.zeros((0, 3), np.int64), *blocks])
    if unit in ("paragraph", "document") and len(spans):
        firsts = np.flatnonzero(np.diff(spans[:, LINE], prepend=-1) > 1)
        ends = spans[np.append(firsts[1:], len(spans)) - 1, END]
        spans = spans[firsts]
        spans[:, END] = ends
    sizes = spans[:, END] - spans[:, START] - len(cursor.config.newline)
    if len(spans) and sizes[largest := sizes.argmax()] > cursor.config.max_record_bytes:
        cursor.start, cursor.number = int(spans[largest, START]), int(spans[largest, LINE]) - 1
        check_size(int(sizes[largest]), cursor.config.max_record_bytes)
    return spans


def _lines(cursor: Cursor, is_blank: Callable[[bytes], bool] | None) -> Iterator[Indices]:
    """Yield the spans of the lines, a block at a time, without those that are blank."""
    newline = cursor.config.newline
    width, may_be_blank = len(newline), np.zeros(256, bool)
    may_be_blank[list(blank_bytes(newline))] = True
    cursor.begin()
    cursor.counts_lines = True
    while block := cursor.file.read(_BLOCK_BYTES):
        rest = b"" if block.endswith(newline) else rest_of_line(cursor)
        block += rest
        units = np.frombuffer(block, f"u{width}", len(block) // width)
        stops = width * np.flatnonzero(units == np.frombuffer(newline, units.dtype)[0])
        if not len(stops) or stops[-1] + width < len(block):
            stops = np.append(stops, len(block))
        ends = np.minimum(stops + width, len(block))
        starts = np.append(0, ends[:-1])
        spans = np.stack([cursor.start + starts, cursor.start + ends, cursor.number + 1 + np.arange(len(ends))], 1)
        cursor.start, cursor.number = int(spans[-1, START]), cursor.number + len(spans) - 1
        check_size(len(rest.removesuffix(newline)), cursor.config.max_record_bytes, "the line, so far,")
        cursor.begin(int(spans[-1, END]))
        if is_blank is not None:
            filled = stops > starts
            for row in np.flatnonzero(filled & may_be_blank[np.frombuffer(block, np.uint8)[starts]]).tolist():
                filled[row] = not is_blank(block[starts[row] : stops[row]])
            spans = spans[filled]
        yield spans
