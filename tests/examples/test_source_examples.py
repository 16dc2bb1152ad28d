import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np

from tests.sources.exports import HEIGHT, WIDTH, make

EXAMPLES = Path(__file__).parents[2] / "examples"
PICTURES = {
    f"{n}.jpg": np.random.default_rng(n).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8) for n in range(5)
}


def run(name, root, monkeypatch, capsys, *options):
    paths = [str(root / "source"), str(root / "shards")]
    monkeypatch.setattr(
        sys, "argv", [name, *paths, "--epochs", "1", "--size", "64", "--workers", "0", *options]
    )
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_csv_regression(tmp_path, monkeypatch, capsys):
    table = "filename,extent\n" + "".join(f"{name},{n / 2}\n" for n, name in enumerate(PICTURES))
    make(tmp_path / "source", "", PICTURES | {"train.csv": table})
    printed = run("csv_regression.py", tmp_path, monkeypatch, capsys)
    assert math.isfinite(float(re.search(r"mean absolute error (\S+) on 1 validation", printed)[1]))


def test_detector(tmp_path, monkeypatch, capsys):
    boxes = {
        f"json/{n}.json": {"filename": f"{n}.json", "bboxes": [[8, 6, 56, 42]] * (n > 0)} for n in range(5)
    }
    make(tmp_path / "source", "", PICTURES | boxes)
    printed = run("detector.py", tmp_path, monkeypatch, capsys, "--box-format", "xyxy", "--batch-size", "5")
    assert 0 < float(re.search(r"loss (\S+) on 4 boxes", printed)[1]) < math.inf
