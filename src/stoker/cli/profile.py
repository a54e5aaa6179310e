"""`stoker profile`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stoker.errors import MissingError

# Everything from the script's name on is the script's, whatever it looks like.
PARSING = {"allow_interspersed_args": False}


def profile(
    command: Annotated[
        list[str], Argument(metavar="SCRIPT ARGS... | -m MODULE ARGS... | -- COMMAND...", show_default=False)
    ],
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. Default: a new one under runs/.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="End the run after this many steps.")] = None,
    max_seconds: Annotated[float | None, Option(min=0.001, help="End the run after about this long.")] = None,
    swap_loader: Annotated[
        bool, Option("--swap-loader", help="Use stoker.torch.DataLoader in place of torch's.")
    ] = False,
) -> None:
    """Run a script unchanged, and say what is slow, on which line, and what a fix would save."""
    from stoker.tools.launch import exit_like
    from stoker.tools.profiling import profile_command

    is_command = sys.argv[-len(command) - 1] == "--" and not (
        command[0].endswith(".py") and not os.access(command[0], os.X_OK)
    )
    if not module and not is_command and not os.path.exists(command[0]):
        raise MissingError(
            f"The script {command[0]} does not exist. To run a program, write: stoker profile -- {command[0]} ..."
        )
    interpreter = [sys.executable, "-m"] if module else [] if is_command else [sys.executable]
    exit_like(profile_command([*interpreter, *command], out, max_steps, max_seconds, swap_loader))
