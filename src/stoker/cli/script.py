"""The arguments with which `stoker profile`, `tune` and `run` are given a script, a module or a command."""

import os
import re
import sys
from itertools import takewhile
from typing import Annotated

from typer import Argument, Option

from stoker.errors import MissingError

# Everything from the script's name on is the script's, whatever it looks like.
PARSING = {"allow_interspersed_args": False}

Command = Annotated[
    list[str], Argument(metavar="SCRIPT ARGS... | -m MODULE ARGS... | -- COMMAND...", show_default=False)
]
IsModule = Annotated[bool, Option("-m", help="Run a module, as python -m does.")]


def command_line(subcommand: str, command: list[str], module: bool) -> list[str]:
    """Return the program to start and its arguments."""
    is_command = sys.argv[-len(command) - 1] == "--" and not (
        command[0].endswith(".py") and not os.access(command[0], os.X_OK)
    )
    if not module and not is_command and not os.path.exists(command[0]):
        raise MissingError(
            f"The script {command[0]} does not exist. To run a program, write: stoker {subcommand} -- {command[0]} ..."
        )
    interpreter = [sys.executable, "-m"] if module else [] if is_command else [sys.executable]
    return [*interpreter, *command]


def is_isolated(command: list[str]) -> str | None:
    """Return the Python option that skips `sitecustomize` on PYTHONPATH, by which Stoker gets in, if there is one."""
    if not os.path.basename(command[0]).startswith("python"):
        return None
    options = takewhile(lambda word: re.fullmatch(r"-[bBdEiIOPqsSuv]+", word), command[1:])
    return next((option for option in options if set(option) & set("EIS")), None)
