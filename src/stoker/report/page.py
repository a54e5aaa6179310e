"""Renders `report.html` and the other pages, each as one file that needs no network."""

import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from stoker.diagnose.diagnosis import Diagnosis
from stoker.diagnose.findings import Location, rate, seconds
from stoker.diagnose.run import ProfiledRun
from stoker.report.calls.call_tree import CallTree
from stoker.report.calls.calls_data import calls_data
from stoker.report.charts import learning_charts, parallel_charts, step_charts, system_charts
from stoker.report.model_tables import model_tables
from stoker.report.wording import NOT_MEASURED, PHASE_NAMES, distinct_notes, percent, quantity

_ASSETS = Path(__file__).with_name("assets")
_CONTEXT_LINES, _LONGEST_LINE = 2, 200


def render(template: str, filters: dict[str, Any] | None = None, **values: Any) -> str:
    """Render a template in `assets`, with its values escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= filters or {}
    environment.policies["json.dumps_kwargs"] = {"sort_keys": True, "separators": (",", ":")}
    return environment.get_template(template).render(
        asset=lambda name: (_ASSETS / name).read_text(encoding="utf-8"), **values
    )


def page_of(diagnosis: Diagnosis, report: dict[str, Any], trees: list[CallTree], tuning: dict[str, Any] | None) -> str:
    """Return `report.html` for a diagnosis, its `report.json`, its call trees, and what was tried on the script."""
    run = diagnosis.run
    filters = {
        "seconds": seconds,
        "share": lambda spent: percent(spent / report["wall_s"]),
        "phase": lambda name: PHASE_NAMES.get(name, name),
        "percent": percent,
        "rate": rate,
        "quantity": quantity,
        "split_at_backticks": lambda text: re.split(r"`([^`]+)`", text),
    }
    command = report["command"]
    heading, *lead = re.split(r"(?<=\.) (?=[A-Z])", report["verdict"], maxsplit=1)
    if tuning:
        heading, lead = tuning["verdict"], [f"Before any lever: {report['verdict']}"]
    return render(
        "page.html",
        filters,
        report=report,
        heading=heading,
        tuning=tuning,
        lead="".join(lead),
        notes=distinct_notes(report),
        command=shlex.join([Path(command[0]).name, *command[1:]]) if command else "",
        excerpts=[[_excerpt(run, location) for location in finding.locations] for finding in diagnosis.findings],
        phase_names=PHASE_NAMES,
        not_measured=NOT_MEASURED,
        tables=model_tables(report),
        calls=calls_data(run, trees),
        charts={
            "steps": list(step_charts(run)),
            "parallel": list(parallel_charts(run)),
            "system": list(system_charts(run)),
            "learning": list(learning_charts(run)),
        },
    )


def _excerpt(run: ProfiledRun, location: Location) -> list[tuple[int, str]]:
    """Return the numbered lines around a location, without their common indentation."""
    lines = run.code.file(location.file).lines
    numbers = range(max(1, location.line - _CONTEXT_LINES), min(len(lines), location.line + _CONTEXT_LINES) + 1)
    shown = [(number, lines[number - 1].expandtabs(4).rstrip()) for number in numbers]
    margin = min((len(text) - len(text.lstrip()) for _, text in shown if text), default=0)
    return [(number, text[margin : margin + _LONGEST_LINE]) for number, text in shown if text]
