"""How much memory this process may still take, and memory that other processes can be given."""

import os
import tempfile
from pathlib import Path

from stoker.host.cores import control_groups
from stoker.host.launcher import ranks_on_host

_FILES = [("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")]


def spare_memory(root: Path = Path("/")) -> int:
    """This rank's share of the bytes that the machine and the container's limit have left."""
    import psutil

    spare = psutil.virtual_memory().available
    for group in control_groups("memory", root):
        for names in _FILES:
            try:
                limit, used = (int((group / name).read_text()) for name in names)
                stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such file, or "max"
                continue
            # Files that were read count as used, but give way.
            cached = sum(
                int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file")
            )
            spare = min(spare, limit - used + cached)
    return max(0, spare) // ranks_on_host()


def nameless_file() -> int:
    """A descriptor of memory that the kernel frees with its last user. It does not count against /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stoker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
