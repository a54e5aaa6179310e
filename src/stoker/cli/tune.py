"""`stoker tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stoker.cli.script import Command, IsModule, command_line, is_isolated
from stoker.errors import UsageError


def tune(
    command: Command,
    module: IsModule = False,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. Default: a new one under runs/.")] = None,
    budget: Annotated[float, Option(min=1, metavar="SECONDS", help="The most time to take.")] = 600,
    lever: Annotated[list[str] | None, Option(metavar="NAME", help="Try only this lever. May be repeated.")] = None,
    change_results: Annotated[
        bool, Option("--change-results", help="Also try and keep levers that change results, such as bfloat16.")
    ] = False,
    steps: Annotated[
        int | None, Option(min=1, help="The steps of a whole run, to judge one-off costs by. Default: an estimate.")
    ] = None,
    writable: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Let trials really write here. May be repeated.")
    ] = None,
) -> None:
    """Try fixes on an unedited script, and keep those that are measured to make it faster."""
    from stoker.tuning.tune import tune as search

    command = command_line("tune", command, module)
    if option := is_isolated(command):
        raise UsageError(f"With python {option}, a trial could not be stopped. Leave out -E, -I and -S.")
    search(command, out, budget, lever or [], change_results, writable or [], steps)
