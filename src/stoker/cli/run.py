"""`stoker run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from stoker.cli.script import Command, IsModule, command_line, is_isolated
from stoker.errors import warn


def run(
    command: Command,
    module: IsModule = False,
    tuned: Annotated[
        Path | None, Option(metavar="RUN", help="Apply the levers that `stoker tune` kept there, and nothing else.")
    ] = None,
) -> None:
    """Run a script unchanged and unprofiled, with Stoker's DataLoader in place of torch's, or with tuned levers."""
    from stoker.probe.config import environment_for_swap
    from stoker.tools.launch import become

    command = command_line("run", command, module)
    if option := is_isolated(command):
        outcome = "keeps torch's DataLoader" if tuned is None else "runs without its levers"
        warn(f"With python {option}, the script {outcome}. Leave out -E, -I and -S.")
    if tuned is None:
        become(command, {**os.environ, **environment_for_swap(os.environ)})
    else:
        from stoker.tuning.lever import environment_with
        from stoker.tuning.result import changes_of, kept_levers

        settings = kept_levers(tuned, command)
        changes = ascii("; ".join(changes_of(settings)))[1:-1] or "no lever, since none was kept"
        print(f"stoker: running with {changes}.", file=sys.stderr, flush=True)
        become(command, environment_with(settings, os.environ) if settings else os.environ)
