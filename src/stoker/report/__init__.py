"""Findings as files and text."""

import sys
from pathlib import Path
from typing import TextIO

from stoker.errors import StokerError


def report_safely(folder: Path, to: TextIO | None = None) -> None:
    """Whatever goes wrong here, the run's own outcome must stand. The import waits, as it would slow a start."""
    try:
        from stoker.report.files import report

        report(folder, to or sys.stderr)
    except StokerError as error:
        print(f"stoker: no report. {error}", file=sys.stderr)
    except Exception as error:
        print(f"stoker: no report ({type(error).__name__}: {error}). Try: stoker report {folder}", file=sys.stderr)
