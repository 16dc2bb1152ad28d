import math
import os
import subprocess
import sys

import pytest

from shardkit import cores


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 1),
        (
            "4:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cgroup_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.parametrize(
    ("allowed", "quota", "variables", "expected"),
    [
        (64, math.inf, {}, 64),
        (16, 6, {}, 6),
        (64, math.inf, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (8, math.inf, {"LOCAL_WORLD_SIZE": "8"}, 1),
        (8, math.inf, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8),
        (64, math.inf, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
    ],
)
def test_cores_are_shared_between_the_ranks_of_a_node(monkeypatch, allowed, quota, variables, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(cores, "cgroup_quota", lambda *_: quota)
    monkeypatch.setattr(cores, "_processes", dict)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", "MPI_LOCALNRANKS"])
@pytest.mark.parametrize(
    ("firsts", "expected"), [([0, 16, 32, 48], 16), ([0, 0, 0, 0], 4), ([0, 0, 16, 16], 8)]
)
def test_ranks_share_only_the_cores_that_they_have_in_common(monkeypatch, variable, firsts, expected):
    masks = {os.getpid() + rank: set(range(first, first + 16)) for rank, first in enumerate(firsts)}
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: masks[pid or os.getpid()], raising=False)
    monkeypatch.setattr(cores, "cgroup_quota", lambda *_: math.inf)
    monkeypatch.setattr(
        cores, "_processes", lambda: {1: (0, "launcher")} | dict.fromkeys(masks, (1, "python"))
    )
    monkeypatch.setenv(variable, "4")
    assert cores.usable_cores() == expected


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two Linux cores"
)
@pytest.mark.parametrize("bound", [True, False])
def test_real_ranks_see_whether_the_others_have_cores_of_their_own(bound):
    code = "import os, sys; from shardkit import cores; os.sched_setaffinity(0, [int(sys.argv[1])]); "
    code += "print(flush=True); input(); print(cores.ranks_elsewhere(2), flush=True); sys.stdin.read()"
    first, second, *_ = os.sched_getaffinity(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", code, str(first)], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", code, str(second if bound else first)], **pipes) as other,
    ):
        assert one.stdout.readline() == other.stdout.readline() == "\n"
        print(file=one.stdin, flush=True)
        assert one.stdout.readline() == f"{int(bound)}\n"
        print(file=other.stdin, flush=True)
        assert other.stdout.readline() == f"{int(bound)}\n"
