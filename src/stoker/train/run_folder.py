"""Choosing the folder that a run writes to."""

import re
import time
from itertools import count
from pathlib import Path

from stoker.errors import StorageError, UsageError

_RESULTS = "model.pt", "metrics.json", "report.json"


def check_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Give a folder.")
    if any((out / name).exists() for name in _RESULTS):
        raise UsageError(f"{out} already holds a run. Choose another --out, or delete that folder.")


def create(out: Path | None, data: str) -> Path:
    """`out`, or a new folder under `runs` named after the data and the time."""
    label = re.sub(r"[^\w-]+", "-", Path(data).absolute().stem).strip("-") or "run"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem if attempt == 1 else f"{stem}-{attempt}") for attempt in count(1))
    folder = out or next(name for name in names if not name.exists())
    try:
        folder.mkdir(parents=True, exist_ok=out is not None)
    except OSError as error:
        raise StorageError(f"Cannot create {error.filename}: {error.strerror}. Choose another --out.") from error
    return folder
