"""Telling a user's own code from installed libraries."""

import os
import sys
from types import ModuleType

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith((_STANDARD_LIBRARY, PACKAGE))


def is_users_module(module: ModuleType | None) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return module is sys.modules["__main__"] or (
        isinstance(file, str) and file.endswith(".py") and not is_installed(file)
    )
