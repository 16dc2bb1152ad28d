import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

import shardkit as sk

COUNT = 61


def jpeg(number, height, width):
    rng, file = np.random.default_rng(number), io.BytesIO()
    coarse = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((width, height))
    coarse.save(file, "JPEG", quality=90, subsampling=number % 3, progressive=number % 10 == 9)
    return file.getvalue()


def as_pillow(path):
    return Image.open(path).convert("RGB")


def as_tensor(path):
    return F.pil_to_tensor(as_pillow(path))


def names(batches):
    return [name for batch in batches for name in batch["filename"]]


def same(one, other):
    return len(one) == len(other) and all(
        a["filename"] == b["filename"] and torch.equal(a["image"], b["image"]) for a, b in zip(one, other)
    )


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Class folders of JPEGs of many sizes and samplings."""
    root = tmp_path_factory.mktemp("images")
    for number in range(COUNT):
        path = root / "abc"[number % 3] / f"{number:02d}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(jpeg(number, 60 + number * 7 % 50, 64 + number * 11 % 60))
    return root


@pytest.fixture(scope="session")
def shards(folder, tmp_path_factory):
    dest = tmp_path_factory.mktemp("shards") / "data"
    sk.write(folder, dest, shard_size=60_000)
    return dest
