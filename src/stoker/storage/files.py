"""Listing and reading local files."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from stoker.errors import DataError, StokerError, StorageError
from stoker.storage.remote import Url, shown
from stoker.storage.stamps import note_reading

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
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def printable(path: bytes | str | Path) -> str:
    """A path for a message. Bytes that are not UTF-8 are escaped, since they could not be printed."""
    return shown(os.fsencode(path).decode(errors="backslashreplace"))


def entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and files, without hidden ones and system clutter."""
    try:
        if isinstance(folder, Url):
            found = [
                (name, folder.remote.is_folder(f"{folder}/{name}")) for name in folder.remote.names_in(folder.text)
            ]
        else:
            with os.scandir(folder) as scan:
                found = [(entry.name, _is_folder(entry)) for entry in scan]
    except OSError as error:
        if isinstance(error, StokerError):
            raise
        raise StorageError(f"Cannot list {printable(folder)}: {error.strerror}. Check its permissions.") from error
    found = sorted(entry for entry in found if _is_shown(entry[0]))
    return [name for name, is_folder in found if is_folder], [name for name, is_folder in found if not is_folder]


def has_file(folder: Path, wanted: Callable[[str], bool]) -> bool:
    """Stops at the first, where `entries` would read and sort a million names."""
    if not isinstance(folder, Url):
        with contextlib.suppress(OSError), os.scandir(folder) as scan:
            return any(wanted(each.name) and _is_shown(each.name) and not _is_folder(each) for each in scan)
    return any(map(wanted, entries(folder)[1]))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def may_list(folder: Path) -> bool:
    if not isinstance(folder, Url):
        return os.access(folder, os.R_OK)
    with contextlib.suppress(StokerError):
        return entries(folder) is not None
    return False


def is_there(path: Path) -> bool:
    """For optional files. Object storage refuses to say so to those who may not list."""
    with contextlib.suppress(OSError):
        return path.is_file()
    return False


def version_of(path: Path) -> tuple[int, str]:
    """Its size, and a text that changes with its content."""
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
    """Each folder under `top` with its files, in torchvision's order. Links are followed, unless upwards."""
    found, waiting = [], [(top, frozenset[Path]())]
    while waiting:
        folder, above = waiting.pop()
        real = folder.resolve()
        if real not in above:
            folders, files = entries(folder)
            found.append((str(folder), files))
            waiting += [(folder / name, above | {real, *getattr(real, "parents", ())}) for name in folders]
    return sorted(found)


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


def read_bytes(path: bytes) -> bytes:
    # Every system call gives up the GIL and must win it back, and open().read() makes twice as many.
    note_reading(path)
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            size = os.fstat(descriptor).st_size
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
