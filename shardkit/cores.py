"""How many cores this process may really use."""

import contextlib
import math
import os
import re
from pathlib import Path

# What launchers call the number of ranks on this node: torchrun, Slurm, Open MPI, MPICH.
_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


def usable_cores(ranks_on_node: int | None = None) -> int:
    """This process's share of the cores, given its affinity, its cgroup's quota and the ranks beside it."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = ranks_on_node or launcher_ranks_on_node() or 1
    quota = cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    shared = min(allowed, quota)
    if allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ and launcher_ranks_on_node():
        return max(1, int(shared))  # Slurm and MPI bind each rank to cores of its own.
    return max(1, int(shared // ranks))


def launcher_ranks_on_node() -> int | None:
    for name in _RANKS_ON_NODE:
        # Slurm lists every node's, as in "8(x2),4".
        if groups := re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, "")):
            counts = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
            node = os.environ.get("SLURM_NODEID", "")
            return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else counts[0]
    return None


def cgroup_quota(membership: Path, root: Path) -> float:
    """The tightest CPU quota, in whole cores, of this process's cgroups and their parents."""
    quota = math.inf
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return quota
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # No file, or "max".
                text = " ".join((root / controllers / folder / file).read_text() for file in files)
                time, period = map(int, text.split())
                if time > 0:
                    quota = min(quota, math.ceil(time / period))
    return quota
