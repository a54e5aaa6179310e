"""Stoker keeps training fed: it finds what a run is waiting for, and removes the wait.

The public interface is what `__all__` lists here and in `stoker.vision`, `text`, `torch`, `keras` and `train`.
Names are imported on first use, so `import stoker` loads neither NumPy nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker import text, vision
    from stoker.data.cluster.factory import Ray
    from stoker.data.dataset import Dataset, concat, mix, source
    from stoker.data.loader import Loader
    from stoker.errors import StokerError, StokerWarning
    from stoker.probe.session import step
    from stoker.sources.opening import open
    from stoker.sources.records.parsing import parse
    from stoker.sources.records.pipe import pipe
    from stoker.tools.profiling import profile

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "Loader",
    "Ray",
    "StokerError",
    "StokerWarning",
    "concat",
    "mix",
    "open",
    "parse",
    "pipe",
    "profile",
    "source",
    "step",
    "text",
    "vision",
]

_HOMES = {
    "Dataset": "stoker.data.dataset",
    "Loader": "stoker.data.loader",
    "Ray": "stoker.data.cluster.factory",
    "StokerError": "stoker.errors",
    "StokerWarning": "stoker.errors",
    "concat": "stoker.data.dataset",
    "mix": "stoker.data.dataset",
    "open": "stoker.sources.opening",
    "parse": "stoker.sources.records.parsing",
    "pipe": "stoker.sources.records.pipe",
    "profile": "stoker.tools.profiling",
    "step": "stoker.probe.session",
    "source": "stoker.data.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "keras", "torch", "train"):
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = getattr(import_module(_HOMES[name]), name) if name in _HOMES else import_module(f"stoker.{name}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
