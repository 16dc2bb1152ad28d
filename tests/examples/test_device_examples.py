import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.nn.functional import avg_pool2d

import shardkit as sk

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device", request.param])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_fused_augment_learns_to_tell_red_from_blue(run, tmp_path):
    for i in range(32):
        colour = ["red", "blue"][i % 2]
        (tmp_path / "images" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + i, 50), colour).save(tmp_path / "images" / colour / f"{i}.jpg")
    sk.write(tmp_path / "images", tmp_path / "shards", workers=1)
    torch.manual_seed(0)
    output = run("fused_augment.py", tmp_path / "shards", "--size", 32, "--epochs", 12, "--workers", 0)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert "Augment(crop=(32, 32)" in output
    assert losses[-1] < losses[0] / 2


def assert_pages_match(source, result, kernel):
    with Image.open(source) as before, Image.open(result) as after:
        for page, means in zip(ImageSequence.Iterator(before), ImageSequence.Iterator(after), strict=True):
            x = torch.from_numpy(
                np.array(page.convert("F") if page.mode in ("RGB", "P") else page, np.float64)
            )
            expected = avg_pool2d(x[None], kernel, 1, kernel // 2, count_include_pad=False)[0]
            np.testing.assert_allclose(np.array(means), expected[: page.height, : page.width], rtol=1e-5)


def test_box_mean_keeps_every_page_and_replaces_nothing(run, tmp_path):
    rng = np.random.default_rng(0)
    pages = [Image.fromarray(rng.integers(0, 65536, (30 + i, 40), np.uint16)) for i in range(3)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    arguments = ["box_mean_tiff.py", tmp_path / "stack.tif", "--output", tmp_path, "--kernel", 8]
    assert "3 page(s)" in run(*arguments)
    with pytest.raises(SystemExit, match=r"error: .*exists"):
        run(*arguments)
    assert_pages_match(tmp_path / "stack.tif", tmp_path / "stack.mean.tiff", 8)


def test_box_mean_on_real_tiffs(run, shared, tmp_path):
    files = [shared / "awkward/tiff" / name for name in ("multipage.tiff", "16bit.MM.cropped.tif")]
    run("box_mean_tiff.py", *files, "--output", tmp_path, "--kernel", 5)
    for file in files:
        assert_pages_match(file, tmp_path / f"{file.stem}.mean.tiff", 5)
