"""Appends to a run record as the run goes, so that a live or killed run can be read.

`docs/stored-formats.md` describes the lines. The probe imports this, so it must stay quick to import.
"""

import json
import os
from typing import Any

VERSION = 1
FOLDER = "record"
WARNED = "warned"  # a folder in it, made by the first probe that fails
DUMP_AFTER_S, DUMP_EVERY_S = 2, 4  # when the stacks of a process are dumped, once no Python runs in it


def dump_path(path: str) -> str:
    """Return the file for the stack dumps of the process whose record is at `path`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, "stacks", f"{name.removesuffix('.jsonl')}.txt")


def host_name() -> str:
    """Return the name by which the record knows this machine."""
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")


class Writer:
    """Writes one file of JSON lines. It keeps no descriptor open, since the script may close or inherit them."""

    def __init__(self, run: str, name: str, header: dict[str, Any]) -> None:
        self.path = os.path.join(run, FOLDER, f"{name}.jsonl")
        self._lines: list[dict[str, Any]] = [{"type": "process", "version": VERSION, **header}]

    def add(self, kind: str, /, **fields: Any) -> None:
        """Buffer one line of this type."""
        self._lines.append({"type": kind, **fields})

    def flush(self) -> None:
        """Append the buffered lines to the file. Raises OSError if they cannot be written."""
        lines = self._lines[:]
        del self._lines[: len(lines)]  # another thread, or a signal handler, may have added more
        if lines:
            text = "".join(json.dumps(line, separators=(",", ":"), default=str) + "\n" for line in lines)
            with open(self.path, "ab") as file:
                file.write(text.encode("ascii"))
