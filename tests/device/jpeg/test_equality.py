"""The kernels give the CPU path's bytes."""

import io
import platform
import random
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from shardkit import native
from shardkit.device.jpeg.cases import on_cpu
from shardkit.device.jpeg.pack import SCRATCH_CAP, UncoveredError, pack_jpeg, pack_pixels
from shardkit.device.levels import as_levels
from shardkit.images.jpeg import build_index, decode_jpeg, plain_header
from shardkit.images.program import Op
from shardkit.images.source import Original
from shardkit.images.view import View
from shardkit.transforms import hooks
from shardkit.transforms.lazy_pillow import lazy_image
from shardkit.transforms.lazy_tensor import record_of
from shardkit.transforms.recording import SampleRun, running
from tests.device.backends import no_waiting
from tests.device.jpeg.batches import assert_jpeg, assert_views, joined, results
from tools.bench.transforms import TRANSFORMS
from tools.kernels.samples import random_jpeg, random_pixels, random_program

ROUNDS_OTHERWISE = "rounds another way here"


def covered(programs, pixels):
    """Leaves out the programs that the installed Pillow or torch sends to the reference."""
    for ops in programs:
        try:
            pack_pixels(pixels, [ops])
        except UncoveredError as error:
            assert ROUNDS_OTHERWISE in str(error), ops
        else:
            yield ops


def programs_for(rng, pixels, count):
    programs = [random_program(rng, *pixels.shape) for _ in range(count)]
    return list(covered(programs, pixels)) or [(View.whole(*pixels.shape[:2]),)]


def test_the_built_in_cases(kernels):
    kernels.check()


@pytest.mark.parametrize("channels", [1, 3])
def test_random_programs(kernels, channels):
    for seed in range(300):
        pixels = random_pixels(rng := Random(seed), channels)
        programs = programs_for(rng, pixels, 3)
        assert_views(kernels, pack_pixels(pixels, programs), pixels, programs)


def test_random_jpegs(kernels):
    for seed in range(600):
        jpeg = random_jpeg(rng := Random(seed))
        programs = [ops[:1] for ops in programs_for(rng, decode_jpeg(jpeg), rng.choice((1, 1, 2)))]
        assert_jpeg(kernels, jpeg, programs, tile=rng.choice((0, 1, 2, 3, 7)))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the kernels overflow as x86 does")
def test_jpegs_whose_coefficients_overflow(kernels):
    for seed in range(200):
        jpeg = random_jpeg(rng := Random(seed))
        at = jpeg.index(b"\xff\xdb") + 5
        jpeg = jpeg[:at] + rng.randbytes(64) + jpeg[at + 64 :]
        assert_jpeg(kernels, jpeg, [(View.whole(*native.jpeg_size(jpeg)),)])


def test_real_jpegs(kernels, shared):
    paths = [path for name in ("photos", "awkward") for path in sorted((shared / name).rglob("*.jp*g"))]
    indexed = [jpeg for path in paths if build_index(jpeg := path.read_bytes()) and plain_header(jpeg, True)]
    refused = 0
    for seed, jpeg in enumerate(indexed):
        pixels = decode_jpeg(jpeg)
        programs = programs_for(Random(seed), pixels, 1) if seed % 4 else [(View.whole(*pixels.shape[:2]),)]
        try:
            assert_views(kernels, pack_jpeg(jpeg, build_index(jpeg), programs), pixels, programs)
        except UncoveredError as error:
            assert "not YCbCr" in str(error)
            refused += 1
    assert len(indexed) > 50 and refused < len(indexed) / 20


@pytest.mark.parametrize("recipe", ["jitter", "randaug", "timm", "simclr", "dino", "cifar"])
def test_the_recipes(kernels, shared, recipe):
    if recipe == "timm":
        pytest.importorskip("timm")
    transform = TRANSFORMS[recipe]()
    jpegs = [
        jpeg
        for path in sorted((shared / "photos").rglob("*.jpg"))[::12]
        if build_index(jpeg := path.read_bytes())
    ]
    assert jpegs
    for seed, jpeg in enumerate(jpegs):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        source = Original(decode_jpeg(jpeg))
        with hooks.diverted(trails=False), running(SampleRun(source)):
            views = transform(lazy_image(source.program()))
            programs = [record_of(view).images for view in (views if isinstance(views, list) else [views])]
        assert all(program.source is source for program in programs)
        assert_jpeg(kernels, jpeg, [program.ops for program in programs])


