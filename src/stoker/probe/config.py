"""How a launcher tells the processes of a run to start the probe."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

VARIABLE, _SWAP_VARIABLE = "STOKER_PROBE", "STOKER_SWAP_LOADER"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class ProbeConfig(NamedTuple):
    """What the launcher tells each process, through the environment."""

    run: str
    began: float  # Unix time
    max_steps: int | None = None
    max_seconds: float | None = None
    swap_loader: bool = False


def environment_for(config: ProbeConfig, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that make every Python process start the probe."""
    return {VARIABLE: json.dumps(config), "PYTHONPATH": with_startup_folder(environment)}


def environment_for_swap(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make every Python process use Stoker's DataLoader, without a probe."""
    return {_SWAP_VARIABLE: "1", "PYTHONPATH": with_startup_folder(environment)}


def has_startup_folder(environment: Mapping[str, str]) -> bool:
    return _STARTUP_FOLDER in environment.get("PYTHONPATH", "").split(os.pathsep)


def with_startup_folder(environment: Mapping[str, str]) -> str:
    """Return the `PYTHONPATH` by which every Python process runs our `sitecustomize`."""
    others = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each != _STARTUP_FOLDER]
    return os.pathsep.join(filter(None, [_STARTUP_FOLDER, os.pathsep.join(others)]))
