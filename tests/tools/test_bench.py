import json
import sys
from xml.etree import ElementTree

import psutil
import pytest
from PIL import Image

from tools.bench import report
from tools.bench.__main__ import main
from tools.bench.measure import ContenderError, race
from tools.bench.workloads import Job, cached

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def photos(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (320, 240), name).save(tmp_path / "photos" / name / "a.jpg")
    return tmp_path / "photos"


def test_a_small_run_gives_a_table_json_and_a_chart(photos, tmp_path, capsys):
    before = set(psutil.Process().children(recursive=True))
    options = "--only train --peers imagefolder webdataset --samples 64 --rounds 2 --seconds 0.2 --workers 1"
    saved = tmp_path / "results.json"
    assert main([str(photos), *options.split(), "--work", str(tmp_path / "work"), "--json", str(saved)]) == 0
    assert set(psutil.Process().children(recursive=True)) <= before

    results = json.loads(saved.read_text())
    rows = results["sections"]["train"]["rows"]
    assert list(rows) == ["shardkit", "ImageFolder", "webdataset + simplejpeg"]
    fastest_peer = max(row["rate"] for name, row in rows.items() if name != "shardkit")
    printed, drawn = capsys.readouterr().out, list(ElementTree.fromstring(report.chart(results)).itertext())
    for name, row in rows.items():
        assert len(row["rates"]) == 2
        assert row["cpu_us"] > 0 and row["memory_mb"] > 0
        assert row["ratio"] == pytest.approx(row["rate"] / fastest_peer)
        assert f"| {name} " in printed and name in drawn


def test_a_short_epoch_fails_the_contender(photos):
    job = Job("imagefolder", "load", "train", str(photos), None, samples=64, workers=1)
    with pytest.raises(ContenderError, match="gave 2 of 64 images"):
        race({"short": job}, rounds=1)


def test_half_made_data_is_made_again(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path / "data", interrupted)
    cached(tmp_path / "data", lambda folder: (folder / "whole").touch())
    assert [path.name for path in cached(tmp_path / "data", interrupted).iterdir()] == ["whole"]
