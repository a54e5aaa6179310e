"""Where Stoker keeps what it downloads."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    """`STOKER_CACHE`, or else `stoker` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("STOKER_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/stoker"
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "stoker"
