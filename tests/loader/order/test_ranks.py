"""Real processes under torchrun, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import shardkit as sk
from shardkit.storage.local import LocalFolder
from tests.loader import internals
from tests.loader.conftest import COUNT, names
from tests.loader.test_webloader import make


def torchrun(ranks, script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, script, *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_three_ranks_serve_each_sample_once_in_step(shards, tmp_path):
    torchrun(3, Path(__file__).with_name("rank_script.py"), shards, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    for epoch in range(2):
        served = [name for rank in ranks for batch in rank["epochs"][epoch] for name in batch]
        assert len(served) == len(set(served)) == COUNT
        assert all(
            len(rank["epochs"][epoch]) == rank["length"] == 6 and all(rank["epochs"][epoch]) for rank in ranks
        )
    assert ranks[0]["states"] == ranks[1]["states"] == ranks[2]["states"]
    alone = sk.compute_stats(shards, num_workers=0)
    assert all(rank["stats"] == [alone.count, alone.mean, alone.std] for rank in ranks)


@pytest.mark.parametrize(
    ("variables", "length"),
    [
        ({"RANK": "1", "WORLD_SIZE": "4"}, 2),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, 4),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, 8),
    ],
)
def test_the_launchers_variables_are_read_when_needed_and_arguments_win(
    shards, monkeypatch, variables, length
):
    loader = make(shards)
    assert len(loader) == 8
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert len(loader) == len(list(loader)) == length and len(make(shards, world_size=1)) == 8


def test_unshuffled_evaluation_may_have_unequal_counts(shards):
    loaders = [make(shards, 1, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
    with pytest.warns(match="unequal"):
        ranks = [list(loader) for loader in loaders]
    assert [len(batches) for batches in ranks] == [len(loader) for loader in loaders] == [30, 31]
    assert names(ranks[0] + ranks[1]) == names(make(shards, shuffle=False))


def test_all_ranks_together_read_each_byte_once(shards, monkeypatch):
    read_into, read = LocalFolder.read_into, []
    monkeypatch.setattr(LocalFolder, "read_into", lambda *a: (read.append(len(a[3])), read_into(*a)))
    internals.read_one_epoch_only(monkeypatch)
    for rank in range(5):
        list(make(shards, 4, rank=rank, world_size=5))
    stored = sum(shard.stat().st_size for shard in shards.glob("*.tar"))
    assert 0.8 * stored < sum(read) <= 1.05 * stored
