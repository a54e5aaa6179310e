"""Python objects that a command is given by name, as `module:name` or `file.py:name`."""

import os
import re
import runpy
import sys
from importlib import import_module
from typing import Any

from stoker.errors import UsageError

NAMED = re.compile(r"(.+):([A-Za-z_]\w*)")


def names_in(module: str, remedy: str) -> dict[str, Any]:
    """Import a module, or run a file, and return its names."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if module.endswith(".py") else os.getcwd())
    try:
        return runpy.run_path(module) if module.endswith(".py") else vars(import_module(module))
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise UsageError(f"Cannot load {module}: {error}. {remedy}") from error
