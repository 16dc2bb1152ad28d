"""Finds this process's rank, afresh each time, since a process group may be made after the loader."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardkit.cores import launcher_ranks_on_node
from shardkit.errors import OptionError

SRUN = "srun's variables"
# Slurm's step variables exist only under srun. SLURM_NTASKS is set for a plain batch script too, where
# following it would silently serve a fraction of the data.
_LAUNCHERS = {
    "RANK and WORLD_SIZE": ("RANK", "WORLD_SIZE"),
    "Open MPI's variables": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "PMI_RANK and PMI_SIZE": ("PMI_RANK", "PMI_SIZE"),
    SRUN: ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}


class Rank(NamedTuple):
    rank: int
    ranks: int
    origin: str  # where the two came from, for messages


def find_rank(rank: int | None, world_size: int | None) -> Rank:
    """The arguments, else the process group, else the launcher's variables, else rank 0 of 1."""
    origin = "the arguments"
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = job_rank()
        if found is None and (rank or world_size):
            raise OptionError("No process group or launcher was found, so give both rank and world_size.")
        found = found or Rank(0, 1, "the default")
        origin = found.origin if rank is world_size is None else f"an argument and {found.origin}"
        rank, world_size = found.rank if rank is None else rank, world_size or found.ranks
    if not 0 <= rank < world_size:
        raise OptionError(
            f"rank must be from 0 to {world_size - 1} with world_size={world_size}, not {rank}."
        )
    return Rank(rank, world_size, origin)


def may_be_alone(found: Rank) -> bool:
    """A program in the shell of `srun --pty` has the variables of task 0, though no other task runs it."""
    in_srun = found.origin == SRUN or (found.origin.startswith("PMI") and "SLURM_PROCID" in os.environ)
    return in_srun and found.rank == 0 and found.ranks > 1


def group_rank() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def ranks_on_node() -> int | None:
    """A guess for launchers that do not say, such as Lightning's and mp.spawn: one rank a GPU."""
    found = job_rank()
    if found is None or launcher_ranks_on_node():
        return None
    return min(found.ranks, torch.cuda.device_count() or found.ranks)


def job_rank() -> Rank | None:
    """Lightning's own variables do not count, since its rank 0 has none before the process group exists."""
    if group := group_rank():
        return Rank(*group, "the process group")
    for origin, names in _LAUNCHERS.items():
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return Rank(int(rank), int(size), origin)
    return None
