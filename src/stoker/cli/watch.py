"""`stoker watch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def watch(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder that the run writes to.")],
    wait: Annotated[float, Option(metavar="SECONDS", min=0, help="How long to wait for the run to begin.")] = 20,
) -> None:
    """Show a run's rate, phases, ranks and findings while it goes, and say where it hangs."""
    from stoker.tools import watch as tool

    tool.watch(run, wait)
