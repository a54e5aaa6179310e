"""Listing and reading files, on a disk or at a `Url`."""

import contextlib
import errno
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from stoker.errors import DataError, StokerError, StorageError, as_storage_error
from stoker.storage.remote.client import Url
from stoker.storage.remote.urls import redacted
from stoker.storage.stamps import track_read

_CLUTTER = {
    "__macosx",
    "__pycache__",
    "$recycle.bin",
    "@eadir",
    "lost+found",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
}
# These say that something is wrong with one file. Any other fault is the disk's or the process's.
_FILE_FAULTS = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EPERM}
# Notes on images, and copies of them that are old or unfinished.
_NEVER_IMAGES = re.compile(
    r"(\.(json|xml|csv|md|npy|yaml|thm|bak|backup|orig|old|tmp|part|partial|(cr)?download)|~)$", re.I
)
_AS_NAMED = re.compile(r".*\.(jpe?g|png|gif|webp)", re.I | re.DOTALL)
_WEB_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP", re.DOTALL)
MOST_NESTED, _MOST_VISITS, _MOST_SNIFFED = 100, 1000, 16
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
MOST_FILE_BYTES = 2 << 30
_listings: ContextVar[dict[str, tuple[list[str], list[str]]] | None] = ContextVar("listings", default=None)


def printable(path: bytes | str | Path) -> str:
    """Return a path or URL for a message: without secrets, and with bytes that are not UTF-8 escaped."""
    return redacted(os.fsencode(path).decode(errors="backslashreplace"))


@contextlib.contextmanager
def listed_once() -> Iterator[None]:
    """Have `entries` list each folder only once within the block, whose code must not change the lists."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of a folder's subfolders and of its files, without hidden ones and system clutter."""
    if (kept := _listings.get()) is None:
        return _entries(folder)
    return kept.get(str(folder)) or kept.setdefault(str(folder), _entries(folder))


def _entries(folder: str | Path) -> tuple[list[str], list[str]]:
    with as_storage_error(f"Cannot list {printable(folder)}", "Check its permissions."):
        if isinstance(folder, Url):
            found = [(name, (folder / name).is_listed_folder()) for name in folder.remote.names_in(folder.text)]
        else:
            with os.scandir(folder) as scan:
                found = [(entry.name, _is_folder(entry)) for entry in scan]
    found = sorted(entry for entry in found if is_visible(entry[0]))
    return [name for name, is_folder in found if is_folder], [name for name, is_folder in found if not is_folder]


def files_in(folder: Path) -> list[Path]:
    """Return a folder's files in sorted order, or none if it may not be listed."""
    return [folder / name for name in entries(folder)[1]] if may_list(folder) else []


def has_image(folder: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether the folder itself has an image. It stops at the first, where `entries` would sort a million names."""
    if isinstance(folder, Url):
        return any(name.lower().endswith(suffixes) for name in entries(folder)[1])
    others: list[str] = []
    with contextlib.suppress(OSError), os.scandir(folder) as scan:  # `entries` words the error
        for entry in (each for each in scan if is_visible(each.name) and not _is_folder(each)):
            if entry.name.lower().endswith(suffixes):
                return True
            others += [] if _NEVER_IMAGES.search(entry.name) else [entry.path]
    kinds: dict[str, list[str]] = {}  # a few of each extension, so that a million captions cost nothing
    for path in sorted(others):
        kinds.setdefault(os.path.splitext(path)[1].rstrip("0123456789"), []).append(path)
    return any(is_misnamed_image(path) for paths in kinds.values() for path in paths[:_MOST_SNIFFED])


def is_misnamed_image(path: str) -> bool:
    """Whether a local file without an image's extension is one all the same, as downloads often are."""
    with contextlib.suppress(OSError):
        original = _AS_NAMED.match(path, path.rfind(os.sep) + 1)
        is_backup = original is not None and os.path.exists(path[: original.end()])  # as 1.jpg_original is of 1.jpg
        if not _NEVER_IMAGES.search(path) and not is_backup and os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return _WEB_IMAGE.match(file.read(12)) is not None
    return False


def is_visible(name: str) -> bool:
    """Whether a file of this name counts, being neither hidden nor clutter that a system leaves."""
    return not name.startswith(".") and name.lower() not in _CLUTTER


def may_list(folder: Path) -> bool:
    """Whether we are allowed to list the folder."""
    if not isinstance(folder, Url):
        return os.access(folder, os.R_OK)
    with contextlib.suppress(StokerError):
        return entries(folder) is not None
    return False


def is_there(path: Path) -> bool:
    """Whether an optional file exists. A refusal counts as no: object storage refuses those who may not list."""
    with contextlib.suppress(OSError):
        return path.is_file()
    return False


def version_of(path: Path) -> tuple[int, str]:
    """Return a file's size, and a text that changes with its content."""
    if isinstance(path, Url):
        return path.size, path.version
    with reading(path):
        status = path.stat()
    return status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def walk(top: Path) -> list[tuple[str, list[str]]]:
    """Return each folder under `top` with its files, in torchvision's order. Links are followed, unless upwards."""
    found, waiting, visits = [], [(top, frozenset[Path](), 0)], Counter[Path]()
    while waiting:
        folder, above, depth = waiting.pop()
        real = folder.resolve()
        if real not in above:
            visits[real] += 1
            check_depth(top, depth)
            if visits[real] > _MOST_VISITS:
                raise DataError(f"Links lead to {printable(real)} in over {_MOST_VISITS:,} ways. Remove some of them.")
            folders, files = entries(folder)
            found.append((str(folder), files))
            below = above | {real, *getattr(real, "parents", ())}
            waiting += [(folder / name, below, depth + 1) for name in folders]
    return sorted(found)


def check_depth(top: Path, depth: int) -> None:
    """Raise a `DataError` if a walk from `top` has gone too many folders deep."""
    if depth > MOST_NESTED:
        raise DataError(f"{printable(top)} has folders more than {MOST_NESTED} deep. Move their files higher up.")


@contextlib.contextmanager
def reading(path: bytes | str | Path) -> Iterator[None]:
    """Turn the system's errors into ours, and name the file in those about its content."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{printable(path)}: {error}") from error
    except StokerError:
        raise
    except OSError as error:
        fault = _fault(path, error)
        raise (DataError(f"{printable(path)}: {fault}") if isinstance(fault, DataError) else fault) from error


def read_range(path: Path, start: int, end: int) -> bytes:
    """Read the bytes from `start` to `end` of a local or remote file. `end` must not lie past the end of the file."""
    if isinstance(path, Url):
        return path.remote.read(path.text, start, end)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def read_bytes(path: bytes) -> bytes:
    """Read a whole local file. Raises `DataError` if that file is at fault, and `StorageError` if the disk is."""
    # Every system call gives up the GIL and must win it back, and open().read() makes twice as many.
    track_read(path)
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            if (size := os.fstat(descriptor).st_size) > MOST_FILE_BYTES:
                raise DataError(f"the file has {size:,} bytes, and the limit is {MOST_FILE_BYTES:,}. Remove it.")
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _fault(path, error) from error


def _fault(path: bytes | str | Path, error: OSError) -> Exception:
    if error.errno in _FILE_FAULTS:
        return DataError(f"the file cannot be opened ({error.strerror}). Restore it or remove it.")
    return StorageError(f"Reading {printable(path)} failed: {error.strerror or error}. Check the disk or mount.")
