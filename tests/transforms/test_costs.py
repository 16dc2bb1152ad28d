"""What a transform costs, counted in decoded pixels, looks and calls."""

import numpy as np
import pytest
import simplejpeg
from PIL import ImageOps
from torchvision import transforms as T
from torchvision.transforms import v2

import shardkit as sk
from shardkit import native
from shardkit.images import jpeg, render, run
from tests.transforms.oracle import assert_as_imagefolder, loaded, picture, write_files
from tools.bench.transforms import TRANSFORMS

COUNT, HEIGHT, WIDTH = 4, 480, 640
CROP = T.CenterCrop(48)
needs_c = pytest.mark.skipif(not native.BUILT, reason="without the extension, JPEGs are decoded whole")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    images = {f"{n}.jpg": (picture(n, HEIGHT, WIDTH), {"quality": 90}) for n in range(COUNT)}
    return write_files(tmp_path_factory.mktemp("frames"), images)


@pytest.fixture
def decodes(files, monkeypatch):
    """The number of pixels in each decode."""
    decode, areas = simplejpeg.decode_jpeg, []

    def counted(*args, **options):
        pixels = decode(*args, **options)
        areas.append(pixels.shape[0] * pixels.shape[1])
        return pixels

    def counted_region(*args):
        areas.append(args[-1].shape[0] * args[-1].shape[1])
        return jpeg.decode_region(*args)

    jpeg.decodes_regions()  # Its first call decodes some JPEGs of its own.
    monkeypatch.setattr(render, "decode_region", counted_region)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", counted)
    return areas


def in_a_closure(step):
    def call(image):
        return step(image)

    return call


class InAClass:
    def __init__(self, step):
        self.step = step

    def __call__(self, image):
        return self.step(image)


PLACES = {
    "a closure": in_a_closure(CROP),
    "a class": InAClass(CROP),
    "behind a lambda": T.Compose([lambda image: image.convert("RGB"), CROP]),
    "behind a colour step": T.Compose([T.RandomInvert(1), CROP, T.ToTensor()]),
    "on a tensor": v2.Compose([v2.ToImage(), in_a_closure(v2.CenterCrop(48))]),
    "before a look": InAClass(T.Compose([CROP, np.array])),
}


@needs_c
@pytest.mark.parametrize("place", PLACES)
def test_a_crop_is_decoded_alone_wherever_it_stands(files, decodes, place):
    loaded(files, CROP)
    assert_as_imagefolder(files, PLACES[place])
    assert decodes[COUNT:] == decodes[:COUNT] and max(decodes) < HEIGHT * WIDTH / 10


@needs_c
def test_views_that_overlap_decode_once_the_rectangle_around_them(files, decodes):
    boxes = [(200, 100, 300, 200), (220, 120, 330, 210), (210, 90, 280, 190)]
    loaded(files, lambda image: image.crop((200, 90, 330, 210)))
    assert_as_imagefolder(files, lambda image: [ImageOps.invert(image.crop(box)) for box in boxes])
    assert decodes[COUNT:] == decodes[:COUNT] and max(decodes) < HEIGHT * WIDTH / 5


@needs_c
def test_views_far_apart_do_not_decode_what_lies_between_them(files, decodes):
    assert_as_imagefolder(files, lambda image: [image.crop((0, 0, 40, 40)), image.crop((590, 430, 630, 470))])
    assert 0 < sum(decodes) < COUNT * HEIGHT * WIDTH / 10


@needs_c
@pytest.mark.parametrize(
    ("name", "views"), [("jitter", 1), ("randaug", 1), ("timm", 1), ("simclr", 2), ("dino", 10), ("cifar", 1)]
)
def test_a_recipe_makes_no_look_and_one_call_of_the_c_for_each_view(files, monkeypatch, name, views):
    for kind in *run.Op, run.PILLOW_RESIZE:  # The comparisons call the C too.
        if run.variants[kind] is None and not getattr(kind, "name", "").startswith("TORCH"):
            pytest.skip("the C does not give this Pillow's bytes here")
    calls, real = [], native.run
    monkeypatch.setattr(native, "run", lambda *args: calls.append(1) or real(*args))
    with sk.WebLoader(files.shards, COUNT, transform=TRANSFORMS[name](), num_workers=0) as loader:
        calls.clear()
        assert sum(len(batch["filename"]) for _ in range(5) for batch in loader) == 5 * COUNT
        assert loader.report().looks == {}
    assert len(calls) == 5 * COUNT * views


def peek(image):
    return image if np.asarray(image).any() else None


@pytest.mark.parametrize(("workers", "whole"), [(0, False), (0, True), (1, True)])
def test_print_and_report_name_a_step_that_looks_and_say_if_it_needs_the_whole_image(files, workers, whole):
    steps = [peek, CROP] if whole else [CROP, peek]
    with sk.WebLoader(files.shards, 1, transform=[*steps, T.RandomInvert()], num_workers=workers) as loader:
        before = str(loader)
        list(loader)
        report, after = loader.report(), str(loader)
    for text in before, after, str(report):
        assert "peek looks at the pixels of 100% of images" in text and text.count("looks at") == 1
        assert ("needs the whole image" in text) == whole
    [(step, cost)] = report.to_dict()["looks"].items()
    assert (step, cost["share"], cost["whole"]) == ("peek", 1, whole) and cost["microseconds"] > 0


def test_print_says_so_when_no_step_looks(files):
    with sk.WebLoader(files.shards, 2, transform=[CROP, ImageOps.invert], num_workers=0) as loader:
        before = str(loader)
        list(loader)
        assert "No step looks at the pixels." in before and str(loader) == before
