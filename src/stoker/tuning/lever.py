"""What a lever is, and how levers reach a script's processes.

Those processes import this module and the levers, so both import only the standard library at the top.
"""

import json
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.probe.config import with_startup_folder
from stoker.probe.patching import Patches

if TYPE_CHECKING:
    from stoker.diagnose.findings import Location
    from stoker.tuning.evidence import Evidence

VARIABLE = "STOKER_LEVERS"
_PACKAGE = "stoker.tuning.levers"

Settings = dict[str, Any]  # a JSON value for each lever that is used, by its module's name


@dataclass
class Proposal:
    """A value to try. `share` is the part of the loop that it could speed up; the largest is tried first."""

    value: Any
    share: float
    along_with: Settings = field(default_factory=dict)
    repeats_losses: bool = False  # it changes results unless its losses are exactly those of the proposal before


class Skip(Exception):
    """Raised by `propose` if the lever could be used, but the evidence speaks against it. The message says why."""


class Edit(NamedTuple):
    """How to make a change by hand, and where. Code is between backticks."""

    text: str
    location: "Location | None" = None


class Lever:
    """One way to speed a script up. Each module in `levers/` has a subclass's instance, called `LEVER`."""

    changes_results = False  # if so, it is tried only on request
    changes_draws = False
    works_ahead = False  # of the loop, so that its first steps use what was made in the warm-up
    rounding = 1e-4  # by how much the first loss may differ, as a share
    setup_s = 0.0  # for how long it may hold up the first steps
    if_it_crashes = ""  # the usual remedy

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        """Yield the values that the profile supports. After one that fails, the rest are not tried."""
        raise NotImplementedError

    def describe(self, value: Any) -> str:
        """Return the change in a few words."""
        raise NotImplementedError

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        """Return the changes to the script that have the same effect."""
        raise NotImplementedError

    def environment(self, value: Any) -> dict[str, str]:
        """Return the variables to start the script with."""
        return {}

    def apply(self, value: Any, patches: Patches) -> None:
        """Make the change in one of the script's processes, before the script's first line."""


def lever_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(import_module(_PACKAGE).__path__))


def lever(name: str) -> Lever:
    found: Lever = import_module(f"{_PACKAGE}.{name}").LEVER
    return found


def environment_with(settings: Settings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Python process uses these levers."""
    result = {**environment, VARIABLE: json.dumps(settings), "PYTHONPATH": with_startup_folder(environment)}
    for name, value in settings.items():
        result |= lever(name).environment(value)
    return result


def start() -> None:
    """Apply the levers that the environment names to this process."""
    patches = Patches(_report)
    for name, value in json.loads(os.environ[VARIABLE]).items():
        lever(name).apply(value, patches)


def _report(error: Exception) -> None:
    print(f"stoker: process {os.getpid()} runs without a lever: {type(error).__name__}: {error}", file=sys.stderr)
