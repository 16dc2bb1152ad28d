"""What Pillow and torchvision themselves make of each operation of `native.run`, and seeded operations."""

import functools
import math
import platform

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional as classic
from torchvision.transforms.v2 import functional as F

VIEW, PAD, TRANSPOSE, WARP, TABLE, BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE, GREY = range(11)
AUTOCONTRAST, EQUALIZE, PERMUTE, BLUR, TORCH_BRIGHTNESS, TORCH_CONTRAST, TORCH_SATURATION = range(11, 18)
TORCH_SHARPNESS, TORCH_HUE, TORCH_GREY, TORCH_AUTOCONTRAST, TORCH_BLUR, TORCH_WARP = range(18, 24)
ACROSS_FIRST, DOWN_FIRST, TORCH_ROUNDING = range(3)
NEAREST, BILINEAR, BICUBIC = 0, 2, 3
# Pillow's builds for Arm fuse multiply-adds, which decides the many ties of a round shear another way.
UNFUSED = platform.machine() in ("x86_64", "AMD64")

_ENHANCERS = {
    BRIGHTNESS: ImageEnhance.Brightness,
    CONTRAST: ImageEnhance.Contrast,
    SATURATION: ImageEnhance.Color,
    SHARPNESS: ImageEnhance.Sharpness,
}
_ON_TENSORS = {
    TORCH_BRIGHTNESS: F.adjust_brightness,
    TORCH_CONTRAST: F.adjust_contrast,
    TORCH_SATURATION: F.adjust_saturation,
    TORCH_SHARPNESS: F.adjust_sharpness,
    TORCH_HUE: F.adjust_hue,
    TORCH_GREY: F.rgb_to_grayscale,
    TORCH_AUTOCONTRAST: F.autocontrast,
    TORCH_BLUR: F.gaussian_blur,
}


def theirs(pixels, ops):
    return functools.reduce(_apply, ops, pixels)


def on_tensor(step, pixels, *args, **kwargs):
    return step(torch.from_numpy(pixels.copy()).permute(2, 0, 1), *args, **kwargs).permute(1, 2, 0).numpy()


def _apply(pixels, op):
    code, *args = op
    if code in _ON_TENSORS:
        return on_tensor(_ON_TENSORS[code], pixels, *args)
    if code == VIEW:
        return _view(pixels, *args)
    return _to_array(_on_pillow(_to_image(pixels), code, *args))


