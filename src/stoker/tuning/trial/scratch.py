"""The trials' scratch folder, and a process that clears up however `stoker tune` ends."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Self


class Scratch:
    """Once the `with` block or this process has ended, the groups that were added are killed and the folder removed."""

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="stoker-")).resolve()
        reading, self._writing = os.pipe()
        self._janitor = os.fork()
        if not self._janitor:
            try:
                os.setsid()
                for descriptor in (0, 1, 2, self._writing):
                    os.close(descriptor)
                self._clear_up(reading)
            finally:
                os._exit(0)
        os.close(reading)
        return self

    def _clear_up(self, pipe: int) -> None:
        groups: set[int] = set()
        with open(pipe) as lines:
            for line in lines:
                groups ^= {int(line)}
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        time.sleep(0.1 * bool(groups))
        remove_tree(self.folder)

    def add_group(self, group: int) -> None:
        os.write(self._writing, b"%d\n" % group)

    forget_group = add_group  # a second mention takes it off the list

    def __exit__(self, *_: object) -> None:
        os.close(self._writing)
        os.waitpid(self._janitor, 0)


def remove_tree(folder: Path) -> None:
    """Remove a scratch folder. An overlay leaves a folder there that even its owner may not open."""
    for locked in [*folder.glob("work/work"), *folder.glob("*/work/work")]:
        with contextlib.suppress(OSError):
            locked.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
