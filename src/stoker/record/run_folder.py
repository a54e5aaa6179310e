"""Choosing the folder that a run writes to."""

import contextlib
import re
import shutil
import time
from itertools import count
from pathlib import Path

from stoker.errors import StorageError, UsageError
from stoker.record.writer import FOLDER

_RESULTS = "model.pt", "metrics.json", "report.json", FOLDER


def check_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and a run needs a folder. Choose another --out.")
    if any((out / name).exists() for name in _RESULTS):
        raise UsageError(f"{out} already holds a run. Choose another --out, or delete that folder.")


def create(out: Path | None, subject: str) -> Path:
    """`out`, or a new folder under `runs` named after the subject and the time."""
    if out is not None:
        check_free(out)
    label = re.sub(r"[^\w-]+", "-", Path(subject).absolute().stem).strip("-")[:60] or "run"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem if attempt == 1 else f"{stem}-{attempt}") for attempt in count(1))
    for folder in [out] if out else names:
        try:
            (folder / FOLDER).mkdir(parents=True)
        except FileExistsError:  # taken, perhaps this very moment
            if (folder / FOLDER).exists():
                continue
            raise UsageError(f"Cannot create {folder}: a file is in the way. Choose another --out.") from None
        except OSError as error:
            raise StorageError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from error
        return folder
    raise UsageError(f"{out} already holds a run. Choose another --out, or delete that folder.")


def discard(folder: Path) -> None:
    """Undo `create`, for a run that produced nothing."""
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
