"""Options that the commands which use a trained model share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder of stoker train, or its model.pt.")]
OwnModel = Annotated[
    str | None, Option("--model", metavar="MODULE:CALLABLE", help="For a model of your own, which no file may choose.")
]
Device = Annotated[str | None, Option(metavar="NAME", help="Default: cuda, else mps, else cpu.")]
BatchSize = Annotated[int, Option(min=1, help="Samples in one pass of the model.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
