"""`stoker predict`."""

import json
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from stoker.cli.options import AsJson, BatchSize, Device, Flags, OwnModel, RunFolder, with_data_flags


@with_data_flags("columns", "label", "tags", "label_pattern")
def predict(
    run: RunFolder,
    files: Annotated[list[str], Argument(metavar="FILES...", help="Images, folders, patterns or files of records.")],
    top: Annotated[int, Option(min=1, help="How many classes to give for each.")] = 1,
    model: OwnModel = None,
    device: Device = None,
    batch_size: BatchSize = 64,
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Print each file with its class and that class's probability, separated by tabs, or as a line of JSON."""
    from stoker.classifier.inference import Classifier
    from stoker.report.terminal import visible

    unreadable = False
    for name, found in Classifier(run, model, device, batch_size, flags).predict(files, top):
        if isinstance(found, str):
            unreadable = True
            print(visible(f"error: {found}"), file=sys.stderr)
        elif as_json:
            ranked = [{"class": label, "probability": round(share, 6)} for label, share in found]
            print(json.dumps({"file": name, **ranked[0], **({"top": ranked} if top > 1 else {})}))
        else:
            print(visible(name), *(f"{visible(label)}\t{share:.4f}" for label, share in found), sep="\t")
    raise Exit(int(unreadable))
