"""Views against Pillow and torchvision, and drafts against exact pixels."""

import io
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from shardkit import native
from shardkit.errors import DamageError
from shardkit.images import jpeg as jpegs
from shardkit.images import run
from shardkit.images.codecs import decode
from shardkit.images.jpeg import build_index
from shardkit.images.render import Renderer, draft_factor
from shardkit.images.sums import image_sums
from shardkit.images.view import View
from tests.extension import needs_uint8_resize, switch_off

needs_avx2 = pytest.mark.skipif(
    not (native.BUILT and native.has_avx2())
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the C resize is used only with AVX2",
)


@pytest.fixture
def without_own_decoder(monkeypatch):
    """Where it runs, it takes the place of most drafts."""
    monkeypatch.setattr("shardkit.images.render.decodes_regions", lambda: False)


def renderer(draft=False):
    return Renderer("RGB", draft=draft, seconds=defaultdict(float))


def blank(view, channels=3):
    return np.empty((view.out_height, view.out_width, channels), np.uint8)


def random_view(rng, image):
    """A view, and what torchvision makes of the same steps, on a tensor or on a Pillow image."""
    view = View.whole(*F.get_size(image))
    for step in ("crop", "flip", "crop", "resize", "flip", "crop", "flip"):
        if rng.random() < (0.1 if step == "resize" else 0.5):
            continue
        height, width = F.get_size(image)
        if step == "crop":
            size = rng.randint(1, height), rng.randint(1, width)
            box = (rng.randint(0, height - size[0]), rng.randint(0, width - size[1]), *size)
            view, image = view.cropped(*box), F.crop(image, *box)
        elif step == "flip":
            view, image = view.mirrored(), F.horizontal_flip(image)
        else:
            size = [rng.choice([side, rng.randint(1, 20), rng.randint(1, 260)]) for side in (height, width)]
            how = rng.choice([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
            view = view.resized(*size, how.value == "bicubic", torch.is_tensor(image))
            image = F.resize(image, size, how)
    return view, image


@needs_avx2
@needs_uint8_resize
def test_the_c_resize_is_in_use_where_it_can_be():
    assert None not in (run.variants[run.PILLOW_RESIZE], run.variants[run.TORCH_RESIZE])


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("on_pillow", [True, pytest.param(False, marks=needs_uint8_resize)])
@pytest.mark.parametrize("in_c", [True, False])
def test_any_view_equals_torchvision(in_c, on_pillow, monkeypatch):
    rng, noise = random.Random(0), np.random.default_rng(0)
    if not in_c:
        switch_off(monkeypatch)
    for _ in range(1000 if in_c else 200):
        pixels = noise.integers(
            0, 256, (rng.randint(1, 200), rng.randint(1, 300), rng.choice([3, 3, 1])), np.uint8
        )
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        view, expected = random_view(rng, F.to_pil_image(image) if on_pillow else image)
        out = blank(view, pixels.shape[2])
        top, left, bottom, right = view.reach()
        run.run(pixels[top:bottom, left:right], [view], out, top, left)
        assert np.array_equal(out, np.atleast_3d(expected if on_pillow else expected.permute(1, 2, 0))), view


@needs_avx2
@pytest.mark.parametrize("how", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
@needs_uint8_resize
def test_the_weights_round_as_torchs_do_for_every_usual_size(how):
    line = np.random.default_rng(0).integers(0, 256, (3, 4100, 3), np.uint8)
    for width in (*range(1, 700), *range(700, 4100, 37)):
        for target in (224, 256):
            view = View.whole(3, width).resized(3, target, how.value == "bicubic", as_torch=True)
            run.run(line[:, :width], [view], out := blank(view))
            expected = F.resize(torch.from_numpy(line[:, :width]).permute(2, 0, 1), [3, target], how)
            assert np.array_equal(out, expected.permute(1, 2, 0).numpy()), view


def test_a_draft_is_within_35_db_on_every_photo(shared, without_own_decoder):
    rng, worst, drafted = random.Random(0), {}, defaultdict(int)
    for path in sorted([*shared.glob("photos/*/*.jpg"), *shared.glob("large/*/*.jpg")]):
        jpeg, (width, height) = path.read_bytes(), Image.open(path).size
        whole, seek = View.whole(height, width), build_index(jpeg)
        rows, columns = rng.randint(height // 2, height), rng.randint(width // 2, width)
        crop = whole.cropped(rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns)
        for view, side in ((whole, 224), (whole, 112), (crop.mirrored(), 224), (crop, 96), (crop, 32)):
            view = view.resized(side, side, False)
            for draft, out in zip((False, True), pair := (blank(view), blank(view))):
                drawer = renderer(draft=draft)
                drawer.render(drawer.cut(jpeg, seek, height, width, view), [view], out)
            error = np.mean((pair[0].astype(float) - pair[1]) ** 2)
            worst[path.name, view] = 10 * np.log10(255**2 / max(error, 1e-9))
            drafted[draft_factor(view) > 1] += error > 0
    assert drafted[True] > 300 and drafted[False] > 20  # at a smaller scale, and in colour alone
    assert min(worst.values()) >= 35, sorted(worst.items(), key=lambda item: item[1])[:5]


def noisy_jpeg(**options):
    pixels = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@needs_avx2
@pytest.mark.parametrize("options", [{}, {"qtables": [[300] * 64]}], ids=["taken", "refused"])
def test_a_piece_has_pillows_pixels_whichever_decoder_takes_it(options):
    jpeg, seconds = noisy_jpeg(**options), defaultdict(float)
    drawer, view = Renderer("RGB", draft=False, seconds=seconds), View.whole(120, 160).cropped(33, 21, 40, 50)
    drawer.render(drawer.cut(jpeg, build_index(jpeg), 120, 160, view), [view], out := blank(view))
    assert np.array_equal(out, np.asarray(Image.open(io.BytesIO(jpeg)))[33:73, 21:71])
    assert ("splice" in seconds) == bool(options)


@needs_avx2
def test_a_draft_gets_a_spliced_jpeg(without_own_decoder):
    jpeg, view = noisy_jpeg(), View.whole(120, 160).cropped(33, 21, 60, 60)
    cut = (jpeg, build_index(jpeg), 120, 160)
    piece = renderer(draft=True).cut(*cut, view.resized(12, 12, False))
    assert not piece.seek
    assert jpegs.read_header(piece.jpeg)[:2] == (piece.height, piece.width) < (120, 160)


@needs_avx2
def test_a_decoder_that_differs_from_simplejpeg_is_not_used(monkeypatch):
    assert jpegs.decodes_regions()
    monkeypatch.setattr(native, "decode", lambda *arguments: arguments[-1].fill(0))
    monkeypatch.setattr(jpegs, "_agrees_with_simplejpeg", jpegs._agrees_with_simplejpeg.__wrapped__)
    jpeg = noisy_jpeg()
    assert not renderer().cut(jpeg, build_index(jpeg), 120, 160, View.whole(120, 160)).seek


@needs_avx2
def test_the_splice_explains_an_index_of_another_jpeg():
    drawer, view = renderer(), View.whole(120, 160).cropped(33, 21, 40, 50)
    with pytest.raises(DamageError, match="does not belong"):
        drawer.decode_piece(drawer.cut(noisy_jpeg(), build_index(noisy_jpeg(quality=50)), 120, 160, view))


def test_awkward_files_decode_as_pillow_shows_them(shared):
    for path in sorted(shared.glob("awkward/*/*")):
        if path.parent.name == "truncated":
            with pytest.raises(DamageError, match="truncated"):
                decode(path.read_bytes()[:-100], upright=False)
            mended = Image.open(io.BytesIO(path.read_bytes() + b"\xff\xd9"))  # Only its end marker is cut.
            assert np.array_equal(decode(path.read_bytes(), upright=False), mended)
            continue
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode.startswith("I"):
            assert np.array_equal(decode(path.read_bytes(), "I;16")[:, :, 0], np.asarray(image)), path
            assert np.array_equal(decode(path.read_bytes())[:, :, 1], np.rint(np.asarray(image) / 257)), path
            continue
        image.info.pop("transparency", None)
        for mode in ("RGB", "L"):
            got = decode(path.read_bytes(), mode, upright=False)
            assert np.array_equal(got, np.atleast_3d(image.convert(mode))), path


@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 5, 1), (33, 31, 4), (1500, 1500, 3)])
@pytest.mark.parametrize("low", [0, 255])
def test_sums_equal_numpys(shape, low):
    pixels = np.random.default_rng(0).integers(low, 256, shape, np.uint8)
    flat = pixels.reshape(-1, shape[2]).astype(np.int64).T
    assert image_sums(pixels).tolist() == [[c.size, c.sum(), c @ c, c.min(), c.max()] for c in flat]
