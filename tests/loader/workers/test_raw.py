"""A batch of raw images that is made at once equals one that is made sample by sample, faults included."""

import random
import shutil
import tarfile
import warnings

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from shardkit.loader.workers.raw import RawBatches
from tests.extension import switch_off
from tests.loader.test_damage import flip
from tests.transforms.test_pixels import replay

COUNT = 37
SHAPES = {"RGB": ((13, 17, 3), np.uint8), "L": ((16, 11), np.uint8), "I;16": ((12, 12), np.uint16)}


def pixels(number, mode):
    shape, dtype = SHAPES[mode]
    return np.random.default_rng(number).integers(0, np.iinfo(dtype).max, shape, dtype)


def write(dest, images):
    samples = ({"image": image, "label": n * 7 % 120, "number": n} for n, image in enumerate(images))
    sk.write(samples, dest, encoding="raw", classes=[f"{n:03}" for n in range(120)], workers=0)
    return dest


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    return {mode: write(root / mode[0], (pixels(number, mode) for number in range(COUNT))) for mode in SHAPES}


@pytest.fixture
def compared(monkeypatch):
    """Loads with and without whole batches, and gives what both gave, and which batches were made at once."""

    def load(data, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                batches = list(sk.WebLoader(data, 12, num_workers=0, **{"seed": 0} | options))
            except sk.ShardkitError as error:
                return f"{type(error).__name__}: {error}"
        rows = [batch.items() if isinstance(batch, dict) else enumerate(batch) for batch in batches]
        plain = [[(name, described(value)) for name, value in row] for row in rows]
        return plain, [str(warning.message) for warning in caught]

    def described(value):
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    def compare(data, **options):
        made, make = [], RawBatches.make
        with monkeypatch.context() as patch:
            patch.setattr(RawBatches, "make", lambda *args: made.append(make(*args)) or made[-1])
            fast = load(data, **options)
            patch.setattr(RawBatches, "may_serve", staticmethod(lambda spec: False))
            assert load(data, **options) == fast
        return fast, [batch is not None for batch in made]

    return compare


def random_steps(rng, channels):
    """Steps whose borders are narrower than the image, since torchvision reflects no further."""
    fill = rng.choice((0, 9, (1, 2, 3)[:channels]))

    def border():
        mode = rng.choice(("constant", "edge", "reflect", "symmetric"))
        return {"fill": fill if mode == "constant" else 0, "padding_mode": mode}

    def size():
        return rng.randint(8, 11), rng.randint(8, 11)

    makers = [
        lambda: v2.RandomHorizontalFlip(rng.choice((0.5, 0.2, 1))),
        lambda: v2.RandomVerticalFlip(rng.choice((0.5, 0.2, 1))),
        lambda: v2.Pad([rng.randint(0, 5) for _ in range(rng.choice((1, 2, 4)))], **border()),
        lambda: v2.RandomCrop(size(), rng.choice((None, 4, (1, 3))), True, **border()),
        lambda: v2.CenterCrop(size() if fill else (rng.randint(8, 20), rng.randint(8, 20))),
    ]
    return [rng.choice(makers)() for _ in range(rng.randint(1, 4))]


@pytest.mark.parametrize("seed", range(60))
def test_whole_batches_equal_single_samples_and_torchvision(data, compared, seed):
    rng = random.Random(seed)
    mode = rng.choice(("RGB", "RGB", "L"))
    steps = random_steps(rng, 3 if mode == "RGB" else 1)
    options = {"transform": v2.Compose(steps), "mode": mode, "seed": seed}
    fields = rng.choice((None, ("image", "label"), ("image",), ("number", "image")))
    _, made = compared(data[mode], fields=fields, shuffle=True, **options)
    assert made == [True] * 4 or (any(made) is False and different_fills(steps))
    loader = sk.WebLoader(data[mode], COUNT, fields=("image", "label", "number"), num_workers=0, **options)
    for position, (image, label, number) in enumerate(zip(*next(iter(loader)))):
        source = torch.from_numpy(np.atleast_3d(pixels(int(number), mode))).permute(2, 0, 1)
        assert torch.equal(image, replay(steps, source, position, seed)) and label == number * 7 % 120


def different_fills(steps):
    """`CenterCrop` pads with zeros, whatever the other steps pad with."""
    return any(getattr(step, "fill", 0) for step in steps) and v2.CenterCrop in map(type, steps)


@pytest.mark.parametrize(
    ("stored", "mode", "steps", "at_once"),
    [
        ("I;16", "I;16", [v2.RandomCrop(9), v2.RandomHorizontalFlip(), v2.CenterCrop(14)], True),
        ("RGB", "RGB", [v2.RandomCrop(30, 40, padding_mode="reflect")], True),
        ("RGB", "RGB", [v2.RandomCrop(3, 30, fill=5)], True),
        ("RGB", "RGB", [v2.Pad(2, fill=1), v2.Pad(2, fill=2)], False),
        ("RGB", "RGB", [v2.Pad(2, fill=(1, 2))], False),
        ("RGB", "RGB", [v2.RandomCrop(14)], False),
        ("RGB", "L", [v2.RandomCrop(9)], False),
        ("L", "RGB", [v2.RandomCrop(9)], False),
    ],
)
def test_unusual_steps_and_modes(data, compared, stored, mode, steps, at_once):
    _, made = compared(data[stored], transform=v2.Compose(steps), mode=mode)
    assert set(made) == {at_once}


def test_an_image_of_another_shape_leaves_only_its_batch_to_single_samples(tmp_path, compared):
    images = [pixels(number, "RGB") for number in range(COUNT)]
    images[5] = images[5].transpose(1, 0, 2)  # as many bytes as the others
    _, made = compared(write(tmp_path / "data", images), transform=v2.RandomCrop(9))
    assert sorted(made) == [False, True, True, True]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("sample", [12, 17])
@pytest.mark.parametrize(("member", "at"), [(0, 3), (0, 130), (0, 530), (0, 900), (1, 512), (2, 513)])
def test_damage_is_reported_as_for_single_samples(data, tmp_path, compared, on_error, sample, member, at):
    copy = shutil.copytree(data["RGB"], tmp_path / "data")
    with tarfile.open(copy / "shard-000000.tar") as tar:
        offset = tar.getmembers()[3 * sample + member].offset
    flip(copy / "shard-000000.tar", offset + at)
    outcome, made = compared(copy, transform=v2.RandomCrop(9), fields=("image", "label"), on_error=on_error)
    assert made[:2] == [True, False]
    assert "checksum" in (outcome if on_error == "raise" else outcome[1][0])


def test_workers_and_an_install_with_no_extension_give_the_same(data, monkeypatch):
    def images(workers):
        loader = sk.WebLoader(data["RGB"], 12, transform=v2.RandomCrop(12, 4), num_workers=workers, seed=0)
        return torch.cat([batch["image"] for batch in loader])

    expected = images(1)
    switch_off(monkeypatch)
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(images(0), expected)
