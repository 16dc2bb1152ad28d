"""`shardkit bench` and `loader.report()` name a bottleneck that was planted, by sleeps far above any noise."""

import json
import time

import pytest
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main
from shardkit.loader.trial import Trial
from tests.loader import in_coordinator, internals
from tests.loader.conftest import jpeg

TRANSFORM = """
import time
from torchvision.transforms import v2

def slow(image):
    time.sleep(image.width * image.height * 3e-7)
    return image

transform = v2.Compose([slow, v2.RandomResizedCrop(16)])
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    dest = tmp_path_factory.mktemp("bench") / "planted"
    sk.write(({"image": jpeg(number, 300, 300)} for number in range(24)), dest)
    return dest


@pytest.fixture
def slow_storage(monkeypatch):
    internals.patch_everywhere(monkeypatch, in_coordinator.slow_storage, "planted", 0.5)


def bench(capsys, data, *flags):
    assert main(["bench", str(data), "--json", "--seconds=0", "--batch-size=12", "--device=cpu", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def report(data, transform=None, step_seconds=0.0):
    with sk.WebLoader(data, 12, transform=transform or v2.Resize((16, 16)), num_workers=0) as loader:
        for _ in range(2):
            for _ in loader:
                time.sleep(step_seconds)
        return loader.report()


def test_report_finds_slow_storage(data, slow_storage):
    assert report(data).bottleneck == "storage"


def test_report_finds_a_slow_transform(data):
    found = report(data, lambda image: time.sleep(0.02) or image)
    assert found.bottleneck == "transform" and found.waited > 0.5 and found.rates["transform"] < 50
    assert found.images == 48 and "augment=" in str(found)


def test_report_finds_a_slow_model(data):
    with sk.WebLoader(data, 12, fields=("image",), transform=v2.CenterCrop(8), num_workers=1) as loader:
        for _ in range(2):
            for _ in loader:
                time.sleep(0.4)
        assert loader.report().bottleneck == "model" and loader.report().waited < 0.05
    assert json.dumps(loader.report().to_dict())


def test_bench_finds_decoding(data, capsys):
    result = bench(capsys, data)
    assert result["bottleneck"] == "decode" and {"storage", "decode", "transfer"} <= set(result["rates"])
    assert all(advice["gain"] > 1 for advice in result["advice"])


def test_bench_finds_slow_storage_and_offers_a_cache(data, capsys, slow_storage):
    result = bench(capsys, data, "--workers=1")
    assert result["bottleneck"] == "storage" and any("cache=" in a["change"] for a in result["advice"])


def test_bench_finds_a_slow_step_that_blocks_the_crop(data, capsys, tmp_path, inline):
    (tmp_path / "recipe.py").write_text(TRANSFORM)
    result = bench(capsys, data, f"--transform={tmp_path / 'recipe.py'}:transform")
    assert result["bottleneck"] == "transform"
    assert result["advice"][0]["change"] == "move RandomResizedCrop(16x16) before slow"


def test_a_bad_transform_reference_is_explained(data, capsys):
    assert main(["bench", str(data), "--transform", "nowhere"]) == 1
    assert "FILE.py:NAME" in capsys.readouterr().err


@pytest.mark.parametrize("seconds", ["nan", "inf", "-1", "soon"])
def test_a_time_that_would_never_end_is_refused(seconds, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "shards", f"--seconds={seconds}"])
    assert "is not a number of seconds" in capsys.readouterr().err


@pytest.fixture
def inline(monkeypatch):
    """No workers, and so no torch for them to import."""
    internals.pretend_no_cores(monkeypatch)


@pytest.mark.parametrize(
    ("encoding", "step", "expected"),
    [
        ("keep", v2.RandomResizedCrop(70), ["draft=True", "--resize 80", "--resize 80 --encoding raw"]),
        ("keep", v2.Resize(128), ["--resize 128", "--resize 128 --encoding raw"]),
        ("keep", v2.RandomResizedCrop(384), ["--encoding raw"]),
        ("keep", v2.CenterCrop(32), ["--encoding raw"]),
        ("png", v2.Resize(64), ["--resize 64", "--resize 64 --encoding raw"]),
        ("raw", v2.RandomResizedCrop(70), ["--resize 80 --encoding raw"]),
        ("raw", v2.RandomResizedCrop(256), []),
    ],
)
def test_only_remedies_that_can_act_and_keep_the_meaning_are_offered(tmp_path, encoding, step, expected):
    sk.write([{"image": jpeg(0, 300, 400)}] * 3, tmp_path / "shards", encoding=encoding)
    found = internals.remedies_of(sk.WebLoader(tmp_path / "shards", transform=step))
    assert [remedy.change.removeprefix("shardkit write ").partition(" (")[0] for remedy in found] == expected


def test_raw_shards_are_compared_with_a_raw_sample(data, tmp_path, capsys, inline, monkeypatch):
    sk.write(data, tmp_path / "raw", resize=256, encoding="raw")
    measure, seen = Trial.measure, []

    def watched(loader, *arguments, **options):
        seen.append(loader.catalog.parts[0].images.encodings)
        return measure(loader, *arguments, **options)

    monkeypatch.setattr(Trial, "measure", watched)
    assert bench(capsys, tmp_path / "raw")["advice"] == []
    assert seen == [{"npy": 24}] * 2


def test_other_peoples_tars_are_advised_to_be_repacked(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    advice = report(f"{data}/*.tar").advice
    assert any("seek indexes" in line for line in advice) and not any("--resize" in line for line in advice)


def test_a_report_before_any_batch_blames_nothing(data):
    found = sk.WebLoader(data, 12).report()
    assert (found.bottleneck, found.advice) == (None, []) and "Nothing has been measured" in str(found)


def test_a_crop_is_not_advised_to_move_before_other_geometry(data):
    steps = [v2.RandomRotation(9), v2.CenterCrop(16)]
    assert not any("move" in remedy.change for remedy in Trial(data, transform=steps).remedies())


SCRIPT = """
import argparse
from torchvision.transforms import v2

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=8, required={required})
size = parser.parse_args().size
print("starting")
transforms = dict(train=v2.CenterCrop(size))

def make():
    return transforms["train"]
"""


@pytest.mark.parametrize("name", ["transforms['train']", "make()"])
def test_a_transform_is_taken_from_an_ordinary_training_script(data, capsys, tmp_path, inline, name):
    (tmp_path / "train.py").write_text(SCRIPT.format(required=False))
    assert bench(capsys, data, f"--transform={tmp_path / 'train.py'}:{name}")["images_per_second"] > 0


@pytest.mark.parametrize(
    ("required", "name", "message"),
    [
        (True, "make()", "a file of its own"),
        (False, "make", ":make()'"),
        (False, "absent", "defines no absent"),
    ],
)
def test_a_script_that_gives_no_transform_is_explained(data, capsys, tmp_path, required, name, message):
    (tmp_path / "train.py").write_text(SCRIPT.format(required=required))
    assert main(["bench", str(data), f"--transform={tmp_path / 'train.py'}:{name}"]) == 1
    assert message in capsys.readouterr().err


def test_a_draft_with_no_resize_warns(data, tmp_path):
    with pytest.warns(UserWarning, match="draft only speeds up a resize"):
        sk.write(data, tmp_path / "copy", draft=True)
    with pytest.warns(UserWarning, match="draft only speeds up a resize"):
        sk.compute_stats(data, draft=True, num_workers=0)
