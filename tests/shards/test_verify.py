import json
import os
import random
import shutil

from shardkit.cli import main
from shardkit.shards.verify import verify
from tests.shards.tars import flip, labelled, pack, picture, write


def test_a_sound_dataset_passes(tmp_path, capsys):
    assert main(["verify", str(write(tmp_path)), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["samples"], report["sound"], report["damage"]) == (True, 40, 40, [])


def test_all_damage_is_listed_from_a_disk_and_from_s3(tmp_path, s3_server, bucket, capsys):
    shards = sorted(write(tmp_path, range(80)).glob("*.tar"))
    flip(shards[0], 1200)
    flip(shards[0], 20_000)
    shards[1].unlink()
    os.truncate(shards[2], 20_000)
    flip(shards[3].with_suffix(".index"), 3)
    flip(shards[4], -1)
    shutil.copy(shards[6], shards[5])
    for place in (str(tmp_path), s3_server.upload(tmp_path, bucket)):
        assert main(["verify", place]) == 1
        out, err = capsys.readouterr()
        about = [[line for line in out.splitlines() if f"shard-00000{n}." in line] for n in range(7)]
        assert [len(lines) for lines in about[:5]] == [2, 1, 1, 1, 1]
        assert about[5]
        assert not about[6]
        assert "key 000000000 (from '" in about[0][0]
        assert "truncated" in about[2][0]
        assert "of 80 samples are sound" in err


def test_no_byte_of_a_shard_or_an_index_goes_unchecked(tmp_path):
    rng = random.Random(0)
    write(tmp_path, range(4))
    for path in [*tmp_path.glob("*.tar"), *tmp_path.glob("*.index")]:
        for at in [0, -1, *(rng.randrange(path.stat().st_size) for _ in range(30))]:
            flip(path, at)
            assert verify(tmp_path).damage
            flip(path, at)
    assert not verify(tmp_path).damage


def test_every_split_is_checked(tmp_path):
    write(tmp_path / "train", range(4))
    flip(write(tmp_path / "val", range(4, 8)) / "shard-000000.tar", 1200)
    report = verify(tmp_path)
    assert (report.samples, report.sound, len(report.damage)) == (8, 7, 1)
    (tmp_path / "val/shardkit.json").unlink()
    assert main(["verify", str(tmp_path)]) == 1


def test_foreign_tars_are_decoded_and_held_against_their_index(tmp_path):
    pack(tmp_path / "a.tar", [*labelled([0]), ("1.jpg", picture(1)[:700]), ("1.cls", b"1")])
    pack(tmp_path / "b.tar", labelled(range(60)))
    assert main(["index", str(tmp_path)]) == 0
    flip(tmp_path / "b.tar", (tmp_path / "b.tar").read_bytes().index(picture(30)) + 800)
    os.truncate(pack(tmp_path / "c.tar", labelled(range(3))), 3000)
    report = verify(tmp_path)
    assert (report.shards, report.sound) == (3, 60)
    for line, words in zip(
        sorted(report.damage), ("a.tar, sample 1", "key 30: its checksum", "truncated"), strict=True
    ):
        assert words in line
