"""Replace functions of libraries while any thread is fetching a batch, and put them back afterwards."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from stoker.host.locks import fork_safe

Maker = Callable[[Any], Any]  # from the library's function or property to its replacement


class _Substitute(NamedTuple):
    module: str
    name: str
    make: Maker


_substitutes: list[_Substitute] = []
_installed: list[tuple[Any, str, Any, Any]] = []  # the owner, the attribute's name, the original and its replacement
_fetching = 0
_OWNERS = "PIL.", "torchvision.", "albumentations.", "stoker."
_lock = fork_safe(threading.RLock())


def substitute(module: str, name: str) -> Callable[[Maker], Maker]:
    """Register the maker of a replacement for `name`, such as "Compose.forward", in a module that may not be imported.

    Other threads call the replacement too. For them, and for whatever it does not handle, it must call the original.
    """

    def register(make: Maker) -> Maker:
        @functools.lru_cache(maxsize=4)
        def replacement_for(original: Any) -> Any:
            replacement = make(original)
            if isinstance(replacement, FunctionType) and replacement is not original:
                vars(replacement)["__prepare_scriptable__"] = lambda: original  # what TorchScript compiles instead
            return replacement

        _substitutes.append(_Substitute(module, name, replacement_for))
        return make

    return register


def is_unpatched(function: Any) -> bool:
    """Whether it is a function of a library's that we fuse, or of ours, and none that the script has put there."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith(_OWNERS))


def install() -> None:
    """Put the replacements in place for all modules that are imported. Calls nest, and each needs an `uninstall`."""
    global _fetching
    with _lock:
        _fetching += 1
        if _fetching > 1:
            return
        for module, name, make in _substitutes:
            *path, attribute = name.split(".")
            owner: Any = sys.modules.get(module)
            for part in path:
                owner = getattr(owner, part, None)
            if (original := getattr(owner, "__dict__", {}).get(attribute)) is not None:
                _installed.append((owner, attribute, original, replacement := make(original)))
                setattr(owner, attribute, replacement)


def uninstall() -> None:
    """Put the originals back once the last fetch has ended. What the script has replaced meanwhile stays."""
    global _fetching
    with _lock:
        _fetching -= 1
        while _installed and not _fetching:
            owner, attribute, original, replacement = _installed.pop()
            if vars(owner).get(attribute) is replacement:
                setattr(owner, attribute, original)
