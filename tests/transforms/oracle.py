"""The oracle for the one rule: what ImageFolder and DataLoader make of the same files."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import shardkit as sk


class Files(NamedTuple):
    """The same images as class folders and as shards."""

    folder: Path
    shards: Path


def picture(number, height, width):
    """Blotches, a hard edge and grain, short of black and white, so that every step has an effect."""
    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(30, 220, (5, 7, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR)).astype(np.int16)
    pixels[height // 5 : height // 2, width // 8 : width // 3] = (215, 60, 110)
    return Image.fromarray((pixels + rng.integers(-14, 15, pixels.shape)).astype(np.uint8))


def write_files(root, images):
    """`images` gives each file's name, and its image with the options to save it with."""
    (root / "folder" / "a").mkdir(parents=True)
    for name, (image, options) in images.items():
        image.save(root / "folder" / "a" / name, **options)
    sk.write(root / "folder", root / "shards", workers=0)
    return Files(root / "folder", root / "shards")


def write_mixed(root):
    """Baseline JPEGs in 4:2:0, 4:4:4 and grey, and a PNG. No two have one size, and two are upright."""
    images = {
        "0.jpg": (picture(0, 131, 187), {"quality": 92, "subsampling": "4:2:0"}),
        "1.jpg": (picture(1, 160, 112), {"quality": 92, "subsampling": "4:4:4"}),
        "2.jpg": (picture(2, 120, 150).convert("L"), {"quality": 92}),
        "3.png": (picture(3, 109, 101), {}),
    }
    return write_files(root, images)


class Seed:
    """A step that seeds every generator from a number and the image's size, so both sides draw alike."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, image):
        width, height = image.size
        seed = (self.seed * 1_000_003 + width * 1009 + height) % 2**32
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        return image


class Seeded:
    """A whole transform behind `Seed`, in a class."""

    def __init__(self, transform, seed=0):
        self.seed, self.transform = Seed(seed), transform

    def __call__(self, image):
        return self.transform(self.seed(image))


def finished(value):
    """The one difference at the end of a transform: a Pillow image becomes its uint8 (C, H, W) tensor."""
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    if isinstance(value, dict):
        return {key: finished(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(finished, value))
    return value


def expected(files, transform, mode="RGB", batch_size=1):
    """The images of each batch from ImageFolder and DataLoader, in the order of the files' names."""

    def read(path):
        with Image.open(path) as image:
            return image.convert(mode)

    data = ImageFolder(files.folder, lambda x: finished(transform(x) if transform else x), loader=read)
    return [images for images, _ in DataLoader(data, batch_size)]


def loaded(files, transform, mode="RGB", batch_size=1, num_workers=0, **options):
    """The same from shardkit. A batch of several must be all the files, and is put in the same order."""
    options |= {"transform": transform, "mode": mode, "num_workers": num_workers}
    with sk.WebLoader(
        files.shards, batch_size, fields=("filename", "image"), **{"seed": 0} | options
    ) as loader:
        batches = sorted(loader, key=lambda batch: batch[0])
    return [images if batch_size == 1 else reordered(images, np.argsort(names)) for names, images in batches]


def reordered(value, order):
    if isinstance(value, Mapping):
        return {key: reordered(item, order) for key, item in value.items()}
    if isinstance(value, list):
        return [reordered(item, order) for item in value]
    return value[order.tolist()]


def assert_identical(got, want, where="batches"):
    """The same containers, holding tensors of the same class, type, shape and bits."""
    assert type(got) is type(want), f"{where}: expected a {type(want)}, got a {type(got)}"
    if isinstance(want, torch.Tensor):
        forms = [f"{x.dtype} {tuple(x.shape)}" for x in (got, want)]
        assert forms[0] == forms[1], f"{where}: expected {forms[1]}, got {forms[0]}"
        if not torch.equal(bits(got), bits(want)):
            off = (got.double() - want.double()).abs()
            count = f"{int((off != 0).sum())} of {off.numel()} values"
            raise AssertionError(f"{where}: {count} of {forms[0]} differ, by up to {off.max():.6g}")
    elif isinstance(want, Mapping):
        assert list(got) == list(want), f"{where}: expected the keys {list(want)}, got {list(got)}"
        for key in want:
            assert_identical(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{where}: expected {len(want)} items, got {len(got)}"
        for at, pair in enumerate(zip(got, want)):
            assert_identical(*pair, f"{where}[{at}]")
    else:
        assert got == want, f"{where}: expected {want!r}, got {got!r}"


def bits(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)


def assert_as_imagefolder(files, transform, mode="RGB", batch_size=1, **options):
    want = expected(files, transform, mode, batch_size)
    assert want
    assert_identical(loaded(files, transform, mode, batch_size, **options), want)
