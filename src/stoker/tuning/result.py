"""`tune.json`: what a search found, and the levers that `stoker run --tuned` applies."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import DataError, MissingError, warn
from stoker.host.cores import available_cores
from stoker.record.run_folder import TUNING, subject_of
from stoker.tuning.lever import Settings, lever, lever_names

if TYPE_CHECKING:
    from stoker.tuning.search import Measurement, Search

VERSION = 1


def changes_of(settings: Settings) -> list[str]:
    return [lever(name).describe(value) for name, value in settings.items()]


def result_of(search: "Search") -> dict[str, Any]:
    """Return the contents of `tune.json`."""
    chosen, first = search.chosen, search.first
    settings = chosen.settings if chosen else {}
    return {
        "version": VERSION,
        "trials": [trial_of(search, each) for each in search.measurements],
        "speedup": round(chosen.gain, 3) if chosen else 1.0,
        "levers": settings,
        "edits": [
            _edit(search, *edit) for name in settings for edit in lever(name).edits(settings[name], search.evidence)
        ],
        "skipped": search.skipped,
        "stopped_by": search.stopped_by,
        "command": search.launcher.command,
        "cores": available_cores(),
        "starts": search.launcher.started,
        "in_turns": search.in_turns,
        "steps": search.evidence.track.steps,
        "total_steps": search.evidence.total_steps,
        "startup_s": round(first.startup_s, 2),
        "first_save": first.first_save,
        "first_error": first.error,
    }


def trial_of(search: "Search", measurement: "Measurement") -> dict[str, Any]:
    """Return one of its `trials`."""
    speedup, one_off_s = measurement.speedup, measurement.one_off_s and measurement.first_one_off_s
    updates = measurement.updates_to_repay(one_off_s) if one_off_s else None
    return {
        "changes": changes_of(measurement.settings),
        "speedup": speedup and round(speedup.value, 3),
        "interval": speedup and [round(speedup.low, 3), round(speedup.high, 3)],
        "pairs": len(measurement.pairs),
        "results": measurement.results,
        "changes_results": measurement.results in ("changed", "not finite"),
        "one_off_s": round(one_off_s, 1),
        "break_even_step": updates and math.ceil(updates / search.updates_per_step),
        "kept": measurement.kept,
        "chosen": measurement is search.chosen,
        "objection": search.objection_to(measurement),
        "problem": measurement.problem,
        "log": measurement.log,
    }


def _edit(search: "Search", text: str, location: Any) -> dict[str, Any]:
    from stoker.report.json_report import location_of

    return {"text": text, "location": location and location_of(search.evidence.track.run, location)}


def kept_levers(folder: Path, command: list[str]) -> Settings:
    """Return the levers that a search kept. Warns if it was for another script, or on other cores."""
    path = folder / TUNING
    try:
        result = json.loads(path.read_bytes())
        if result["version"] > VERSION:
            raise DataError(f"{path} is of version {result['version']}, which needs a newer Stoker. Upgrade it.")
        settings = dict(result["levers"])
        if unknown := set(settings) - set(lever_names()):
            raise DataError(f"{path} names the lever {min(unknown)!r}, which this Stoker lacks. Upgrade it.")
        changes_of(settings)
        tuned, cores = _script_of(result["command"]), result["cores"]
    except (FileNotFoundError, NotADirectoryError):
        raise MissingError(f"{path} does not exist. --tuned takes the folder that `stoker tune` wrote.") from None
    except DataError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} cannot be read ({error!r}). Run `stoker tune` again.") from error
    if settings and tuned != _script_of(command):
        warn(f"These levers were measured on {tuned}, not on {_script_of(command)}.")
    if settings and cores != available_cores():
        warn(f"These levers were measured on {cores} cores, and there are {available_cores()} here. Tune again.")
    return settings


def _script_of(command: list[str]) -> str:
    return os.path.basename(subject_of(command))
