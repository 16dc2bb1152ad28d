import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import shardkit as sk
from tests.loader.conftest import COUNT, folder, shards  # noqa: F401
from tests.loader.order.test_ranks import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_ddp_stops_on_two_ranks_and_finishes_on_one(shards, tmp_path):  # noqa: F811
    command = [
        EXAMPLES / "ddp_resume.py",
        shards,
        tmp_path / "state.pt",
        "--epochs=2",
        "--size=32",
        "--batch-size=12",
    ]
    assert "trained on 48 images" in torchrun(2, *command, "--stop-after=2", "--save-every=1")
    assert f"trained on {2 * COUNT - 48} images" in torchrun(1, *command[:-1], "--batch-size=16")


def test_lightning_fits_and_resumes(example, shards, tmp_path):  # noqa: F811
    assert "after 1 steps" in example("lightning_fit.py", shards, shards, "--epochs=1", "--size=32")
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    assert "after 3 steps" in example(
        "lightning_fit.py", shards, shards, "--epochs=3", "--size=32", "--resume", checkpoint
    )


def test_finetuning_writes_trains_and_reports(example, folder, tmp_path):  # noqa: F811
    output = example("finetune.py", folder, tmp_path / "shards", "--epochs=1", "--size=32", "--from-scratch")
    assert re.search(r"accuracy [01]\.\d+\n4\d images", output) and "Bottleneck" in output


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("timm_recipe.py", "worker: RandAugment"),
        ("simclr.py", "worker: TwoViews"),
    ],
)
def test_a_whole_recipe_trains(example, shards, name, place):  # noqa: F811
    output = example(name, shards, "--size=32", "--batch-size=30")
    assert place in output and "No step looks at the pixels." in output
    assert re.search(r"epoch 0: loss \d+\.\d+", output)


def test_aspect_buckets_give_each_caption_once_with_its_size_and_crop(example, tmp_path):
    sizes = [(40, 80), (42, 78), (60, 60), (90, 45), (64, 61)]
    rows = [{"image": np.zeros((*size, 3), np.uint8), "text": f"{size[0]} by {size[1]}"} for size in sizes]
    sk.write(rows, tmp_path / "shards")
    lines = example("aspect_buckets.py", "shards", "--side=32", "--batch-size=2").splitlines()
    numbers = [[*map(int, re.findall(r"\d+", line))] for line in lines]
    assert sorted(row[:4] for row in numbers) == [[1, 3, 48, 24], [2, 3, 24, 48], [2, 3, 32, 32]]
    assert all(row[4:6] == row[10:] and row[8:10] == row[2:4] for row in numbers)
