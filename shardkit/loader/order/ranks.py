"""Finds this process's rank, afresh each time, since a process group may be made after the loader."""

import os

import torch
import torch.distributed as dist

from shardkit.cores import launcher_ranks_on_node
from shardkit.errors import OptionError

# Slurm's step variables exist only under srun. SLURM_NTASKS is set for a plain batch script too, where
# following it would silently serve a fraction of the data.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else the process group, else the launcher's variables, else (0, 1)."""
    if world_size == 1 and rank is None:
        return 0, 1
    if rank is None or world_size is None:
        found = group_rank() or _launcher_rank()
        if found is None and (rank or world_size):
            raise OptionError("No process group or launcher was found, so give both rank and world_size.")
        found = found or (0, 1)
        rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if not 0 <= rank < world_size:
        raise OptionError(
            f"rank must be from 0 to {world_size - 1} with world_size={world_size}, not {rank}."
        )
    return rank, world_size


def group_rank() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def ranks_on_node() -> int | None:
    """A guess for launchers that do not say, such as Lightning's and mp.spawn: one rank a GPU."""
    found = group_rank() or _launcher_rank()
    if found is None or launcher_ranks_on_node():
        return None
    return min(found[1], torch.cuda.device_count() or found[1])


def _launcher_rank() -> tuple[int, int] | None:
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    size, local = os.environ.get("WORLD_SIZE", ""), os.environ.get("LOCAL_RANK", "")
    if size.isdecimal() and local.isdecimal() and os.environ.get("NODE_RANK", "0") == "0":
        return int(local), int(size)  # Lightning sets no RANK.
    return None
