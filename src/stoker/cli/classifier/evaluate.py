"""`stoker evaluate`."""

import json
from typing import Annotated

from typer import Argument, Option

from stoker.cli.options import AsJson, BatchSize, Device, Flags, OnError, OwnModel, RunFolder, with_data_flags


@with_data_flags("columns", "tags")
def evaluate(
    run: RunFolder,
    data: Annotated[list[str], Argument(metavar="DATA...", help="Labelled data, in any form that stoker train reads.")],
    split: Annotated[
        str | None, Option(metavar="NAME", help="Default: the test split, else the val split, else all there is.")
    ] = None,
    model: OwnModel = None,
    device: Device = None,
    batch_size: BatchSize = 64,
    on_error: OnError = "raise",
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Measure a trained model's loss and accuracy, with its own preprocessing."""
    from stoker.classifier.inference import Classifier
    from stoker.report.terminal import visible

    result = Classifier(run, model, device, batch_size, flags).evaluate(data, split, on_error == "skip")
    if as_json:
        print(json.dumps(result, indent=2))
        return
    of = f" of the {result['split']} split" if result["split"] else ""
    print(f"{result['samples']:,} samples{of}  loss {result['loss']:.4f}  accuracy {result['accuracy']:.4f}\n")
    print("accuracy  samples  class")
    for row in sorted(result["classes"], key=lambda row: row["accuracy"])[:50]:
        print(f"{row['accuracy']:8.4f} {row['samples']:8,}  {visible(row['class'])}")
    if len(result["classes"]) > 50:
        print("These are the 50 weakest classes; --json gives all.")
