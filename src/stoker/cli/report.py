"""`stoker report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument


def report(run: Annotated[Path, Argument(metavar="RUN", help="The folder of a finished, live or killed run.")]) -> None:
    """Rebuild a run's reports from its record, and print the summary."""
    from stoker.report import files

    files.report(run, sys.stdout)
