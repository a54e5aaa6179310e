"""The record that this process is writing now, for code that has something to add to it."""

from typing import Any

from stoker.record.writer import Writer

writer: Writer | None = None


def note(kind: str, /, **fields: Any) -> None:
    """Add a line to the record, if one is being written."""
    if writer is not None:
        writer.add(kind, **fields)
