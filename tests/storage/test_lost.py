"""Skipping passes over a lost file, and never over a lost mount or a failing store."""

import builtins
import errno
import os
import shutil

import pytest

import shardkit as sk
from shardkit.writer import write as writer
from tests.shards.tars import labelled, pack, picture, write
from tools.servers.web_server import WebServer, files

pytestmark = pytest.mark.filterwarnings("ignore::shardkit.errors.ShardkitWarning")


@pytest.fixture(params=["shards", "tars", "one tar"])
def data(request, tmp_path):
    """A folder, and what to put after its path or URL."""
    if request.param == "shards":
        return write(tmp_path / "mount"), ""
    for number in range(3):
        pack(tmp_path / f"mount/t-{number}.tar", labelled(range(4 * number, 4 * number + 4)))
    return tmp_path / "mount", "/t-{0..2}.tar" if request.param == "tars" else "/t-0.tar"


def skipping(data):
    return sk.WebLoader(data, 4, num_workers=0, on_error="skip")


def unmount(folder, how="emptied"):
    shutil.rmtree(folder)
    if how == "emptied":
        folder.mkdir()


@pytest.mark.parametrize("how", ["vanished", "emptied"])
def test_a_lost_mount_is_an_error(data, how):
    with (
        skipping(f"{data[0]}{data[1]}") as loader,
        pytest.raises(sk.ShardkitError, match="no longer mounted"),
    ):
        unmount(data[0], how)
        list(loader)


def test_so_is_one_behind_links(data, tmp_path):
    (tmp_path / "links").mkdir()
    for path in data[0].iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    with skipping(f"{tmp_path}/links{data[1]}") as loader, pytest.raises(sk.ShardkitError, match="mounted"):
        unmount(data[0])
        list(loader)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_failing_disk_is_an_error(data, monkeypatch, code):
    def failing(path, *args, real=open, **options):
        if str(path).endswith(".tar"):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    with skipping(f"{data[0]}{data[1]}") as loader, pytest.raises(sk.ShardkitError, match=os.strerror(code)):
        monkeypatch.setattr(builtins, "open", failing)
        list(loader)


@pytest.mark.parametrize("kind", ["s3", "web"])
def test_a_store_that_answers_404_to_everything_is_an_error(data, s3_server, bucket, proxy, clock, kind):
    with WebServer(files(data[0])) as web:
        url = s3_server.upload(data[0], bucket) if kind == "s3" else web.endpoint
        with skipping(url + data[1]) as loader, pytest.raises(sk.ShardkitError, match="server is failing"):
            proxy.fault = web.respond = lambda request: (404, {}, b"")
            list(loader)


@pytest.mark.parametrize("data", ["shards", "tars"], indirect=True)
@pytest.mark.parametrize("kind", ["local", "web"])
def test_one_lost_file_is_still_skipped(data, clock, kind):
    with (
        WebServer(files(data[0])) as web,
        skipping(f"{web.endpoint if kind == 'web' else data[0]}{data[1]}") as loader,
    ):
        lost = sorted(data[0].glob("*.tar"))[1]
        total, held = len(sk.Dataset(f"{data[0]}{data[1]}")), len(sk.Dataset(lost))
        lost.unlink()
        assert sum(len(batch["label"]) for batch in loader) == total - held


@pytest.mark.parametrize("how", ["vanished", "emptied"])
def test_statistics_of_images_do_not_skip_a_lost_mount(photos, monkeypatch, how):
    from shardkit.stats.fold import StatsJob

    fold = StatsJob.fold
    monkeypatch.setattr(StatsJob, "fold", lambda *args: unmount(photos, how) or fold(*args))
    with pytest.raises(sk.ShardkitError, match="no longer mounted"):
        sk.compute_stats(photos, on_error="skip", num_workers=0)


def test_a_write_does_not_skip_a_lost_mount(photos, dest, monkeypatch):
    plan = writer.plan_job
    monkeypatch.setattr(writer, "plan_job", lambda *args: unmount(photos) or plan(*args))
    with pytest.raises(sk.ShardkitError, match="no longer mounted"):
        sk.write(photos, dest, on_error="skip")
    assert not dest.exists()


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_write_does_not_skip_a_failing_disk(dest, code):
    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise OSError(code, os.strerror(code))
            return {"image": picture(index)}

    with pytest.raises(sk.ShardkitError, match=f"{os.strerror(code)}.*nothing is skipped"):
        sk.write(Rows(), dest, on_error="skip")
