"""Runs the probe and the system monitor around a block of code in this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stoker.probe import session
from stoker.probe.config import ProbeConfig, environment_for
from stoker.probe.system import Lookout, SystemMonitor


def _exit_code(error: BaseException) -> int:
    """Return the code with which the process ends if nothing catches this error."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


@contextlib.contextmanager
def recording(folder: Path, began: float, command: list[str], lookout: Lookout | None) -> Iterator[None]:
    """Record the block into `folder`, with any processes that it starts. `began` is the run's Unix start time.

    Without a `lookout`, this process joins a run that another one monitors.
    """
    config = ProbeConfig(str(folder.absolute()), began)
    added = environment_for(config, os.environ)
    if monitor := lookout and SystemMonitor(config, command, lookout):
        monitor.watch(os.getpid())
    else:
        added["STOKER_PROBE_WARNED"] = "1"  # the other may remove the folder of a run that fails at once
    before = {name: os.environ.get(name) for name in added}
    os.environ.update(added)
    session.start(config)
    code = None
    try:
        yield
    except BaseException as error:
        code = _exit_code(error)
        raise
    finally:
        session.stop()
        if monitor:
            monitor.finish(code=code)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
