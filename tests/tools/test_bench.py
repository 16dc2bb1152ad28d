import json
import sys
from dataclasses import asdict, replace
from xml.etree import ElementTree

import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2

from tools.bench import report
from tools.bench.__main__ import main
from tools.bench.datasets import cached
from tools.bench.measure import ContenderError, race
from tools.bench.peers.batches import normalise
from tools.bench.recipes import MEAN, RECIPES, STD
from tools.bench.sections import against_peers
from tools.bench.transforms import TRANSFORMS
from tools.bench.workloads import Job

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


@pytest.fixture
def coco(tmp_path):
    """Two images, of which the second has no object."""
    images = [{"id": number, "file_name": f"{number}.jpg", "width": 64, "height": 48} for number in (5, 9)]
    (tmp_path / "coco").mkdir()
    for image in images:
        Image.new("RGB", (64, 48), "red").save(tmp_path / "coco" / image["file_name"])
    triangle = {"bbox": [8, 8, 40, 30], "segmentation": [[8, 8, 48, 8, 28, 38]], "iscrowd": 0, "area": 600}
    annotations = [{"id": 1, "image_id": 5, "category_id": 3, **triangle}]
    instances = {"images": images, "annotations": annotations, "categories": [{"id": 3, "name": "ant"}]}
    (tmp_path / "instances.json").write_text(json.dumps(instances))
    return ["--coco", str(tmp_path / "instances.json"), str(tmp_path / "coco")]


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("jitter", "ImageFolder"),
        ("cifar", "torchvision, from memory"),
        ("masks", "CocoDetection"),
        ("ssd", "CocoDetection"),
    ],
)
def test_a_recipe_runs_beside_torchvision(name, peer, photos, coco, tmp_path):
    if peer == "CocoDetection":
        pytest.importorskip("pycocotools")
    options = (
        f"--only {name} --peers imagefolder --samples 64 --cifar-samples 512 --coco-samples 16 --rounds 1"
    )
    saved = tmp_path / "results.json"
    places = ["--work", str(tmp_path / "work"), "--json", str(saved)]
    assert main([str(photos), *coco, *options.split(), "--seconds", "0", "--workers", "1", *places]) == 0
    rows = json.loads(saved.read_text())["sections"][name]["rows"]
    assert list(rows) == ["shardkit", peer]
    assert rows["shardkit"]["ratio"] == pytest.approx(rows["shardkit"]["rate"] / rows[peer]["rate"])


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.views])
def test_a_recipes_transform_gives_the_batch_that_is_checked_for(name):
    if name == "timm":
        pytest.importorskip("timm")
    transform, image = TRANSFORMS[name](), Image.radial_gradient("L").convert("RGB")
    images, labels = default_collate([(transform(image), label) for label in range(8)])
    assert RECIPES[name].check(images, labels) == 8
    RECIPES[name].check_scale(images)


def _objects(count, mask_size):
    masks = torch.zeros((count, *mask_size), dtype=torch.uint8)
    return {"boxes": torch.zeros(count, 4), "labels": torch.zeros(count), "masks": masks}


@pytest.mark.parametrize(
    ("name", "images", "targets", "message"),
    [
        ("cifar", torch.zeros((2, 3, 32, 32), dtype=torch.uint8), [0, 1], "got .*uint8"),
        ("cifar", torch.zeros(2, 32, 32, 3), [0, 1], r"got \[\(\(2, 32, 32, 3"),
        ("cifar", torch.zeros(2, 3, 32, 32), [0], r"expected \[\(\(1, 3"),
        ("simclr", [torch.zeros(1, 3, 224, 224)], [0], "expected"),
        ("masks", [torch.zeros(3, 48, 64)], [_objects(1, (48, 64))], "shorter side"),
        ("masks", [torch.zeros(3, 800, 801)], [_objects(1, (48, 64))], "masks"),
    ],
)
def test_a_wrong_batch_is_refused(name, images, targets, message):
    with pytest.raises(RuntimeError, match=message):
        RECIPES[name].check(images, targets)


@pytest.mark.parametrize("top", [1, 255])
def test_a_batch_that_is_not_normalised_is_refused(top):
    with pytest.raises(RuntimeError, match="not normalised"):
        RECIPES["cifar"].check_scale(top * torch.rand(2, 3, 32, 32))


def test_the_peers_normalise_as_torchvision_does():
    pixels = torch.randint(0, 256, (2, 5, 7, 3), dtype=torch.uint8)
    expected = v2.Normalize(MEAN, STD)(pixels.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(normalise(pixels), expected)


def test_a_failed_contender_is_reported_and_the_others_finish(photos):
    sound = Job("imagefolder", "recipe", "jitter", str(photos), None, samples=2, workers=1)
    rows = race({"shardkit": replace(sound, samples=64), "ImageFolder": sound}, rounds=1, keep_going=True)
    assert rows["shardkit"]["failed"] == "RuntimeError: an epoch gave 2 of 64 images"
    section = asdict(against_peers("title", rows))
    assert rows["ImageFolder"]["ratio"] == 1
    assert "shardkit failed: RuntimeError" in report.table("jitter", section)
    chart = report.chart({"machine": {"cores": 2}, "sections": {"jitter": section}})
    assert "failed" in ElementTree.fromstring(chart).itertext()


def test_the_chart_joins_runs_and_leads_with_the_recipes(tmp_path, capsys):
    for name, rate in (("train", 300), ("dino", 700)):
        rows = {
            "shardkit": {"peer": "shardkit", "rate": rate},
            "ImageFolder": {"peer": "imagefolder", "rate": 50},
            "DALI": {"peer": "dali", "rate": 200, "differs": "jitter is one matrix"},
        }
        results = {"machine": {"cores": 2}, "sections": {name: asdict(against_peers("title", rows))}}
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    report.main([str(tmp_path / name) for name in ("train.json", "dino.json", "chart.svg")])
    drawn = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert drawn.index("dino:") < drawn.index("3.5x") < drawn.index("train:") < drawn.index("1.5x")
    first = [cell.strip() for cell in capsys.readouterr().out.splitlines()[2].split("|")[1:-1]]
    assert first == ["dino", "3.50x", "700", "DALI", "200", "jitter is one matrix"]
