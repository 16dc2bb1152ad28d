"""A program gives the bytes of its operations in turn, however it is folded and whatever runs it."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from shardkit import native
from shardkit.images import reference, run
from shardkit.images.pillow_memory import core_of, pixels_of
from shardkit.images.program import Op
from shardkit.images.source import Original
from shardkit.images.view import Border, Padding, UpsideDown, View
from tests.extension import switch_off
from tests.pictures import pictures

pytestmark = pytest.mark.usefixtures("one_thread")
needs_c = pytest.mark.skipif(not native.BUILT, reason="the extension is not built")
BLENDS = [Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.SHARPNESS]
TORCH_BLENDS = [Op.TORCH_BRIGHTNESS, Op.TORCH_CONTRAST, Op.TORCH_SATURATION]


@pytest.fixture(params=[pytest.param("c", marks=needs_c), "reference"])
def either_back_end(request, monkeypatch):
    if request.param == "reference":
        switch_off(monkeypatch)


def random_move(rng, height, width, channels):
    if (kind := rng.random()) < 0.15:
        return UpsideDown(height, width)
    if kind < 0.35:
        top, left, bottom, right = (rng.choice([0, 1, 9]) for _ in range(4))
        border = Border(rng.choice(["constant", "constant", "edge", "reflect"]), (9, 99, 199)[:channels])
        return Padding(top, left, top + height + bottom, left + width + right, border)
    view = View.whole(height, width)
    if rng.random() < 0.7:
        rows, columns = (rng.randint(rng.choice([1, (side + 1) // 2]), side) for side in (height, width))
        view = view.cropped(rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns)
    view = view.mirrored() if rng.random() < 0.4 else view
    if rng.random() < 0.35:
        view = view.resized(rng.randint(4, 60), rng.randint(4, 60), rng.random() < 0.5, rng.random() < 0.3)
        view = view.mirrored() if rng.random() < 0.3 else view
    return view


def random_op(rng, height, width, channels):
    """Any but torch's blur, sharpness and warp, whose ties may differ."""
    matrix = tuple(level + rng.uniform(-0.4, 0.4) for level in (1, 0, 0, 0, 1, 0))
    ops = [
        (Op.TRANSPOSE, rng.choice([Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE])),
        (Op.WARP, height + 2, width + 1, matrix, rng.choice([0, 2, 3]), (9, 99, 199)),
        (Op.TABLE, rng.randbytes(256 * channels)),
        (rng.choice(BLENDS), rng.uniform(0, 2)),
        (rng.choice([Op.AUTOCONTRAST, Op.EQUALIZE]),),
        (Op.GREY, rng.choice([1, 3, 3])),
        (Op.BLUR, rng.uniform(0.1, 2), rng.uniform(0.1, 2)),
    ]
    in_colour = [
        (Op.HUE, rng.randrange(256)),
        (Op.PERMUTE, tuple(rng.sample(range(3), 3))),
        (rng.choice(TORCH_BLENDS), rng.uniform(0, 2)),
        rng.choice([(Op.TORCH_HUE, rng.uniform(-0.5, 0.5)), (Op.TORCH_GREY, 3), (Op.TORCH_AUTOCONTRAST,)]),
    ]
    return rng.choice(ops + in_colour * (channels == 3))


@pytest.mark.usefixtures("either_back_end")
def test_a_folded_program_gives_the_bytes_of_its_steps_in_turn():
    for seed in range(600):
        rng = random.Random(seed)
        shape = (rng.randint(8, 60), rng.randint(8, 60), rng.choice([1, 3, 3]))
        wanted = np.random.default_rng(seed).integers(20, 230, shape, np.uint8)
        program = Original(wanted).program()
        for _ in range(rng.randint(1, 7)):
            moves = rng.random() < 0.6
            step = (random_move if moves else random_op)(rng, *wanted.shape)
            program = program.moved(step) if moves else program.then(step)
            wanted = reference.apply(wanted, step)
        assert program[2:] == wanted.shape, seed
        assert np.array_equal(program.source.look(program), wanted), (seed, program.ops)


@pytest.mark.parametrize(("op", "reach"), [((Op.HUE, 9), (4, 5, 14, 25)), ((Op.EQUALIZE,), (0, 0, 40, 50))])
def test_a_crop_goes_before_an_operation_only_if_that_reads_one_pixel_at_a_time(op, reach):
    program = Original(np.zeros((40, 50, 3), np.uint8)).program().then(op)
    assert program.moved(View.whole(40, 50).cropped(4, 5, 10, 20)).ops[0].reach() == reach


@needs_c
def test_a_kind_that_differs_from_the_installed_library_goes_to_the_reference(monkeypatch):
    pixels, apply = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8), reference.apply
    program = Original(pixels).program().then((Op.HUE, 9)).then((Op.BRIGHTNESS, 0.7)).then((Op.EQUALIZE,))
    monkeypatch.setattr(reference, "apply", lambda pixels, op: apply(pixels, op) ^ (op[0] is Op.BRIGHTNESS))
    monkeypatch.setattr(run, "variants", type(run.variants)())
    for op in program.ops:
        pixels = reference.apply(pixels, op)
    assert np.array_equal(program.source.look(program), pixels)
    assert [kind for kind, variant in run.variants.items() if variant is None] == [Op.BRIGHTNESS]


@needs_c
def test_the_comparisons_draw_nothing():
    state, variants = (torch.get_rng_state().tolist(), random.getstate()), type(run.variants)()
    for kind in *Op, run.PILLOW_RESIZE, run.TORCH_RESIZE:
        assert variants[kind] in (None, False, True)
    assert (torch.get_rng_state().tolist(), random.getstate()) == state


@pytest.mark.usefixtures("either_back_end")
def test_pixels_go_into_pillows_memory_and_come_back_unchanged():
    for picture in pictures():
        for pixels in picture, picture[::-1, ::2]:
            wanted = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
            image = wanted._new(core_of(pixels))
            assert image == wanted
            assert np.array_equal(pixels_of(image), pixels)
