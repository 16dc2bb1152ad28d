import math
import os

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
        (64, math.inf, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4,2", "SLURM_NODEID": "1"}, 8),
        (64, math.inf, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4,2", "SLURM_NODEID": "2"}, 16),
        (64, math.inf, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
    ],
)
def test_cores_are_shared_between_the_ranks_of_a_node(monkeypatch, allowed, quota, variables, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(cores, "cgroup_quota", lambda *_: quota)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.usable_cores() == expected
