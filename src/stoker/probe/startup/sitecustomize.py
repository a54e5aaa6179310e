"""Starts Stoker's probe and levers in each Python process of a run, then the `sitecustomize` that it hides.

This runs on whichever interpreter the command starts, with or without Stoker installed.
"""

import os
import sys


def _start() -> None:
    import importlib.util

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    profiles, swaps = "STOKER_PROBE" in os.environ, "STOKER_SWAP_LOADER" in os.environ
    has_levers, is_trial = "STOKER_LEVERS" in os.environ, "STOKER_TRIAL" in os.environ
    try:
        if profiles or swaps or has_levers:
            if sys.version_info < (3, 11):  # noqa: UP036
                raise RuntimeError("it needs Python 3.11 or later")
            package = os.path.dirname(os.path.dirname(here))
            spec = importlib.util.spec_from_file_location("stoker", os.path.join(package, "__init__.py"))
            assert spec is not None and spec.loader is not None  # noqa: PT018
            sys.modules["stoker"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        if swaps:
            importlib.import_module("stoker.probe.swap").start()
        if has_levers:
            importlib.import_module("stoker.tuning.lever").start()
        if profiles:
            importlib.import_module("stoker.probe.session").start_from_environment()
        if is_trial:
            importlib.import_module("stoker.tuning.trial.inside").start()
    except Exception as error:
        outcome = "is not profiled" if profiles else "runs without levers" if has_levers else "keeps torch's DataLoader"
        sys.stderr.write(f"stoker: process {os.getpid()} {outcome}: {error}\n")
        if is_trial:  # nothing would stop it before it saves
            os._exit(1)
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = ours  # the import system expects to find something there
    else:
        importlib.import_module("sitecustomize")


_start()
