"""Builds a run folder's reports from its record."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jinja2 import UndefinedError

from stoker.diagnose.diagnosis import diagnose
from stoker.errors import DataError, StokerError
from stoker.host.atomic import replacing, write_json
from stoker.record.reader import read_record
from stoker.record.run_folder import TUNING
from stoker.report.calls.call_tree import call_trees_of
from stoker.report.calls.speedscope import speedscope_of
from stoker.report.json_report import as_json
from stoker.report.page import page_of
from stoker.report.terminal import print_summary
from stoker.report.trace import trace_of

UNREADABLE = ArithmeticError, AttributeError, LookupError, TypeError, ValueError, UndefinedError  # of a damaged record


@contextlib.contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except UNREADABLE as error:
        raise DataError(
            f"The record in {folder} is too damaged to report on ({error!r}). Profile the run again."
        ) from error


def _tuning(folder: Path) -> dict[str, Any] | None:
    """Return the wording of what `stoker tune` found, if it made this run."""
    if not (folder / TUNING).exists():
        return None
    from stoker.report.tuning import tuning_text

    return tuning_text(json.loads((folder / TUNING).read_bytes()), folder)


def summary_of(folder: Path) -> dict[str, Any]:
    """Return the contents of `report.json` for the record as it is now, without writing anything."""
    with _naming_damage(folder):
        return as_json(diagnose(read_record(folder)))


def report(folder: Path, to: TextIO) -> None:
    """Write the reports, and print the summary."""
    print_summary(write_reports(folder, to), folder, to)


def write_reports(folder: Path, to: TextIO) -> dict[str, Any]:
    """Write `report.json`, `report.html`, `trace.json` and `speedscope.json`, and return the first's contents."""
    with _naming_damage(folder):
        diagnosis = diagnose(read_record(folder))
        summary = as_json(diagnosis)
        trees = call_trees_of(diagnosis.run)
        texts = {
            "report.html": page_of(diagnosis, summary, trees, _tuning(folder)),
            "speedscope.json": json.dumps(speedscope_of(trees, folder.resolve().name), separators=(",", ":")),
            "trace.json": json.dumps(trace_of(diagnosis.run), separators=(",", ":")),
        }
    try:
        write_json(folder / "report.json", summary)
        for name, text in texts.items():
            with replacing(folder / name) as file:
                file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        print(f"stoker: cannot write the reports in {folder}: {error.strerror}.", file=to)
    return summary
