"""Has Linux keep a trial from the user's files, whatever code writes to them.

The working folder gets an overlay, in a mount namespace of the trial's own, so writes to it succeed and are thrown
away. Landlock refuses writes elsewhere. Many containers allow only the latter, and some systems neither.
"""

import ctypes
import os
import re
import site
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from getpass import getuser
from pathlib import Path

from platformdirs import user_cache_path

from stoker.storage.cache import cache_folder
from stoker.tools.launch import die_with_parent

SWITCH = "STOKER_SANDBOX"
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_NO_NEW_PRIVS = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls, on every architecture
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_SYSTEMS_OWN = "/dev", "/proc", "/sys"


class Sandbox:
    """What this system allows, and the folders that trials may really write to."""

    def __init__(self, scratch: Path, writable: Sequence[Path]) -> None:
        self.folder = Path.cwd()
        self.environment = {"TORCHINDUCTOR_CACHE_DIR": str(_inductor_cache())}
        caches = [each for each in _caches() if not self.folder.is_relative_to(each)]
        self.writable = [each.resolve() for each in (scratch, *writable, *caches)]
        self._libc = ctypes.CDLL(None, use_errno=True)
        wanted = os.environ.get(SWITCH, "overlay,landlock") if sys.platform == "linux" else ""
        self._landlock = max(0, self._libc.syscall(_CREATE_RULESET, None, 0, 1)) if "landlock" in wanted else 0
        self.has_overlay = "overlay" in wanted and self._can_overlay(scratch / "check")

    @property
    def is_complete(self) -> bool:
        """Whether the kernel guards every file."""
        return bool(self._landlock)

    @property
    def undiverted(self) -> list[str]:
        """The folders in which a write does no harm."""
        return [*map(str, self.writable), *[str(self.folder)] * self.has_overlay, "/proc", "/sys"]

    def entering(self, folder: Path) -> Callable[[], None]:
        """Return the `preexec_fn` for a trial that has this folder of its own."""
        tie_to_parent = die_with_parent()

        def enter() -> None:
            if self.has_overlay:
                self._overlay(folder)
            if self._landlock:
                self._restrict()
            if tie_to_parent:
                tie_to_parent()

        return enter

    def _can_overlay(self, folder: Path) -> bool:
        mounts = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
        points = (Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), each))) for each in mounts)
        if any(self.folder in point.parents for point in points):  # an overlay would hide what is mounted there
            return False
        try:
            return not subprocess.call([sys.executable, "-ISc", ""], preexec_fn=lambda: self._overlay(folder))
        except (OSError, subprocess.SubprocessError):
            return False

    def _overlay(self, folder: Path) -> None:
        user, group = os.geteuid(), os.getegid()
        _checked(self._libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)))
        if user:
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)
        self._mount("none", "/", flags=_MS_REC | _MS_PRIVATE)  # so that no other process sees the mounts
        for name in ("upper", "work"):
            (folder / name).mkdir(parents=True)
        layers = {"lowerdir": self.folder, "upperdir": folder / "upper", "workdir": folder / "work"}
        # Descriptors stand for the paths, which may hold the commas and colons that separate options.
        options = [f"{name}={_pinned(path)}" for name, path in layers.items()] + ["userxattr"] * bool(user)
        beneath = {each: _pinned(each) for each in self.writable if each.is_relative_to(self.folder) and each.exists()}
        self._mount("overlay", self.folder, "overlay", options=",".join(options))
        for path, real in beneath.items():
            self._mount(real, path, flags=_MS_BIND)
        os.chdir(self.folder)

    def _mount(self, source: str, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
        names = map(os.fsencode, (source, target, kind))
        _checked(self._libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None))

    def _restrict(self) -> None:
        rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (self._landlock >= 2) | _TRUNCATE * (self._landlock >= 3)
        ruleset = _checked(self._libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0))
        for path in filter(os.path.exists, [*self.undiverted, *_SYSTEMS_OWN]):
            allowed = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
            rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
            _checked(self._libc.syscall(_ADD_RULE, ruleset, 1, rule, 0))
        _checked(self._libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        _checked(self._libc.syscall(_RESTRICT_SELF, ruleset, 0))


def _pinned(path: Path) -> str:
    """Return a name for what is at this path now, which a later mount does not change."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _inductor_cache() -> Path:
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), f"torchinductor_{getuser()}"))


def _caches() -> list[Path]:
    """Return where libraries keep downloads and compiled code, which every trial would otherwise make again."""
    usual = user_cache_path(appauthor=False, opinion=False)
    folders = [cache_folder(), usual / "stoker", _inductor_cache(), Path(__file__).parents[2] / "__pycache__"]
    folders += [Path.home() / ".nv", Path.home() / ".triton"]
    # Users keep their own models beside these.
    folders += [Path(os.environ.get("TORCH_HOME") or usual / "torch", "hub").absolute()]
    hugging_face = Path(os.environ.get("HF_HOME") or usual / "huggingface").absolute()
    folders += [hugging_face / name for name in ("hub", "datasets", "modules", "xet") if hugging_face.exists()]
    variables = "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"
    folders += [Path(os.environ[name]).absolute() for name in variables if os.environ.get(name)]
    for folder in folders:
        if not folder.exists() and os.access(next(each for each in folder.parents if each.exists()), os.W_OK):
            folder.mkdir(parents=True, exist_ok=True)
    return [*folders, *map(Path, site.getsitepackages())]  # the latter for bytecode
