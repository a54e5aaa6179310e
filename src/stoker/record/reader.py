"""Reads a run record, even one that is still growing, cut off or damaged."""

import contextlib
import copy
import json
from array import array
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from stoker.errors import DataError, MissingError
from stoker.record.types import Frame, Process, Record, Stack
from stoker.record.writer import FOLDER, VERSION, dump_path

_TABLES = {"samples": 5, "updates": 3, "steps": 1, "lags": 2}
_MALFORMED = ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError
_ONLY_THE_LATEST = "standing", "alive"
_OF_PROGRESS = tuple(
    f'{{"type":"{kind}"'.encode() for kind in ("process", "pulse", "standing", "label", "workers", "facts")
)


def read_record(run: Path) -> Record:
    """Return the record in a run folder. Damaged lines are left out, and counted in its `warnings`."""
    if not run.is_dir():
        raise MissingError(f"The run folder {run} does not exist. Give the folder that stoker profile or train wrote.")
    reader = RecordReader(run)
    reader.read()
    record = reader.record()
    if not record.processes and record.monitor is None:
        raise DataError(f"{run} holds no run record. Give the folder that stoker profile or train wrote.")
    return record


@dataclass
class _File:
    """How far one process's file has been read."""

    process: Process | None = None
    frames: dict[int, Frame] = field(default_factory=dict)
    offset: int = 0
    first_line: bytes = b""
    damaged: int = 0
    error: str | None = None
    is_closed: bool = False  # nothing more of use will come


class RecordReader:
    """Follows a record as it grows, and reads each byte once.

    With `progress_only`, it keeps only what tells whether the run moves, so its memory stays small.
    """

    def __init__(self, run: Path, progress_only: bool = False) -> None:
        self._folder, self._progress_only = run / FOLDER, progress_only
        self._files: dict[Path, _File] = {}

    def read(self) -> bool:
        """Read what has been written since the last call, and return whether there was anything."""
        found = sorted(self._folder.glob("*.jsonl"))
        paths = [
            path for path in found if (path in self._files and self._files[path].is_closed) or not _is_endless(path)
        ]
        self._files = {path: self._files.get(path) or _File() for path in paths}  # resuming moves a record away
        return sum(self._read(path) for path in paths if not self._files[path].is_closed) > 0

    def record(self) -> Record:
        """Return what has been read. The next `read` adds to its processes; `frozen` makes a copy that stays."""
        record = Record([], None, [])
        for path, file in self._files.items():
            if file.error:
                record.warnings.append(f"{path.name} cannot be read: {file.error}.")
            if file.damaged:
                text = f"{path.name} has {file.damaged} damaged line(s). The report leaves out what they held."
                record.warnings.append(text)
            if file.process is not None and file.process.header.get("role") == "monitor":
                record.monitor = file.process
            elif file.process is not None:
                record.processes.append(file.process)
        record.processes.sort(key=lambda process: process.header["at"])
        return record

    def _read(self, path: Path) -> bool:
        file = self._files[path]
        try:
            with path.open("rb") as lines:  # a network disk looks for changes on opening, and not on `stat`
                if lines.read(len(file.first_line)) != file.first_line:  # a resumed run has begun it anew
                    file = self._files[path] = _File()
                start, file.error = lines.seek(file.offset), None
                for line in lines:
                    if not self._take(file, line, path):
                        break
        except OSError as error:
            file.error = error.strerror
            return False
        if (process := file.process) is None:
            return False
        dumped, process.dumps = process.dumps, ""
        if process.pulse.get("ended"):
            # A run of days can have had thousands of workers, whose files need not be opened again.
            file.is_closed = file.offset == start and not process.pulse.keys() & {"steps", "entered"}
            if file.is_closed and self._progress_only and process.header.get("parent") in self._training():
                file.process = None
        else:
            with contextlib.suppress(OSError):
                process.dumps = Path(dump_path(str(path))).read_text("ascii", "replace")
        return file.offset > start or process.dumps != dumped

    def _training(self) -> set[int]:
        processes = (file.process for file in self._files.values())
        return {each.header["pid"] for each in processes if each is not None and "steps" in each.pulse}

    def _take(self, file: _File, line: bytes, path: Path) -> bool:
        """Add one line to a file's process, and return whether to go on to the next."""
        is_whole = line.endswith(b"\n")  # otherwise it is still being written
        try:
            if file.process is None:
                file.process, file.first_line = _begin(json.loads(line), path), line
            elif self._progress_only and not line.startswith(_OF_PROGRESS):
                if not is_whole:
                    return False
            elif line != b"\n":  # the end of a line that was complete without it
                _add(file.process, json.loads(line), file.frames)
        except DataError:
            raise
        except _MALFORMED:
            if not is_whole:
                return False
            file.damaged += 1
            file.is_closed = file.process is None
        file.offset += len(line)
        return not file.is_closed


def _is_endless(path: Path) -> bool:
    """Return whether a path is a device or a FIFO, whose reading would never end."""
    return path.is_char_device() or path.is_fifo()


def frozen(record: Record) -> Record:
    """Return a copy of a record that further reading does not change. An array cannot grow while NumPy looks at it."""

    def copied(process: Process) -> Process:
        parts = Process(**{name: copy.copy(part) for name, part in vars(process).items()})
        return replace(parts, events={kind: list(events) for kind, events in process.events.items()})

    return replace(
        record, processes=[*map(copied, record.processes)], monitor=record.monitor and copied(record.monitor)
    )


def _begin(header: dict[str, Any], path: Path) -> Process:
    if header["version"] > VERSION:
        raise DataError(f"{path} has version {header['version']}, from a later Stoker. Upgrade to read it.")
    header["pid"], header["host"] = int(header["pid"]), str(header["host"])
    return Process(header, end=header["at"] + 0)


def _add(process: Process, event: dict[str, Any], frames: dict[int, Frame]) -> None:
    kind = event["type"]
    if kind == "chunk":
        # Everything is checked before anything is added, so that a damaged line leaves no half rows.
        tables = {name: array("q", event.get(name, ())) for name in _TABLES}
        marks = array("q", event["marks"])
        marks[::2] = array("q", accumulate(marks[::2]))
        if len(marks) % 2 or any(len(tables[name]) % width for name, width in _TABLES.items()):
            raise ValueError
        process.end = max(process.end, int(event["until"]))
        process.marks += marks
        for name, table in tables.items():
            getattr(process, name).extend(table)
    elif kind == "label":
        process.labels[int(event["id"])] = str(event["name"])
    elif kind == "frame":
        file, function, module, is_users, *position = event["frame"]
        frames[event["id"]] = Frame(str(file), str(function), str(module), bool(is_users), *map(int, position))
    elif kind == "stack":
        called = tuple(frames[number] for number in event["frames"])
        process.stacks[int(event["id"])] = Stack(called, bool(event["entering"]), bool(event["late"]))
    elif kind == "source":
        process.sources[str(event["file"])] = str(event["text"])
    elif kind == "pulse":
        rank, world_size = event["rank"]
        numbers = {name: int(event[name]) for name in ("at", "moved", "progress", "label")}
        process.pulse = event | numbers | {"rank": (int(rank), int(world_size))}
    elif kind in _ONLY_THE_LATEST:
        process.events[kind] = [event]
    else:
        process.events.setdefault(str(kind), []).append(event)
