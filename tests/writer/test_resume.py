"""Writes that are cut short, and what the next one makes of them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import shardkit as sk
from shardkit.storage.local import LocalFolder
from tests.writer.samples import contents, encoded, make_photos, picture, stored

SMALL = {"shard_size": "20kB"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@contextlib.contextmanager
def midway(action):
    """Call `action` in the writing thread, when two shards are finished and the third is about to begin."""
    create, actions = LocalFolder.create, [action]

    def create_after_action(folder, name):
        if name == "shard-000002.tar" and actions:
            while not (folder.path / "shard-000001.tar").exists():
                time.sleep(0.001)
            actions.pop()()
        return create(folder, name)

    with mock.patch.object(LocalFolder, "create", create_after_action):
        yield
    assert not actions


def press_ctrl_c():
    raise KeyboardInterrupt


def begin(source, dest, **options):
    with pytest.raises(KeyboardInterrupt), midway(press_ctrl_c):
        sk.write(source, dest, shard_size=1, **options)
    assert not (dest / "shardkit.json").exists()


def unbroken(source, tmp_path, **options):
    sk.write(source, tmp_path / "unbroken", **options)
    return contents(tmp_path / "unbroken")


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos", 40)


@posix
def test_a_killed_write_continues_to_the_bytes_of_an_unbroken_one(photos, dest, tmp_path):
    script = """
import os, signal, sys
import shardkit
replace = os.replace
def replace_or_die(partial, final):
    if str(final).endswith("shard-000003.tar"):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(partial, final)
os.replace = replace_or_die
shardkit.write(*sys.argv[1:], shard_size="20kB")
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-c", script, photos, dest], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert list(dest.glob(".*.partial"))
    assert not (dest / "shardkit.json").exists()
    finished = {path: path.stat().st_ino for path in dest.glob("*.tar")}
    for path in finished:
        with tarfile.open(path) as tar:
            assert tar.getnames()
    assert sk.write(photos, dest, **SMALL).continued == len(finished) == 3
    assert all(path.stat().st_ino == inode for path, inode in finished.items())
    assert contents(dest) == unbroken(photos, tmp_path, **SMALL)


def test_a_write_can_die_after_any_step_even_while_it_overwrites(tmp_path, dest, monkeypatch):
    photos = make_photos(tmp_path / "photos", 9)
    options = {"split": {"val": 0.34}, "overwrite": True, "workers": 0, "shard_size": "18kB"}
    sk.write(photos, dest, resize=20, **SMALL)
    old, states = contents(dest), [{}]

    def watched(step):
        def take(*args, **options):
            step(*args, **options)
            if (now := contents(dest)) != states[-1]:
                states.append(now)

        return take

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(LocalFolder, "remove", watched(LocalFolder.remove))
        patch.setattr("shardkit.writer.packer.ThreadPoolExecutor", lambda *_: _Waiting(1))
        sk.write(photos, dest, **options)
    wanted = contents(dest)
    assert len(states) > 25
    for state in states[1:-1]:
        for folder in ("", "train/", "val/"):
            if f"{folder}shardkit.json" in state:  # What looks whole is whole.
                whole = wanted if folder else old
                assert all(
                    state.get(n) == data for n, data in whole.items() if n.startswith(folder or "shard")
                )
        shutil.rmtree(dest)
        for name, data in state.items():
            (dest / name).parent.mkdir(parents=True, exist_ok=True)
            (dest / name).write_bytes(data)
        sk.write(photos, dest, **options)
        assert contents(dest) == wanted


class _Waiting(ThreadPoolExecutor):
    """Holds the writer still while a shard is finished, so that each snapshot is of one moment."""

    def submit(self, *args):
        future = super().submit(*args)
        future.exception()
        return future


