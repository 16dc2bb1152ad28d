"""Writing on other processes."""

import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest

import shardkit as sk
from shardkit.cli import main
from shardkit.storage.local import LocalFolder
from shardkit.writer import write
from tests.writer.samples import contents, make_photos, picture

OPTIONS = {"resize": 32, "shard_size": "40kB"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def alone(source, tmp_path):
    sk.write(source, tmp_path / "alone", **OPTIONS)
    return contents(tmp_path / "alone")


def test_dask_gives_one_machines_bytes_though_a_worker_is_killed(client, tmp_path, dest, monkeypatch):
    photos = make_photos(tmp_path / "photos", 200)
    create, victims = LocalFolder.create, [min(client.run(os.getpid).values())]

    def create_and_kill(folder, name):
        if name == "shard-000000.tar" and victims:
            os.kill(victims.pop(), signal.SIGKILL)
        return create(folder, name)

    monkeypatch.setattr(LocalFolder, "create", create_and_kill)
    sk.write(photos, dest, executor=client, **OPTIONS)
    assert not victims
    assert contents(dest) == alone(photos, tmp_path)


def test_the_command_takes_a_schedulers_address(client, photos, dest, tmp_path, capsys):
    address = client.scheduler.address
    flags = ["--resize", "32", "--shard-size", "40kB", "--dask", address, "--json"]
    assert main(["write", str(photos), str(dest), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 24
    assert contents(dest) == alone(photos, tmp_path)


def test_python_objects_reach_the_cluster(client, dest, tmp_path):
    rows = [{"image": picture(n), "mask": picture(n).convert("L"), "label": n % 2} for n in range(20)]
    sk.write(rows, dest, executor=client, **OPTIONS)
    assert contents(dest) == alone(rows, tmp_path)


def test_a_bad_image_on_a_worker_is_named(client, photos, dest):
    (photos / "cat" / "bad.jpg").write_bytes(b"?")
    with pytest.raises(sk.ShardkitError, match=r"bad\.jpg"):
        sk.write(photos, dest, executor=client)


def test_workers_with_other_encoders_are_refused(client, photos, dest, monkeypatch):
    monkeypatch.setattr(write, "encoders", lambda: "Pillow 1.0")
    with pytest.raises(sk.ShardkitError, match=r"Pillow 1\.0.*same versions"):
        sk.write(photos, dest, executor=client)


def test_a_process_pool_works_and_a_broken_one_is_a_plain_error(photos, dest, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sk.write(photos, dest, executor=pool, **OPTIONS)
        assert pool.submit(os._exit, 1).exception()
        with pytest.raises(sk.ShardkitError, match="lost a task"):
            sk.write(photos, tmp_path / "broken", executor=pool)
    assert contents(dest) == alone(photos, tmp_path)
