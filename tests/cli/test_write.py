import inspect
import json

import pytest

import shardkit as sk
from shardkit.cli import main
from shardkit.cli.write import _shard_size
from tests.writer.samples import contents, make_photos


@pytest.fixture
def paths(tmp_path):
    return [str(make_photos(tmp_path / "photos", 12)), str(tmp_path / "shards")]


def test_flags_give_what_the_keywords_give(paths, tmp_path, capsys):
    flags = "--resize 20x30 --encoding jpeg --quality 70 --shard-size 12kB --seed 3 --workers 0 --draft"
    assert main(["write", *paths, *flags.split(), "--split", "val=0.25,test=0.25", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["samples"], summary["splits"]) == (12, {"train": 6, "val": 3, "test": 3})
    options = {"resize": (20, 30), "encoding": "jpeg", "quality": 70, "shard_size": 12_000, "seed": 3}
    sk.write(paths[0], tmp_path / "python", split={"val": 0.25, "test": 0.25}, draft=True, **options)
    assert contents(tmp_path / "shards") == contents(tmp_path / "python")


def test_every_keyword_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["write", "--help"])
    usage = capsys.readouterr().out
    renamed = {"field_types": "field", "executor": "dask", "storage_options": "anonymous", "pairs": "pair"}
    for name in list(inspect.signature(sk.write).parameters)[2:]:
        assert f"--{renamed.get(name, name).replace('_', '-')} " in usage


def test_a_table_takes_its_types_from_field(paths, tmp_path, capsys):
    (tmp_path / "ages.csv").write_text("file,age\ncat/000.jpg,3\ndog/001.jpg,4\n")
    flags = ["--annotations", str(tmp_path / "ages.csv"), "--field", "age:int", "--json"]
    assert main(["write", *paths, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["age"] == "int"


def test_a_bad_image_fails_plainly_and_skip_lists_it(paths, tmp_path, capsys):
    (tmp_path / "photos" / "cat" / "bad.jpg").write_text("?")
    assert main(["write", *paths, "--json"]) == 1
    out, err = capsys.readouterr()
    assert (out, "bad.jpg: it is not an image" in err) == ("", True)
    assert main(["write", *paths, "--on-error", "skip"]) == 0
    out, err = capsys.readouterr()
    assert all(part in out for part in ("Wrote 12 samples", "class folders", "Skipped 1", "bad.jpg"))
    assert err == ""
    assert main(["write", *paths, "--on-error", "skip", "--overwrite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"][0]["where"].endswith("bad.jpg")


@pytest.mark.parametrize("flags", ["--split val", "--field age", "--resize 0", "--encoding gif"])
def test_a_malformed_flag_is_a_usage_error(paths, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["write", *paths, *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


def test_a_shard_size_with_no_unit():
    with pytest.raises(Exception, match="did you mean 256MB"):
        _shard_size("256")
    assert _shard_size("1000000") == "1000000"
