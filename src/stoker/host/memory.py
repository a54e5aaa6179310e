"""How much memory this process may still take, and memory that other processes can be given."""

import contextlib
import os
import tempfile
from pathlib import Path

from stoker.errors import DataError
from stoker.host.cores import control_groups
from stoker.host.launcher import ranks_on_host

_ALWAYS_TRIED_BYTES = 256 << 20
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


def check_fits(size: int, what: str) -> None:
    """For arrays that a file says it holds, before any of them is read."""
    if size > _ALWAYS_TRIED_BYTES and size > (most := _most_memory()):
        raise DataError(
            f"{what} takes {size:,} bytes, and this process can have {most:,}. Store the data as image files or "
            "records, which are read as they are needed."
        )


def _most_memory() -> int:
    import psutil

    most = spare_memory() * ranks_on_host() + psutil.swap_memory().free
    with contextlib.suppress(ImportError):
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            most = min(most, limit - psutil.Process().memory_info().vms)
    return int(most)


def nameless_file() -> int:
    """A descriptor of memory that the kernel frees with its last user. It does not count against /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stoker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
