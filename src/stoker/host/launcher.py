"""This process's rank, as torchrun, Slurm, Open MPI or `torch.distributed` set it."""

import os
import re
import sys

# Rank and world size. SLURM_STEP_NUM_TASKS exists only under srun; SLURM_NTASKS is also set in the
# batch script itself, where one process would then take a fraction of the data.
_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def launched_rank() -> tuple[int, int]:
    """(rank, world size); (0, 1) for a process that no launcher started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, world_size in _VARIABLES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(world_size, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[world_size])
    return 0, 1


def ranks_on_host() -> int:
    """How many ranks of this job share this machine."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"):
        # Slurm writes "8(x2),4"; the first number is the largest.
        if count := re.match(r"\d+", os.environ.get(name, "")):
            return max(1, int(count[0]))
    return 1


def local_rank() -> int:
    """This rank's number among those on its machine."""
    names = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 0)
