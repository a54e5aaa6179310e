"""`stoker train`, with the probe running beside it."""

import sys

from stoker.record import run_folder
from stoker.tools.profiling import recording, report_safely
from stoker.train import run
from stoker.train.settings import Settings


def train(settings: Settings, began: float) -> None:
    """`began` is the Unix time from which the run's start-up counts."""
    if settings.out is not None:
        run_folder.check_free(settings.out)
    setup = run.set_up(settings)
    folder = run_folder.create(settings.out, settings.data[0])
    try:
        with recording(folder, began, ["stoker", *sys.argv[1:]]):
            run.train(setup, folder)
    finally:
        if (folder / "model.pt").exists():
            report_safely(folder, to_stdout=True)
        else:  # nothing was learnt, and the same --out should work once the cause is mended
            run_folder.discard(folder)
