"""A small case of everything that the kernels do, with the CPU path's result, to check a GPU before its first use."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from shardkit import native
from shardkit.device.jpeg.pack import Photo, UncoveredError, pack_jpeg, pack_pixels
from shardkit.images.codecs import Pixels
from shardkit.images.jpeg import decode_jpeg
from shardkit.images.program import Op, Operation, Operations, shape_after
from shardkit.images.run import run
from shardkit.images.view import Border, Padding, UpsideDown, View

_SIZE = (61, 83)  # That is several blocks of threads, and no whole number of MCUs.
_WHOLE = View.whole(*_SIZE)
_SKEW, _ZOOM = (0.9137, 0.3119, -2.7183, -0.2861, 1.0472, 3.1416), (0.7, 0, -3.3, 0, 1.3, 2.1)
_OPS: list[Operation] = [
    _WHOLE.mirrored().resized(70, 40, False).cropped(3, 5, 60, 30),
    _WHOLE.resized(20, 90, True).mirrored(),
    _WHOLE.resized(33, 47, True, as_torch=True),
    Padding(2, 3, 70, 90, Border(levels=(9, 99, 199))),
    UpsideDown(*_SIZE),
    (Op.TRANSPOSE, Image.Transpose.ROTATE_90),
    *[(Op.WARP, 50, 70, matrix, how, (9, 99, 199)) for matrix in (_SKEW, _ZOOM) for how in (0, 2, 3)],
    (Op.TABLE, bytes(7 * i % 251 for i in range(768))),
    *[(code, x) for code in (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.SHARPNESS) for x in (0.3, 1.6)],
    (Op.HUE, 231),
    (Op.GREY, 1),
    (Op.AUTOCONTRAST,),
    (Op.EQUALIZE,),
    (Op.PERMUTE, (2, 0, 1)),
    (Op.BLUR, 0.4, 2.9),
    (Op.TORCH_BLUR, (9, 23), (0.7, 1.9)),
]


def built_in() -> Iterator[tuple[str, tuple[Photo, int], Pixels]]:
    """Each case's name, its row for `join`, and its pixels."""
    pixels = np.random.default_rng(0).integers(3, 250, (*_SIZE, 3), np.uint8)
    grey = pixels[:, :, :1].copy()
    yield "grey pixels", (pack_pixels(grey, [(_WHOLE,)]), 0), grey
    crop = _WHOLE.cropped(17, 33, 44, 50)
    for name, jpeg in _jpegs(pixels):
        photo = pack_jpeg(jpeg, native.build_index(jpeg, 2), [(crop,)])
        yield f"a JPEG with {name}", (photo, 0), on_cpu(decode_jpeg(jpeg), (crop,))
    for op in _OPS:
        try:
            photo = pack_pixels(pixels, [(_WHOLE, op)])
        except UncoveredError:  # The installed Pillow or torch rounds it another way, so no GPU gets it.
            continue
        name = Op(op[0]).name if type(op) is tuple else type(op).__name__
        yield name, (photo, 0), on_cpu(pixels, (_WHOLE, op))


def on_cpu(pixels: Pixels, ops: Operations) -> Pixels:
    shape: Any = pixels.shape
    for op in ops:
        shape = shape_after(op, *shape)
    run(pixels, ops, out := np.empty(shape, np.uint8))
    return out


def _jpegs(pixels: Pixels) -> Iterator[tuple[str, bytes]]:
    for sampling in ("420", "422", "444", "440", "Gray"):
        yield f"{sampling} sampling", simplejpeg.encode_jpeg(pixels, 90, "RGB", sampling)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", optimize=True, restart_marker_blocks=3)
    yield "restart markers", file.getvalue()
