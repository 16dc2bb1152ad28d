"""Version 2 adds keypoints and pairs. Never regenerate this fixture: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main

SHARDS = Path(__file__).with_name("v2") / "shards"
OPTIONS = {"keypoints": ["nose", "left_eye", "right_eye"], "pairs": {"x2": "x2", "depth": "depth"}}


def sample(number):
    """What the fixture was written from, with OPTIONS and encoding="jpeg"."""
    rows, columns = np.mgrid[:32, :48]
    large = np.stack([rows * 7, columns * 4 + number * 9, rows + columns], 2).astype(np.uint8)
    return {
        "image": large[::2, ::2],
        "filename": f"{number}.jpg",
        "x2": large,
        "depth": (rows * 2000 + columns + number)[:16, :24].astype(np.uint16),
        "boxes": [[2, 2, 20, 14]] * number,
        "keypoints": [[[10, 11.5, 2], [15 + at, 4, 1], [0, 0, 0]] for at in range(number)],
    }


def test_version_2_shards_give_their_pairs_and_keypoints_in_a_mirror():
    assert main(["verify", str(SHARDS)]) == 0
    assert sk.Dataset(SHARDS).keypoint_names == OPTIONS["keypoints"]
    batches = list(sk.WebLoader(SHARDS, 1, transform=v2.RandomHorizontalFlip(1), num_workers=0))
    assert sorted(batch["filename"][0] for batch in batches) == ["0.jpg", "1.jpg", "2.jpg"]
    for batch in batches:
        expected = sample(number := int(batch["filename"][0][0]))
        for name in "image", "x2":
            pixels = batch[name][0].permute(1, 2, 0).numpy().astype(int)
            assert np.abs(pixels - expected[name][:, ::-1]).mean() < 6
        assert np.array_equal(batch["depth"][0], expected["depth"][:, ::-1])
        mirrored = [[[13, 11.5, 2], [0, 0, 0], [8 - at, 4, 1]] for at in range(number)]
        assert batch["keypoints"][0].shape == (number, 3, 3) and batch["keypoints"][0].tolist() == mirrored


@pytest.mark.parametrize(
    ("flip", "message"), [([0, 1, 2], "does not match"), ([0, 1], "not a valid manifest")]
)
def test_an_edited_flip_is_found(tmp_path, flip, message):
    path = shutil.copytree(SHARDS, tmp_path / "shards") / "shardkit.json"
    manifest = json.loads(path.read_text())
    manifest["keypoints"]["flip"] = flip
    path.write_text(json.dumps(manifest))
    with pytest.raises(sk.ShardkitError, match=message):
        sk.Dataset(path.parent)
