"""Names and numbers, as the page, the terminal and comparisons all show them."""

import re
from typing import Any

NOT_MEASURED = "not measured"
PHASE_NAMES = {
    "startup": "start-up",
    "input": "waiting for input",
    "worker_start": "starting workers",
    "first_batch": "first batches",
    "gc": "garbage collection",
    "compile": "compiling",
    "checkpoint": "checkpoints",
    "other": "other code",
    "profiler": "Stoker's tracing",
    "fetch": "making batches",
    "thread": "other threads",
}


def visible(text: str) -> str:
    """Return text with its control characters escaped, so that a user's files cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def short_phase(phase: str) -> str:
    """Return a phase's name for the terminal, which is its key in `report.json` wherever that is plain enough."""
    return PHASE_NAMES[phase] if phase == "profiler" else phase


def percent(share: float) -> str:
    """Format a share, never as 0%."""
    return f"{share:.0%}" if share > 0.005 else "<1%"


def quantity(value: float, unit: str) -> str:
    """Format an amount with a decimal prefix, such as "1.25 GB"."""
    power = sum(abs(value) >= 999.5 * 1000**n for n in range(6))
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}"


def distinct_notes(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the notes that do not repeat a finding."""
    found = {finding["name"] for finding in report["findings"]}
    return [note for note in report["notes"] if note["name"] not in found]
