import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torchvision.transforms import v2

import shardkit as sk
from tests.shards.tars import picture, write

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *args):
    done = subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def printed_mean(out):
    return [float(x) for x in next(line for line in out.splitlines() if line.startswith("mean")).split()[1:]]


def mean_of(images):
    return pytest.approx(np.stack(images).mean((0, 2, 3)) / 255, abs=1e-4)


def test_s3_stats(tmp_path, s3_server, bucket):
    out = run("s3_stats.py", s3_server.upload(write(tmp_path), bucket))
    assert "40 images" in out
    assert printed_mean(out) == mean_of([v2.Resize((224, 224))(x["image"]) for x in sk.Dataset(tmp_path)])


def test_dask_write(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(10):
        (tmp_path / f"photos/{n}.jpg").write_bytes(picture(n, size=(300, 300)))
    out = run("dask_write.py", tmp_path / "photos", tmp_path / "shards")
    sk.write(tmp_path / "photos", tmp_path / "alone", resize=256)
    for path in (tmp_path / "alone").iterdir():
        assert path.read_bytes() == (tmp_path / "shards" / path.name).read_bytes()
    assert printed_mean(out) == mean_of([x["image"] for x in sk.Dataset(tmp_path / "alone")])
