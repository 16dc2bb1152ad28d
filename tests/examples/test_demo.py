import ast
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.fixture
def demo(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments), "--output", str(tmp_path)])
        runpy.run_path(str(DEMO), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_runs_on_its_own_pictures_and_then_on_a_flat_folder(demo, tmp_path):
    output = demo("--count", 70)
    assert output.count(": 70 images") == 3
    transform = v2.Compose([v2.ToImage(), v2.Resize((224, 224)), v2.ToDtype(torch.float64, scale=True)])
    pictures = torch.stack([image for image, _ in ImageFolder(tmp_path / "pictures", transform)])
    mean = ast.literal_eval(re.search(r"mean=(\[.*?\])", output.splitlines()[-1])[1])
    assert mean == pytest.approx(pictures.mean(dim=(0, 2, 3)).tolist(), abs=1e-4)

    assert demo(tmp_path / "pictures" / "square").count(": 23 images") == 3


def test_a_missing_folder_gives_an_error_and_no_traceback(demo, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*nowhere"):
        demo(tmp_path / "nowhere")
