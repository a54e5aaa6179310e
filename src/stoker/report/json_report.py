"""`report.json`."""

from dataclasses import asdict
from pathlib import Path

from stoker.diagnose.summary import Summary
from stoker.host.atomic import write_json

VERSION = 1


def write_report(run: Path, summary: Summary) -> None:
    write_json(run / "report.json", {"version": VERSION, **asdict(summary)})
