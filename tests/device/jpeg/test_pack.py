"""What the host refuses, and what it sends."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from shardkit import native
from shardkit.device.jpeg.pack import UncoveredError, join, pack_jpeg, pack_pixels
from shardkit.images.program import Op
from shardkit.images.run import PILLOW_RESIZE, variants
from shardkit.images.view import Border, Padding, View
from tests import extension
from tests.device.jpeg.batches import joined

PIXELS = np.random.default_rng(0).integers(0, 256, (320, 240, 3), np.uint8)
WHOLE = View.whole(320, 240)


def indexed(**options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue(), native.build_index(file.getvalue(), 1)


@pytest.mark.parametrize(
    ("ops", "reason"),
    [
        ((WHOLE, (Op.TORCH_HUE, 0.1)), "no kernel for TORCH_HUE"),
        ((WHOLE, Padding(1, 1, 322, 242, Border("reflect"))), "border"),
        ((WHOLE, (Op.GREY, 1), Padding(1, 1, 322, 242, Border(levels=(1, 2, 3)))), "border"),
        ((WHOLE.cropped(0, 0, 320, 3).resized(9, 9, False),), "narrow"),
        ((WHOLE.resized(9000, 9000, False),), "too large"),
        ((WHOLE.cropped(1, 0, 320, 240),), "range"),
        ((WHOLE.cropped(0, 0, 9, 9), WHOLE), "range"),
        ((WHOLE, (Op.BLUR, 33.0, 1.0)), "range"),
        ((WHOLE, (Op.BRIGHTNESS, float("nan"))), "range"),
        ((WHOLE, (Op.TABLE, bytes(256))), "range"),
        (((Op.EQUALIZE,),), "range"),
        ((WHOLE, *[(Op.EQUALIZE,)] * 5000), "too many"),
    ],
)
def test_an_uncovered_program_has_its_reason(ops, reason):
    with pytest.raises(UncoveredError, match=reason):
        pack_jpeg(*indexed(), [ops])


@pytest.mark.parametrize(("kind", "op"), [(PILLOW_RESIZE, WHOLE.resized(9, 9, False)), (Op.HUE, (Op.HUE, 3))])
def test_what_the_cpu_leaves_to_the_reference_is_uncovered(monkeypatch, kind, op):
    monkeypatch.setitem(variants, kind, None)
    with pytest.raises(UncoveredError, match="rounds another way"):
        pack_pixels(PIXELS, [(WHOLE, op)])


def test_an_uncovered_source_has_its_reason(monkeypatch):
    jpeg, seek = indexed()
    for file, index, reason in (
        (jpeg, b"", "no seek index"),
        (jpeg[:-9], seek, "damaged seek index"),
        (jpeg, seek[:40] + b"\xff" * 40 + seek[80:], "damaged seek index"),
        (jpeg.replace(b"\xff\xc0", b"\xff\xc2", 1), seek, "header"),
        (jpeg.replace(b"\xff\xdb", b"\xff\xfe", 1), seek, "quantisation"),
        (*indexed(keep_rgb=True), "not YCbCr"),
    ):
        with pytest.raises(UncoveredError, match=reason):
            pack_jpeg(file, index, [(WHOLE,)])
    with pytest.raises(UncoveredError, match="8-bit"):
        pack_pixels(PIXELS.astype(np.uint16), [(WHOLE,)])
    extension.switch_off(monkeypatch)
    with pytest.raises(UncoveredError, match="no C extension"):
        pack_jpeg(jpeg, seek, [(WHOLE,)])


def test_only_what_the_views_read_is_copied():
    jpeg, seek = indexed(quality=95)
    window = WHOLE.resized(160, 120, True).cropped(70, 50, 20, 20)
    assert len(pack_jpeg(jpeg, seek, [(window,)])) < len(jpeg) / 6
    assert len(pack_pixels(PIXELS, [(window,)])) < PIXELS.size / 20


def test_photos_and_plans_pickle_and_a_photo_is_sent_once():
    photo = pickle.loads(
        pickle.dumps(pack_jpeg(*indexed(), [(WHOLE,), (WHOLE.resized(9, 8, False), (Op.GREY, 1))]))
    )
    plan, buffer = joined([[(photo, 0)] * 3, [(photo, 1)]])
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert plan.shapes == [(3, 320, 240, 3), (1, 9, 8, 1)]
    assert len(photo) < len(buffer) == plan.size < len(photo) + 1000


def test_join_refuses_bad_rows_and_buffers():
    photo = pack_pixels(PIXELS, [(WHOLE,), (WHOLE, (Op.GREY, 1))])
    for outputs in ([[(photo, 0), (photo, 1)]], [[(photo, 2)]], [[(photo, -1)]], [[(photo, 0)], []]):
        with pytest.raises(ValueError, match="output"):
            joined(outputs)
    with pytest.raises(ValueError, match="too small"):
        join([[(photo, 0)]], lambda size: np.empty(size - 1, np.uint8))


def test_run_refuses_a_buffer_that_is_not_the_plans(kernels):
    plan, buffer = joined([[(pack_pixels(PIXELS, [(WHOLE,)]), 0)]])
    data = buffer.to(kernels.device)
    for wrong in (data[:-1], torch.cat([data, data])[1:], data.view(torch.int8), data.to("meta")):
        with pytest.raises(ValueError, match="buffer"):
            kernels.run(plan, wrong, [None], False)


def test_packing_does_not_load_torch():
    code = "import sys, shardkit.device.jpeg.pack; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
