"""Sends what Python code writes to a scratch folder, and lets it read that back under the name that it used.

It serves wherever the sandbox has no overlay. There, a write that this misses is refused by the kernel.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from os import listdir, lstat, mkdir, scandir
from types import FunctionType
from typing import Any

from stoker.probe.patching import Patches, forget_frame

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Functions that write in native code: the module, the name, and the position and keyword of the path.
_NATIVE_WRITERS = [
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("tensorflow.python.lib.io.file_io", "recursive_create_dir_v2", 0, "path"),
]
# Classes that open a file in native code, with a path and a mode.
_NATIVE_FILES = [("h5py", "File"), ("tensorflow.python.lib.io.file_io", "FileIO")]

Translate = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _mode(path: str) -> int:
    """Return the file's type and permissions, or 0 if there is none."""
    try:
        return lstat(path).st_mode
    except (OSError, ValueError):
        return 0


class _Scratch:
    """A copy of the directory tree that holds only what was written."""

    def __init__(self, root: str, writable: list[str]) -> None:
        self._root, self._writable = root, tuple(os.path.join(each, "") for each in writable)
        self._removed: tuple[str, ...] = ()
        self._real_folders: dict[str, str] = {}
        self._followed: dict[str, str] = {}  # links to files, which were written through
        self._resolving = threading.local()

    def _real(self, path: str) -> str:
        self._resolving.now = True
        try:
            return os.path.realpath(path)
        finally:
            self._resolving.now = False

    def _diverted(self, path: Any, follows_link: bool = False) -> str | None:
        """Return a path without links among its folders, or None if it is to be used as it is."""
        if not isinstance(path, str | bytes | os.PathLike) or "://" in (name := os.fsdecode(path)) or not name:
            return None
        if getattr(self._resolving, "now", False):
            return None
        folder, leaf = os.path.split(os.path.abspath(name))
        if folder not in self._real_folders:
            self._real_folders[folder] = self._real(folder)
        absolute = os.path.join(self._real_folders[folder], leaf)
        if follows_link and stat.S_ISLNK(_mode(absolute)):
            self._followed[absolute] = self._real(absolute)
        absolute = self._followed.get(absolute, absolute)
        return None if os.path.join(absolute, "").startswith(self._writable) else absolute

    def _is_removed(self, absolute: str) -> bool:
        return os.path.join(absolute, "").startswith(self._removed)

    def to_read(self, path: Any) -> Any:
        if (absolute := self._diverted(path)) is None:
            return path
        mode = _mode(copy := self._root + absolute)
        return copy if self._is_removed(absolute) or (mode and not (stat.S_ISDIR(mode) and _mode(absolute))) else path

    def to_write(self, path: Any, keeps_contents: bool = False) -> Any:
        if (absolute := self._diverted(path)) is None:
            return path
        copy, exists = self._root + absolute, os.path.exists(path)
        if exists and not (os.path.isfile(path) or os.path.isdir(path)):  # a device or a pipe
            return path
        self._make_folders(os.path.dirname(copy))
        if keeps_contents and exists and not _mode(copy):
            (shutil.copytree if os.path.isdir(path) else shutil.copyfile)(absolute, copy)
        return copy

    def _make_folders(self, folder: str) -> None:
        if not _mode(folder):
            self._make_folders(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                mkdir(folder)

    def to_create(self, path: Any) -> Any:
        if self._diverted(path) is not None and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        return self.to_write(path)

    def to_open(self, path: Any, writes: bool, truncates: bool, is_exclusive: bool) -> Any:
        self._diverted(path, follows_link=writes)
        if is_exclusive:
            return self.to_create(path)
        return self.to_write(path, not truncates) if writes else self.to_read(path)

    def to_take_away(self, path: Any, keeps_contents: bool = False) -> Any:
        """Hide the real file, and return a stand-in that can be removed or renamed."""
        if (absolute := self._diverted(path)) is None or not os.path.lexists(path):
            return self.to_read(path)
        is_folder, copy = os.path.isdir(path), self.to_write(path, keeps_contents)
        if not _mode(copy):
            mkdir(copy) if is_folder else open(copy, "w").close()
        self._removed += (os.path.join(absolute, ""),)
        return copy

    def layers(self, path: Any) -> list[Any]:
        """Return the folders whose entries together are those of a path, the copy first."""
        absolute, found = self._diverted(path), self.to_read(path)
        return [self._root + absolute, path] if absolute and found is path and _mode(self._root + absolute) else [found]

    def names(self, path: Any = ".") -> list[Any]:
        names = dict.fromkeys(name for layer in self.layers(path) for name in listdir(layer))
        return [name for name in names if not self._removed or isinstance(path, int) or self._shows(path, name)]

    def entries(self, path: Any = ".") -> Any:
        layers = self.layers(path)
        if len(layers) == 1 and (not self._removed or isinstance(path, int)):
            return scandir(layers[0])
        entries = {entry.name: entry for layer in layers for entry in scandir(layer)}
        return _Entries(entry for name, entry in entries.items() if self._shows(path, name))

    def _shows(self, folder: Any, name: Any) -> bool:
        return os.path.lexists(os.path.join(os.fsdecode(folder), os.fsdecode(name)))


class _Entries(contextlib.AbstractContextManager[Any]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


def install(patches: Patches, root: str, writable: list[str]) -> None:
    """Divert the writes of this process, apart from those beneath the `writable` folders."""
    scratch = _Scratch(root, writable)

    def translate(owner: Any, name: str, position: int, keyword: str, change: Translate) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if kwargs.get("dir_fd") is None and len(args) > position:
                    args = (*args[:position], change(args[position], args, kwargs), *args[position + 1 :])
                elif kwargs.get("dir_fd") is None and keyword in kwargs:
                    kwargs[keyword] = change(kwargs[keyword], args, kwargs)
                return function(*args, **kwargs)
            except BaseException as error:
                forget_frame(error)
                raise

        patches.replace(owner, name, wrapper if isinstance(function, FunctionType) else _Unbound(wrapper))
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if function in supported:
                supported.add(getattr(owner, name))

    def by_mode(position: int) -> Translate:
        def change(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            mode = str(args[position] if len(args) > position else kwargs.get("mode", "r"))
            if kwargs.get("opener"):  # it calls `os.open` itself
                return path
            return scratch.to_open(path, bool(set(mode) & set("wax+")), "w" in mode, "x" in mode)

        return change

    def by_flags(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flags = args[1] if len(args) > 1 else kwargs["flags"]
        keeps_nothing = flags & os.O_TRUNC or os.path.isdir(path)
        return scratch.to_open(path, bool(flags & _WRITING), bool(keeps_nothing), bool(flags & os.O_EXCL))

    def hook_writer(name: str, position: int, keyword: str, module: Any) -> None:
        translate(module, name, position, keyword, lambda path, *_: scratch.to_open(path, True, True, False))

    def hook_file(name: str, module: Any) -> None:
        translate(getattr(module, name), "__init__", 1, "name", by_mode(2))

    for owner in (builtins, io):
        translate(owner, "open", 0, "file", by_mode(1))
    translate(os, "open", 0, "path", by_flags)
    for name in ("stat", "lstat", "access", "readlink", "chdir"):
        translate(os, name, 0, "path", lambda path, *_: scratch.to_read(path))
    for name in ("chmod", "utime", "truncate"):
        translate(os, name, 0, "path", lambda path, *_: scratch.to_write(path, not os.path.isdir(path)))
    translate(os, "mkdir", 0, "path", lambda path, *_: scratch.to_create(path))
    for name in ("symlink", "link"):
        translate(os, name, 1, "dst", lambda path, *_: scratch.to_create(path))
    for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
        translate(owner, name, 0, "path", lambda path, *_: scratch.to_take_away(path))
    for name in ("rename", "replace"):
        translate(os, name, 0, "src", lambda path, *_: scratch.to_take_away(path, keeps_contents=True))
        translate(os, name, 1, "dst", lambda path, *_: scratch.to_write(path))
    patches.replace(os, "listdir", scratch.names)
    patches.replace(os, "scandir", scratch.entries)
    for module, name, position, keyword in _NATIVE_WRITERS:
        patches.when_imported(module, functools.partial(hook_writer, name, position, keyword))
    for module, name in _NATIVE_FILES:
        patches.when_imported(module, functools.partial(hook_file, name))


class _Unbound:
    """A function that, like a built-in one, does not become a method where a class holds it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