def test_the_hue_of_every_colour(kernels):
    pixels = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].copy()
    programs = [(View.whole(4096, 4096), (Op.HUE, 77))]
    assert_views(kernels, pack_pixels(pixels, programs), pixels, programs)


def test_any_table_numbers_and_wide_quantisers(kernels):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", qtables=[[3] * 63 + [300], [5] * 64, [9] * 64])
    jpeg, at = bytearray(file.getvalue()), 2
    while True:
        marker, size = jpeg[at + 1], int.from_bytes(jpeg[at + 2 : at + 4])
        if marker in (0xC4, 0xDB):
            jpeg[at + 4] ^= 3
        if marker in (0xC0, 0xC1):
            jpeg[at + 12 : at + 19 : 3] = bytes(number ^ 3 for number in jpeg[at + 12 : at + 19 : 3])
        if marker == 0xDA:
            jpeg[at + 6 : at + 11 : 2] = bytes(numbers ^ 0x33 for numbers in jpeg[at + 6 : at + 11 : 2])
            break
        at += 2 + size
    assert np.array_equal(decode_jpeg(bytes(jpeg)), decode_jpeg(file.getvalue()))
    assert_jpeg(kernels, bytes(jpeg), [(View.whole(40, 56),)])


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rows_layouts_and_levels(kernels, dtype, planar):
    images = np.random.default_rng(0).integers(0, 256, (3, 50, 60, 3), np.uint8)
    programs = [(View.whole(50, 60).mirrored(),), (View.whole(50, 60).cropped(1, 2, 7, 9), (Op.GREY, 1))]
    photos = [pack_pixels(image, programs) for image in images]
    table = torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    orders = [2, 0, 0, 1], [1, 2]
    outputs = [[(photos[i], view) for i in order] for view, order in enumerate(orders)]
    ours = results(kernels, outputs, [as_levels(table), as_levels(table[:1])], planar)
    for out, ops, order in zip(ours, programs, orders):
        levels = torch.from_numpy(np.stack([on_cpu(images[i], ops) for i in order])).long()
        assert out.is_contiguous(memory_format=torch.contiguous_format if planar else torch.channels_last)
        assert torch.equal(out.cpu(), table[torch.arange(levels.shape[3]), levels].permute(0, 3, 1, 2))


def test_a_batch_of_large_photos_runs_in_portions(kernels):
    """Two corners make a photo need all its pixels, with little else to do."""
    corners = [
        (View.whole(4000, 6000).cropped(y, x, 8, 8), (Op.EQUALIZE,)) for y, x in ((0, 0), (3992, 5992))
    ]
    images = [
        np.random.default_rng(i).integers(0, 256, (40, 6000, 1), np.uint8).repeat(100, 0) for i in range(3)
    ]
    photos = [pack_pixels(image, corners) for image in images]
    plan, buffer = joined([[(photo, view) for photo in photos[::step]] for view, step in enumerate((1, -1))])
    assert plan.scratch <= SCRATCH_CAP < 3 * 4 * 4000 * 6000
    for out, ops, step in zip(
        kernels.run(plan, buffer.to(kernels.device), [None] * 2, False), corners, (1, -1)
    ):
        assert np.array_equal(out.permute(0, 2, 3, 1).cpu(), [on_cpu(image, ops) for image in images[::step]])


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["cuda"], indirect=True)
def test_a_run_keeps_to_the_current_stream_and_never_waits(kernels):
    jpeg = random_jpeg(Random(0))
    plan, buffer = joined(
        [[(pack_jpeg(jpeg, build_index(jpeg), [(View.whole(*native.jpeg_size(jpeg)),)]), 0)]]
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        source = buffer.cuda()
        data = torch.zeros_like(source)
        kernels.run(plan, source, [None], False)
        with no_waiting():
            (out,) = kernels.run(plan, data.copy_(source), [None], False)
    assert np.array_equal(out[0].permute(1, 2, 0).cpu(), decode_jpeg(jpeg))
