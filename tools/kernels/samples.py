"""Random JPEGs and programs, for the tests and the fuzzer."""

import io
import math
from random import Random
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardkit.images.program import Op, Operation, Operations, shape_after
from shardkit.images.view import Border, Padding, UpsideDown, View

_BLENDS = (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.SHARPNESS)


def random_side(rng: Random) -> int:
    return rng.randint(1, rng.choice((6, 20, 70, 70, 130)))


def random_pixels(rng: Random, channels: int = 3) -> NDArray[np.uint8]:
    """Noise of any range and coarseness."""
    height, width, low, grain = (
        random_side(rng),
        random_side(rng),
        rng.choice((0, 0, 90)),
        rng.choice((1, 1, 5)),
    )
    high = rng.choice((256, 256, 140, low + 1))
    noise = np.random.default_rng(rng.getrandbits(32)).integers(
        low, high, (height, width, channels), np.uint8
    )
    return noise.repeat(grain, 0)[:height].repeat(grain, 1)[:, :width].copy()


def random_jpeg(rng: Random) -> bytes:
    pixels, quality = random_pixels(rng), rng.choice((5, 50, 90, 100))
    if rng.random() < 0.4:
        return simplejpeg.encode_jpeg(
            pixels, quality, "RGB", rng.choice(("420", "422", "444", "440", "Gray"))
        )
    image = Image.fromarray(pixels).convert(rng.choice(("RGB", "RGB", "RGB", "L")))
    options = {"subsampling": rng.randrange(3), "restart_marker_blocks": rng.choice((0, 1, 2, 5, 11))}
    image.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=rng.random() < 0.5, **options)
    return file.getvalue()


def random_program(rng: Random, height: int, width: int, channels: int = 3) -> Operations:
    ops: list[Operation] = [_view(rng, height, width)]
    shape = shape_after(ops[0], height, width, channels)
    for _ in range(rng.choice((0, 1, 1, 2, 4, 14))):
        ops.append(_op(rng, *shape))
        shape = shape_after(ops[-1], *shape)
    return tuple(ops)


def _cropped(rng: Random, view: View) -> View:
    if rng.random() < 0.4:
        return view
    height, width = rng.randint(1, view.out_height), rng.randint(1, view.out_width)
    return view.cropped(
        rng.randint(0, view.out_height - height), rng.randint(0, view.out_width - width), height, width
    )


def _view(rng: Random, height: int, width: int) -> View:
    view = _cropped(rng, View.whole(height, width))
    view = view.mirrored() if rng.random() < 0.4 else view
    if rng.random() < 0.3 or view.height > 100 * view.width:
        return view
    size = [side if rng.random() < 0.15 else random_side(rng) for side in (view.height, view.width)]
    view = _cropped(rng, view.resized(size[0], size[1], rng.random() < 0.5, rng.random() < 0.3))
    return view.mirrored() if rng.random() < 0.4 else view


def _matrix(rng: Random) -> tuple[float, ...]:
    """Round shears and shifts put many results on a whole number, where rounding shows."""
    angle, x, y = rng.uniform(-3, 3), rng.uniform(-20, 20), rng.uniform(-20, 20)
    return rng.choice(
        (
            (math.cos(angle), math.sin(angle), x, -math.sin(angle), math.cos(angle), y),
            (1, round(angle / 5, 1), 0, 0, 1, 0),
            (1, 0, 0, round(angle / 5, 2), 1, 0),
            (1, 0, x, 0, 1, 0),
            (1, 0, round(x), 0, 1, round(y)),
            (angle, 0, x, 0, rng.uniform(0.2, 2), y),
        )
    )


def _op(rng: Random, height: int, width: int, channels: int) -> Operation:
    fill, top, left = tuple(rng.randbytes(3)), rng.randrange(9), rng.randrange(9)
    border = Border(levels=fill[: rng.choice((1, channels))])
    kernel = tuple(2 * rng.randrange(min(side, 12)) + 1 for side in (width, height))
    choices: list[Any] = [
        _view(rng, height, width),
        Padding(top, left, height + top + rng.randrange(9), width + left + rng.randrange(9), border),
        UpsideDown(height, width),
        (Op.TRANSPOSE, rng.choice((2, 4, 5, 6))),  # Programs have views for the other three.
        *[(Op.WARP, random_side(rng), random_side(rng), _matrix(rng), how, fill) for how in (0, 2, 3)],
        (Op.TABLE, rng.randbytes(256 * channels)),
        *[(code, rng.choice((rng.uniform(0, 2), rng.randrange(20) / 10, -0.5, 1000.0))) for code in _BLENDS],
        (Op.GREY, rng.choice((1, 3))),
        (Op.AUTOCONTRAST,),
        (Op.EQUALIZE,),
        (Op.BLUR, rng.choice((0, rng.uniform(0, 3), 32)), rng.uniform(0, 3)),
        (Op.TORCH_BLUR, kernel, (rng.uniform(0.1, 4), rng.uniform(0.1, 4))),
    ]
    if channels == 3:
        choices += [(Op.HUE, rng.randrange(256)), (Op.PERMUTE, tuple(rng.choices(range(3), k=3)))]
    return rng.choice(choices)