@posix
def test_a_full_disk_is_a_plain_error_and_the_write_continues_later(photos, dest, tmp_path):
    (photos / "cat" / "large.png").write_bytes(encoded(picture(0, 500, 500), "PNG"))
    script = """
import resource, sys
from shardkit.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
sys.exit(main(["write", *sys.argv[1:], "--shard-size", "20kB"]))
"""
    result = subprocess.run([sys.executable, "-c", script, photos, dest], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Cannot write" in result.stderr
    assert "the same command continues" in result.stderr
    assert "Traceback" not in result.stderr
    assert not [*dest.glob("shardkit.json"), *dest.glob(".*")]
    assert sk.write(photos, dest, **SMALL).continued
    assert contents(dest) == unbroken(photos, tmp_path, **SMALL)


@pytest.mark.parametrize("change", [{"resize": 20}, {"seed": 1}, {"encoding": "png"}], ids=str)
def test_a_changed_option_is_named_and_replaces_nothing(photos, dest, tmp_path, change):
    begin(photos, dest)
    before = contents(dest)
    with pytest.raises(sk.ShardkitError, match=f"different write.*{next(iter(change))} was"):
        sk.write(photos, dest, shard_size=1, **change)
    assert contents(dest) == before
    sk.write(photos, dest, overwrite=True, **change)
    assert contents(dest) == unbroken(photos, tmp_path, **change)


@pytest.mark.parametrize("change", ["added", "removed", "moved", "edited in secret"])
def test_a_changed_source_is_noticed(photos, dest, change):
    begin(photos, dest)
    path = photos / "cat" / "000.jpg"
    if change == "added":
        shutil.copy(path, photos / "cat" / "new.jpg")
    elif change == "removed":
        path.unlink()
    elif change == "moved":
        path.rename(photos / "dog" / "000.jpg")
    else:
        status = path.stat()
        path.write_bytes(path.read_bytes().replace(b"JFIF", b"jfif"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(sk.ShardkitError, match=r"different write.*the source"):
        sk.write(photos, dest, shard_size=1)


def test_a_python_source_continues_only_with_the_same_pixels_and_values(dest, tmp_path):
    def rows(last_seed=39, last_value=39):
        for seed, value in [*((n, n) for n in range(39)), (last_seed, last_value)]:
            yield {"image": picture(seed, 8, 8), "value": value}

    begin(rows(), dest)
    for changed in (rows(last_seed=0), rows(last_value=0)):
        with pytest.raises(sk.ShardkitError, match="different write"):
            sk.write(changed, dest, shard_size=1)
    assert sk.write(rows(), dest, shard_size=1).continued
    assert contents(dest) == unbroken(rows(), tmp_path, shard_size=1)


def test_a_claim_that_was_cut_short_holds_nothing(photos, dest, tmp_path):
    dest.mkdir()
    (dest / "shardkit.job").touch()
    sk.write(photos, dest)
    assert contents(dest) == unbroken(photos, tmp_path)


def test_a_finished_shard_that_was_cut_since_is_written_again(photos, dest, tmp_path):
    begin(photos, dest)
    os.truncate(dest / "shard-000000.tar", 1000)
    assert sk.write(photos, dest, shard_size=1).continued == 0
    assert contents(dest) == unbroken(photos, tmp_path, shard_size=1)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skip_continues_a_write_that_a_bad_image_stopped(photos, dest, tmp_path):
    sk.write(photos, tmp_path / "good")
    order = [sample["filename"] for sample in stored(tmp_path / "good")]
    for name in (order[20], order[-1]):
        (photos / name).write_bytes(b"broken")
    with pytest.raises(sk.ShardkitError, match="finished shards are kept"):
        sk.write(photos, dest, **SMALL)
    summary = sk.write(photos, dest, on_error="skip", **SMALL)
    assert (summary.samples, len(summary.skipped)) == (38, 2)
    assert summary.continued
    assert contents(dest) == unbroken(photos, tmp_path, on_error="skip", **SMALL)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_what_an_earlier_run_skipped_is_not_forgotten(photos, dest, tmp_path):
    sk.write(photos, tmp_path / "good")
    first = stored(tmp_path / "good")[0]["filename"]
    (photos / first).write_bytes(b"broken")
    begin(photos, dest, on_error="skip")
    with pytest.raises(sk.ShardkitError, match=first):
        sk.write(photos, dest, shard_size=1)
    (problem,) = sk.write(photos, dest, shard_size=1, on_error="skip").skipped
    assert problem.where.endswith(first)


def test_a_file_that_goes_during_the_write_is_never_skipped(photos, dest):
    with midway(lambda: shutil.rmtree(photos)), pytest.raises(sk.ShardkitError, match="must stay as it is"):
        sk.write(photos, dest, workers=0, shard_size=1, on_error="skip")


def test_a_second_job_is_refused_while_the_first_runs(photos, dest, tmp_path):
    def second():
        with pytest.raises(sk.ShardkitError, match="different write"):
            sk.write(photos, dest, resize=20)

    with midway(second):
        sk.write(photos, dest, shard_size=1)
    assert contents(dest) == unbroken(photos, tmp_path, shard_size=1)


def test_a_write_that_is_overwritten_while_it_runs_stops_and_spoils_nothing(photos, dest, tmp_path):
    def second():
        sk.write(photos, dest, resize=20, overwrite=True)

    with (
        midway(second),
        pytest.raises(sk.ShardkitError, match="taken over"),
    ):
        sk.write(photos, dest, shard_size=1)
    assert contents(dest) == unbroken(photos, tmp_path, resize=20)
