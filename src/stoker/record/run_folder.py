"""Chooses, creates and tidies the folder that a run writes to."""

import contextlib
import re
import shutil
import time
from itertools import count
from pathlib import Path

from stoker.errors import StorageError, UsageError
from stoker.record.writer import FOLDER

TUNING = "tune.json"
_REPORTS = "report.json", "report.html", "trace.json", "speedscope.json", FOLDER
_RESULTS = "tensorboard", "model.pt", "best.pt", "checkpoint.pt", "metrics.json", "report.json", FOLDER


def check_free(out: Path) -> None:
    """Raise `UsageError` if `out` is a file, or already holds a run."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and a run needs a folder. Choose another --out.")
    if any((out / name).exists() for name in _RESULTS):
        go_on = "Resume it, choose" if (out / "checkpoint.pt").exists() else "Choose"
        raise UsageError(f"{out} already holds a run. {go_on} another --out, or delete that folder.")


def subject_of(command: list[str]) -> str:
    """Return the script, module or program that a command runs."""
    named = command[2:3] if command[1:2] == ["-m"] else command
    return next((word for word in command if word.endswith(".py")), named[0])


def create(out: Path | None, subject: str) -> Path:
    """Create `out`, or else a new folder under `runs`, with a folder for the record inside. Return it."""
    if out is not None:
        check_free(out)
    folder = out or reserve(subject)
    if not _made(folder / FOLDER):  # taken this very moment
        raise UsageError(f"{folder} already holds a run. Choose another --out, or delete that folder.")
    return folder


def reserve(subject: str) -> Path:
    """Create and return a new folder under `runs`, named after the subject and the time."""
    label = re.sub(r"[^\w-]+", "-", Path(subject).absolute().stem).strip("-")[:60] or "run"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(filter(_made, (Path("runs", stem if attempt == 1 else f"{stem}-{attempt}") for attempt in count(1))))


def _made(folder: Path) -> bool:
    """Create a folder, and return False if it was already there."""
    try:
        folder.mkdir(parents=True)
    except (FileExistsError, NotADirectoryError):
        if not folder.exists():
            raise UsageError(f"Cannot create {folder}: a file is in the way. Choose another --out.") from None
        return False
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from error
    return True


def set_aside(folder: Path) -> None:
    """Move the record and reports of a run that is about to be resumed to `attempts/`."""
    if earlier := [folder / name for name in _REPORTS if (folder / name).exists()]:
        target = next(path for number in count(1) if not (path := folder / "attempts" / str(number)).exists())
        target.mkdir(parents=True)
        for path in earlier:
            path.rename(target / path.name)


def discard(folder: Path) -> None:
    """Undo `create`, for a run that produced nothing."""
    with contextlib.suppress(OSError):
        (folder / FOLDER).rename(folder / ".discarded")  # other ranks may still be adding files
    for name in (".discarded", "tensorboard"):
        shutil.rmtree(folder / name, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