def _to_image(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_array(image):
    return np.asarray(image).reshape(image.height, image.width, -1)


def _on_pillow(image, code, *args):
    channels = len(image.getbands())
    if code in _ENHANCERS:
        return _ENHANCERS[code](image).enhance(*args)
    if code == PAD:
        top, left, height, width, fill = args
        result = Image.new(image.mode, (width, height), fill[:channels])
        result.paste(image, (left, top))
        return result
    if code == WARP:
        height, width, matrix, how, fill = args
        return image.transform(
            (width, height), Image.Transform.AFFINE, matrix, how, fillcolor=fill[:channels]
        )
    if code == HUE:
        hue, *rest = image.convert("HSV").split()
        return Image.merge("HSV", (hue.point(lambda level: (level + args[0]) % 256), *rest)).convert("RGB")
    return {
        TRANSPOSE: image.transpose,
        TABLE: lambda table: image.point(list(table)),
        GREY: lambda channels: classic.rgb_to_grayscale(image, channels),
        AUTOCONTRAST: lambda: ImageOps.autocontrast(image),
        EQUALIZE: lambda: ImageOps.equalize(image),
        PERMUTE: lambda order: Image.merge("RGB", [image.getchannel(c) for c in order]),
        BLUR: lambda *radii: image.filter(ImageFilter.GaussianBlur(radii)),
    }[code](*args)


def _view(pixels, rows, columns, bicubic, rounding):
    (top, tall, height, y, rows), (left, wide, width, x, columns, before, after) = rows, columns
    pixels = pixels[int(top) : math.ceil(top + tall), int(left) : math.ceil(left + wide)]
    top, left = top % 1, pixels.shape[1] - left % 1 - wide if before else left % 1
    pixels, how = pixels[:, ::-1] if before else pixels, BICUBIC if bicubic else BILINEAR
    if rounding == TORCH_ROUNDING:
        pixels = on_tensor(F.resize, pixels, [height, width], how)
    else:
        image = _to_image(pixels)
        for across in (rounding == ACROSS_FIRST, rounding == DOWN_FIRST):  # so any Pillow takes that order
            if across:
                image = image.resize((width, image.height), how, (left, 0, left + wide, image.height))
            else:
                image = image.resize((image.width, height), how, (0, top, image.width, top + tall))
        pixels = _to_array(image)
    return pixels[y : y + rows, x : x + columns][:, :: -1 if after else 1]


def draw(rng, code, shape):
    """An operation that an image of this shape can take, with the parameters that make ties among them."""
    height, width, channels = shape
    fill = tuple(rng.randbytes(3))
    if code in (HUE, PERMUTE) and channels == 1:
        return (GREY, 3)
    if code == VIEW:
        return draw_view(rng, shape, rng.randrange(2))
    if code == PAD:
        top, left, bottom, right = (rng.choice([0, 1, 4, 19]) for _ in range(4))
        return (PAD, top, left, top + height + bottom, left + width + right, fill)
    if code == WARP:
        size = rng.choice([(height, width), (rng.randint(1, 9), rng.randint(1, 300))])
        return (WARP, *size, rng.choice(matrices(rng)), rng.choice([NEAREST, BILINEAR, BICUBIC]), fill)
    if code == BLUR:
        radii = [
            rng.choice([0, rng.uniform(0.1, 2), rng.uniform(0, 9), rng.randint(1, 32)]) for _ in range(2)
        ]
        return (BLUR, radii[0], rng.choice(radii))
    if code == TABLE:
        return (TABLE, rng.choice([rng.randbytes(256 * channels), rng.randbytes(256) * channels]))
    choices = {
        TRANSPOSE: range(7),
        HUE: range(256),
        GREY: (1, 3),
        TORCH_GREY: (1, 3),
        PERMUTE: [tuple(rng.choices(range(3), k=3))],
        TORCH_HUE: [-0.5, 0.0, 0.5, 1 / 6, -1e-9, *(rng.uniform(-0.5, 0.5) for _ in range(5))],
    }
    factors = [0.0, 0.3, 0.37, 1.0, 1.1, 1.9, 40.0, 300.0, *(rng.uniform(0, 2) for _ in range(8))]
    if code in _ENHANCERS:
        factors += [-0.7, -1e4, 1e30, 1e-30]
    if code in (AUTOCONTRAST, EQUALIZE, TORCH_AUTOCONTRAST):
        return (code,)
    return (code, rng.choice(choices.get(code, factors)))


def draw_view(rng, shape, rounding):
    def axis(side):
        parts = 1 if rounding == TORCH_ROUNDING else rng.choice([1, 1, 8])  # A draft's edges are in eighths.
        start = rng.choice([0, rng.randrange(side * parts)])
        extent = rng.choice([side * parts - start, rng.randint(1, side * parts - start)]) / parts
        resized = max(rng.choice([int(extent), int(extent) // 2, 2 * int(extent), rng.randint(1, 99), 3]), 1)
        first = rng.choice([0, rng.randrange(resized)])
        return (
            start / parts,
            extent,
            resized,
            first,
            rng.choice([resized - first, (resized - first + 1) // 2]),
        )

    before, after, bicubic = (rng.random() < 0.5 for _ in range(3))
    return (VIEW, axis(shape[0]), (*axis(shape[1]), before, after), bicubic, rounding)


def matrices(rng):
    shift, shear = rng.uniform(-9, 9), rng.choice([0.3, -0.2]) if UNFUSED else 0.25
    cosine, sine = math.cos(shift / 9), math.sin(shift / 9)
    return [
        (1, shear, 0, 0, 1, 0),
        (1, 0, 0, shear, 1, 0),
        (1, 0, shift, 0, 1, 0),
        (1, 0, 2, 0, 1, shift),
        (1, 0, -3, 0, 1, 1),
        (-0.5, 0, 9, 0, 1, -1),
        (0.5, 0, 0, 0, 2, 0),
        (0.1, 0, shift, 0, 0.7, 0),
        (cosine, sine, shift, -sine, cosine, 3),
        (0.6, 0.8, 0, -0.8, 0.6, 20) if UNFUSED else (0, 1, 0, -1, 0, 20),
        [rng.uniform(-1.5, 1.5) * scale for scale in (1, 1, 20) * 2],
    ]
