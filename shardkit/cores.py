"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path

# What launchers call the number of ranks on this node: torchrun, Slurm, Open MPI, MPICH.
_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_WRAPPERS = 2  # scripts that may stand between a launcher and its ranks


def usable_cores(ranks_on_node: int | None = None) -> int:
    """This process's share of the cores, given its affinity, its cgroup's quota and the ranks beside it."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = ranks_on_node or launcher_ranks_on_node() or 1
    quota = cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    shared = min(allowed, quota)
    if ranks > 1 and allowed < machine and (apart := ranks_elsewhere(ranks)) is not None:
        return max(1, int(min(allowed / max(ranks - apart, 1), quota / ranks)))
    if allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ and launcher_ranks_on_node():
        return max(1, int(shared))  # With no ranks in sight, trust Slurm and MPI to bind each to its own.
    return max(1, int(shared // ranks))


def ranks_elsewhere(ranks: int) -> int | None:
    """How many of the node's `ranks` are bound to other cores than this process's. None if they cannot be seen.

    Affinity alone cannot tell a rank's own cores from part of a node that all share. So this looks for a family
    of that many processes of one program, made of this one or a wrapper around it, and compares their cores.
    """
    processes = _processes()
    if os.getpid() not in processes:
        return None
    own, pid, counts = os.sched_getaffinity(0), os.getpid(), []
    for _ in range(_WRAPPERS + 1):
        parent, program = processes.get(pid, (0, ""))
        for head in (parent, pid):  # Lightning's rank 0 starts the others itself.
            family = [p for p, (above, name) in processes.items() if name == program and head in (p, above)]
            with contextlib.suppress(OSError):  # One has just ended.
                if len(family) >= ranks:
                    counts.append(sum(own.isdisjoint(os.sched_getaffinity(p)) for p in family))
        if counts:
            return max(counts)
        pid = parent
    return None


def _processes() -> dict[int, tuple[int, str]]:
    """Each process's parent and program, where there is a /proc."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            start, _, rest = (path / "stat").read_text(errors="replace").rpartition(")")
            found[int(path.name)] = int(rest.split()[1]), start.partition("(")[2]
    return found


def launcher_ranks_on_node() -> int | None:
    for name in _RANKS_ON_NODE:
        digits = os.environ.get(name, "").partition("(")[0].partition(",")[0]  # Slurm writes "8(x2),4".
        if digits.isdecimal():
            return int(digits)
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
