"""`shardkit bench` and `loader.report()` name a bottleneck that was planted, by sleeps far above any noise."""

import json
import time

import pytest
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main
from shardkit.shards.part import NativePart
from tests.loader.conftest import jpeg

TRANSFORM = """
import time
from torchvision.transforms import v2

def slow(image):
    time.sleep(image.numel() * 1e-7)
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
    fetch = NativePart.fetch

    def slow(part, *arguments):
        time.sleep(0.5 if "planted" in part.name else 0)
        return fetch(part, *arguments)

    monkeypatch.setattr(NativePart, "fetch", slow)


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


def test_bench_finds_a_slow_step_that_blocks_the_crop(data, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("shardkit.loader.runner.usable_cores", lambda _: 0)  # Inline: no torch to import.
    monkeypatch.setattr("shardkit.cli.advisor.usable_cores", lambda: 0)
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
