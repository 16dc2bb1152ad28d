"""Seeded pipelines of library steps and users' own. Each is made as Python source, so that it can be read.

A step is a line of a table below. In it, `$name` is a value from `VALUES`, `$(a | b)` is one of those, and a
line that has `x` in it is the body of a lambda. A line ends with `-> form` if it changes the image's form.
The forms are Pillow's modes "RGB" and "L", and tensors: "bytes", "unit" (floats from 0 to 1), "real" (any
float32) and "other" (floats of another width). `-> pillow` is the mode that has the tensor's channels.

torch's blur, sharpness and warps of uint8 are left out, since they may differ in rounding ties.
"""

import copy
import functools
import pickle
import random
import re
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from PIL.ImageOps import autocontrast, equalize, expand, invert, mirror, posterize, solarize
from timm.data import auto_augment, random_erasing
from timm.data import transforms as timm_steps
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as TF
from torchvision.transforms import v2

from tests.transforms.oracle import Seed, Seeded


class Chain:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Module(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.inner = v2.Compose(steps)

    def forward(self, x):
        return self.inner(x)


def closure(steps):
    def run(x):
        return functools.reduce(lambda value, step: step(value), steps, x)

    return run


def behind_lambda(steps):
    pipeline = T.Compose(steps)
    return lambda x: pipeline(x)


def views(container, *steps):
    """Each step gets the same image in turn, so a later one sees what an earlier one edited in place."""

    def run(x):
        made = [step(x) for step in steps]
        if container == "nested":
            return {"first": made[0], "rest": tuple(made[1:]), "count": len(made)}
        return {f"view {n}": view for n, view in enumerate(made)} if container is dict else container(made)

    return run


def when(condition, step):
    return lambda x: step(x) if condition(x) else x


def edited(x, edit):
    edit(x)
    return x


def before_edit(x, derive, edit):
    """What was made from `x` before `x` was edited. A copy keeps its pixels, and a view changes."""
    derived = derive(x)
    edit(x)
    return derived


def after_child_edit(x, derive, edit):
    """`x`, after something made from it was edited."""
    edit(derive(x))
    return x


def inner(x, left, top, right, bottom):
    """A box that lies these shares inside the edges of a Pillow image."""
    return left * x.width, top * x.height, (1 - right) * x.width, (1 - bottom) * x.height


def whole(box):
    return tuple(map(round, box))


def poke(x, colour):
    x.putpixel((0, 0), colour)  # This also makes an image writable that was made of an array.
    pixels = x.load()
    for at in range(min(x.size)):
        pixels[at, at] = colour


def poke_copy(x, colour):
    """Writes through pixel access that was taken before a mirror image was."""
    x = x.copy()
    pixels = x.load()
    before = ImageOps.mirror(x)
    pixels[1, 1] = colour
    return ImageChops.add(before, x, 2)


def draw_later(x, colour):
    """Draws with a pen that was taken before a mirror image was."""
    pen = ImageDraw.Draw(x)
    before = ImageOps.mirror(x)
    pen.line((0, 0, *x.size), colour, 3)
    return Image.blend(before, x, 0.5)


def letterbox(x, colour):
    canvas = Image.new(x.mode, (max(x.size),) * 2, colour)
    canvas.paste(x, ((canvas.width - x.width) // 2, (canvas.height - x.height) // 2))
    return canvas


def assign(x, where, value):
    x[where] = value


def number(low, high):
    return lambda rng, channels: round(rng.uniform(low, high), 3)


def integer(low, high):
    return lambda rng, channels: rng.randint(low, high)


def colour(rng, channels):
    return rng.randrange(256) if channels == 1 else tuple(rng.randrange(256) for _ in range(3))


def member(owner, *names):
    return f"$({' | '.join(f'{owner}.{name}' for name in names if hasattr(NAMES[owner], name))})"


# What the sources may name. The imports that only they use are listed, so that no linter takes them out.
MODULES = {
    "copy": copy,
    "pickle": pickle,
    "np": np,
    "tv_tensors": tv_tensors,
    "TF": TF,
    "F": v2.functional,
    "ImageEnhance": ImageEnhance,
    "ImageFilter": ImageFilter,
    "auto_augment": auto_augment,
    "random_erasing": random_erasing,
    "timm_steps": timm_steps,
}
ENUMS = {"Mode": T.InterpolationMode, "Filter": Image.Resampling, "Turn": Image.Transpose}
BOUND = [Seed, Seeded, autocontrast, equalize, expand, invert, mirror, posterize, solarize]
NAMES = globals() | MODULES | ENUMS | {value.__name__: value for value in BOUND}

VALUES = {
    "lib": "$(T | v2)",
    "fn": "$(TF | F)",
    "flag": "$(True | False)",
    "p": "$(0.5 | 0.8 | 1.0)",
    "side": integer(32, 96),
    "size": "($side, $side)",
    "few": integer(0, 6),
    "level": integer(0, 255),
    "bits": integer(1, 8),
    "share": number(0, 0.14),
    "unit": number(0.05, 0.95),
    "factor": lambda rng, channels: rng.choice([0.0, 1.0, *[round(rng.uniform(0.1, 2), 3)] * 10]),
    "hue": number(-0.5, 0.5),
    "tilt": number(-0.25, 0.25),
    "near": number(0.8, 1.25),
    "shift": number(-9, 9),
    "degrees": number(-180, 180),
    "angle": "$($degrees | $degrees | $degrees | 0 | 90 | 180 | -90)",
    "colour": colour,
    "channels": lambda rng, channels: channels,
    "stats": lambda rng, channels: [round(rng.uniform(0.2, 0.6), 3) for _ in range(channels)],
    "box": "inner(x, $share, $share, $share, $share)",
    "filter": member("Filter", "NEAREST", "BOX", "BILINEAR", "HAMMING", "BICUBIC", "LANCZOS", "MKS2013"),
    "warp": member("Filter", "NEAREST", "BILINEAR", "BICUBIC"),
    "turn": member("Turn", *Image.Transpose.__members__),
    "mode": member("Mode", "BILINEAR", "BILINEAR", "BICUBIC", "NEAREST", "NEAREST_EXACT"),
    "plain": member("Mode", "NEAREST", "BILINEAR"),
    "padding": "$('constant' | 'edge' | 'reflect' | 'symmetric')",
    "draw": "$(lambda y: y.paste($colour, (2, 3, 20, 14)) | lambda y: y.putpixel((1, 2), $colour) "
    "| lambda y: ImageDraw.Draw(y).ellipse((1, 1, 25, 18), $colour) | lambda y: poke(y, $colour) "
    "| lambda y: y.paste(y.crop((0, 0, 12, 9)), ($few, 7)) | lambda y: y.thumbnail($size, $filter))",
    "derive": "$(lambda y: y.copy() | lambda y: y.crop((1, 1, y.width, y.height)) | ImageOps.mirror "
    "| lambda y: y.resize(y.size) | lambda y: y.convert(y.mode) | lambda y: y.rotate(0) | copy.copy "
    "| v2.Resize($size) | v2.RandomHorizontalFlip() | lambda y: ImageEnhance.Brightness(y).enhance($factor) "
    "| lambda y: $fn.resize(y, [y.height, y.width]) | lambda y: $fn.adjust_hue(y, $hue) | ImageOps.invert)",
    "write": "$(lambda y: assign(y, np.s_[:, 2:9, 1:7], 0) | lambda y: y[0].fill_(1) | lambda y: y[..., ::3].zero_() "
    "| lambda y: assign(y.numpy(), np.s_[:, 1:5], 0) | lambda y: F.erase(y, 1, 2, 5, 4, torch.tensor(1), True))",
    "part": "$(lambda y: y[:, 1:, 2:] | lambda y: $fn.crop(y, 1, 1, y.shape[1] - 2, y.shape[2] - 1) "
    "| lambda y: y.clone() | lambda y: y.detach() | $fn.hflip | lambda y: y.transpose(1, 2) | torch.as_tensor "
    "| v2.ToImage() | v2.ToPureTensor() | lambda y: y.to(y.dtype) | lambda y: F.to_dtype(y, y.dtype, True) "
    "| v2.RandomVerticalFlip() | lambda y: F.resize(y, list(y.shape[1:])) | copy.deepcopy)",
}

# These take Pillow images and tensors alike.
GEOMETRY = """
$lib.RandomResizedCrop($size, scale=(0.2, 1.0), interpolation=$mode)
$lib.RandomResizedCrop($side)
$lib.Resize($size, interpolation=$mode)
$lib.Resize($side, max_size=120)
$lib.CenterCrop($($side | $size))
$lib.RandomCrop($size, padding=$(None | $few), pad_if_needed=True)
$lib.Pad($($few | [$few, $few] | [$few, $few, $few, $few]), padding_mode=$padding)
$lib.RandomHorizontalFlip($p)
$lib.RandomVerticalFlip($p)
$lib.RandomChoice([$lib.RandomHorizontalFlip(1), $lib.CenterCrop($side), $lib.Resize($size)])
$lib.RandomOrder([$lib.RandomVerticalFlip(), $lib.Pad($few)])
v2.RandomZoomOut(side_range=(1.0, 1.5), p=$p)
v2.ScaleJitter($size, (0.9, 1.5))
v2.RandomShortestSize([$side, $side], 128)
$fn.$(hflip | vflip)(x)
$fn.crop(x, $few - 3, $few - 3, $side, $side)
$fn.resized_crop(x, $few, $few, $side, $side, list($size), $mode)
$fn.five_crop($fn.resize(x, [50, 60]), [33, 41])[$(0 | 1 | 2 | 3 | 4)]
$(copy.copy | copy.deepcopy)(x)
pickle.loads(pickle.dumps(x))
when(lambda y: F.get_size(y)[0] > F.get_size(y)[1], $fn.vflip)
when(lambda y: isinstance(y, $(Image.Image | torch.Tensor | tv_tensors.Image | np.ndarray)), $fn.hflip)
when(lambda y: type(y) $(== | is) $(Image.Image | torch.Tensor | tv_tensors.Image), $fn.hflip)
when(lambda y: $(random.random() | np.random.rand() | torch.rand(1)) < 0.5, $fn.vflip)
"""

COLOUR = """
$lib.ColorJitter($unit, $unit, $unit, $share)
$lib.RandomApply([$lib.ColorJitter($unit, $unit, $unit, $share)], $p)
$lib.RandomInvert($p)
$lib.RandomAutocontrast($p)
v2.RandomPhotometricDistort(p=$p)
v2.RandomChannelPermutation()
$fn.adjust_$(brightness | contrast | saturation)(x, $factor)
$fn.adjust_hue(x, $hue)
$fn.adjust_gamma(x, $near)
"""

LEVELS = """
$lib.RandomPosterize($bits, $p)
$lib.RandomSolarize($level, $p)
$lib.RandomEqualize($p)
$lib.Pad($few, fill=$level)
v2.Pad($few, fill={$(Image.Image | tv_tensors.Image | torch.Tensor): $level, 'others': $level})
v2.RandomZoomOut({$(Image.Image | tv_tensors.Image): $colour, 'others': 0}, (1.0, 1.5), $p)
"""

LIBRARIES_ON_PILLOW = """
$lib.Resize($size, interpolation=Mode.$(LANCZOS | BOX | HAMMING))
$lib.RandomRotation(45, $plain, expand=$flag, fill=$colour)
$lib.RandomAffine(30, (0.1, 0.2), (0.8, 1.2), 10, $plain, $colour)
$lib.RandomPerspective(0.3, $p, $plain, $colour)
v2.RandomRotation(60, fill={Image.Image: $colour, 'others': 0})
$lib.RandomAdjustSharpness($factor, $p)
$lib.RandomGrayscale($p)
$lib.Grayscale(1) -> L
$lib.Grayscale(3) -> RGB
v2.RGB() -> RGB
$fn.rotate(x, $angle, $plain, $flag)
$fn.affine(x, $angle, [$few, -$few], $near, [$shift, $shift], $plain)
$lib.RandAugment($(1 | 2 | 3), $(5 | 9 | 25), interpolation=$plain, fill=$(None | $level))
$lib.RandAugment()
$lib.TrivialAugmentWide(interpolation=$plain)
$lib.AutoAugment(T.AutoAugmentPolicy.$(IMAGENET | CIFAR10 | SVHN), $plain)
auto_augment.rand_augment_transform('$(rand-m9-mstd0.5-inc1 | rand-m7-n3 | rand-m9-t3a)', {'img_mean': $colour})
auto_augment.auto_augment_transform('$(original | v0 | 3a)', {'img_mean': $colour, 'translate_const': 20})
timm_steps.RandomResizedCropAndInterpolation($side, interpolation='$(bilinear | bicubic | random)')
timm_steps.ResizeKeepRatio($side)
timm_steps.CenterCropOrPad($side)
"""

PILLOW = """
x.crop(whole($box))
x.crop($box)
x.crop((-$few, $shift, x.width + $few, x.height + 9.5))
x.crop((x.width + 2, 0, x.width + 40, 35))
x.resize($size)
x.resize($size, $filter)
x.resize($size, $filter, $box)
x.resize($size, $filter, $(None | whole($box)), reducing_gap=$(1.0 | 1.5 | 3.0))
x.resize($((x.width, $side) | ($side, x.height) | (170, 24) | (24, 170)), $filter)
x.resize((101, 90)).reduce($(2 | 3 | (1, 2)))
x.transpose($turn)
x.rotate($angle, $warp, $flag, fillcolor=$(None | $colour))
x.rotate($angle, $warp, center=($side, $few), translate=($shift, $few))
x.transform($(x.size | $size), Image.Transform.AFFINE, ($near, $tilt, $shift, $tilt, $near, $shift), $warp)
x.transform(x.size, Image.Transform.AFFINE, ($(1 | $near), 0, $shift, 0, 1, $few), $warp, fillcolor=$colour)
x.transform(x.size, Image.Transform.PERSPECTIVE, ($near, $tilt, 2, $tilt, 1, 3, $tilt / 200, 0.001), $warp)
x.transform($size, Image.Transform.EXTENT, $box, $warp)
x.transform($size, Image.Transform.QUAD, (1, 2, $few, x.height, *x.size, x.width - $few, 0), $warp)
x.filter(ImageFilter.GaussianBlur($($factor | $few | ($factor, $unit))))
x.filter(ImageFilter.$(BoxBlur($factor) | UnsharpMask() | MedianFilter(3) | SMOOTH | SHARPEN() | FIND_EDGES))
x.point(lambda v: $(v * $near | 255 - v | v // 3 + $few | 255 * (v > $level)))
x.point([(v * 7 + $few) % 256 for v in range(256 * $channels)])
x.convert('L') -> L
x.convert('RGB') -> RGB
x.convert('$(HSV | YCbCr | RGBA | CMYK | P | 1 | F)').convert('RGB').convert(x.mode)
x.getchannel($channels - 1) -> L
Image.merge(x.mode, x.split()[::-1])
Image.merge('RGB', [x.split()[0], ImageOps.invert(x.split()[-1]), x.convert('L')]) -> RGB
Image.blend(x, ImageOps.flip(x), $factor)
Image.composite(x, ImageOps.mirror(x), x.convert('L'))
Image.frombytes(x.mode, x.size, x.tobytes())
ImageOps.$(mirror | flip | invert | equalize | autocontrast | exif_transpose)
ImageOps.grayscale -> L
ImageOps.autocontrast(x, $(cutoff=$few | cutoff=(1, $few) | ignore=0 | preserve_tone=True))
ImageOps.$(equalize | autocontrast)(x, mask=Image.linear_gradient('L').resize(x.size).point(lambda v: v // 128))
ImageOps.$(solarize(x, $level) | solarize(image=x) | posterize(x, $bits) | crop(x, 2))
ImageOps.expand(x, $($few | ($few, $few) | ($few, $few, $few, $few)), $colour)
ImageOps.$(fit | pad | contain | cover)(x, $size, $filter)
ImageOps.colorize(x.convert('L'), 'navy', 'orange') -> RGB
$(autocontrast | equalize | invert | mirror)
$(posterize(x, $bits) | solarize(x, threshold=$level) | expand(x, border=$few, fill='white'))
ImageEnhance.$(Brightness | Contrast | Color | Sharpness)(x).enhance($factor)
ImageChops.$(add | subtract | multiply | screen | difference | lighter)(x, ImageOps.mirror(x))
ImageChops.$(invert(x) | offset(x, $few, -$few) | duplicate(x))
"""

PILLOW_BY_HAND = """
Image.fromarray(np.asarray(x)[$(:, ::-1 | ::-1 | 2:, :-3)])
Image.fromarray(np.clip(np.array(x) + np.random.normal(0, 9, np.shape(x)), 0, 255).astype(np.uint8))
Image.fromarray(edited(np.array(x), lambda y: assign(y, np.s_[:5], $level)))
when(lambda y: np.asarray(y)[:, :8].mean() > 120, ImageOps.mirror)
when(lambda y: np.sum(y.getpixel((1, 2))) % 2, ImageOps.invert)
when(lambda y: $(np.argmax(y.histogram()) | np.sum(y.getextrema()) | sum(y.getbbox() or ())) % 2, ImageOps.flip)
when(lambda y: y.height > y.width, lambda y: y.rotate(90, expand=True))
when(lambda y: $(y.mode == 'L' | len(y.getbands()) == 3 | y.format is None), ImageOps.flip)
edited(x, $draw)
edited(x, $draw)
before_edit(x, $derive, $draw)
before_edit(x, $derive, $draw)
after_child_edit(x, $derive, $draw)
after_child_edit(x, $derive, $draw)
$(poke_copy | draw_later | letterbox)(x, $colour)
"""

FROM_PILLOW = """
T.ToTensor() -> unit
T.ToTensor() -> unit
TF.to_tensor -> unit
$lib.PILToTensor() -> bytes
v2.ToImage() -> bytes
v2.ToImage() -> bytes
$(TF.pil_to_tensor | F.pil_to_tensor | F.to_image | tv_tensors.Image) -> bytes
T.ToTensor()($(np.array(x) | np.asarray(x, np.float32) / 255)) -> unit
torch.$(as_tensor | from_numpy | tensor)(np.atleast_3d(np.array(x))).permute(2, 0, 1) -> bytes
TF.to_tensor(x).view(-1).flip(0).view($channels, x.height, x.width) -> unit
before_edit(x, $(TF.pil_to_tensor | v2.ToImage()), $draw) -> bytes
before_edit(x, T.ToTensor(), $draw) -> unit
"""

TENSOR = """
x.flip($(-1 | 1 | (1, 2) | 0))
x[$(:, 2:, :-3 | ..., 1:-1 | :, torch.arange(x.shape[1] - 1))]
x.$(permute(0, 2, 1) | transpose(1, 2) | clone() | contiguous() | rot90(1, (1, 2)) | roll($few, 2))
x.contiguous().view($channels, -1).flip(1).view(x.shape)
torch.stack([x, $fn.hflip(x)])[$(0 | 1)]
torch.cat([x, $fn.vflip(x)], $(1 | 2))
torch.$(as_tensor(x) | from_numpy(x.numpy()[:, ::-1].copy()) | maximum(x, x.flip(2)))
when(lambda y: y[0, 1, 2] > y[0, 2, 1], $fn.hflip)
when(lambda y: y.dtype == torch.uint8 and y.ndim == 3 and len(y) == 3, $fn.vflip)
v2.Resize($size, antialias=False)
$lib.RandomErasing($p, value=$(0 | 1), inplace=$flag)
$lib.RandomGrayscale($p)(x).contiguous()
v2.ToPureTensor()
edited(x, $write)
before_edit(x, $part, $write)
before_edit(x, $part, $write)
after_child_edit(x, $part, $write)
after_child_edit(x, $part, $write)
"""

BYTES = """
$(255 - x | x // 2 + $few | x & 240 | x.clamp(40, 200))
$lib.ToPILImage() -> pillow
"""

FROM_BYTES = """
v2.ToDtype(torch.float32, scale=True) -> unit
v2.ToDtype(torch.float32, scale=True) -> unit
$lib.ConvertImageDtype(torch.float32) -> unit
$(x.float() / 255 | x / 255 | x.to(torch.float32).div_(255) | x * (1 / 256) | F.to_dtype(x, scale=True)) -> unit
v2.ToDtype({tv_tensors.Image: torch.float32, 'others': None}, scale=True)(F.to_image(x)) -> unit
v2.ToDtype(torch.float32) -> real
v2.ToDtype(torch.$(float16 | bfloat16 | float64), scale=True) -> other
v2.ToDtype({$(tv_tensors.Image | torch.Tensor): torch.float64, 'others': torch.float16}, scale=$flag) -> other
"""

UNIT = """
$lib.GaussianBlur($(3 | 5))
$lib.RandomAdjustSharpness($factor, $p)
$lib.RandomRotation(30, $plain)
v2.$(RandAugment | TrivialAugmentWide | AutoAugment | AugMix)()(x).clamp(0, 1).contiguous()
$(1 - x | x * $unit | x ** 2 | (x + x.flip(2)) / 2)
$lib.ToPILImage() -> pillow
v2.ToDtype(torch.uint8, scale=True) -> bytes
"""

FLOATS = """
$lib.Normalize($stats, $stats) -> real
$lib.Normalize($stats, $stats) -> real
$lib.Normalize($stats, $stats, inplace=True) -> real
edited(x, $lib.Normalize($stats, $stats, inplace=True)) -> real
before_edit(x, $part, lambda y: $fn.normalize(y, $stats, $stats, inplace=True)) -> real
after_child_edit(x, $part, $lib.Normalize($stats, $stats, inplace=$flag)) -> real
$(x * 2 - 1 | x.sub_(0.5).div_($unit) | x - x.mean() | x + $share * torch.randn(x.shape)) -> real
(x - torch.tensor($stats).view(-1, 1, 1)) / torch.tensor($stats)[:, None, None] -> real
$lib.RandomErasing($p, value=$('random' | $stats), inplace=$flag) -> real
random_erasing.RandomErasing($p, mode='$(const | rand | pixel)', max_count=$(1 | 3), device='cpu') -> real
$(x.half() | x.bfloat16() | x.double()) -> other
v2.ToDtype(torch.$(float16 | bfloat16 | float64), scale=$flag) -> other
"""

OTHER = """
$lib.Normalize($stats, $stats, inplace=$flag)
$lib.Normalize($stats, $stats)
$lib.RandomErasing($p)
$lib.RandomHorizontalFlip($p)
$lib.CenterCrop($side)
x * $near
v2.ToDtype(torch.float32, scale=$flag) -> real
"""

# For each form: its tables with their weights, and the table that leads on to floats.
ON_PILLOW = {GEOMETRY: 4, COLOUR: 2, LEVELS: 1, LIBRARIES_ON_PILLOW: 4, PILLOW: 8, PILLOW_BY_HAND: 3}
TABLES = {
    "pillow": (ON_PILLOW, FROM_PILLOW),
    "bytes": ({GEOMETRY: 3, COLOUR: 2, LEVELS: 2, TENSOR: 4, BYTES: 1}, FROM_BYTES),
    "unit": ({GEOMETRY: 2, COLOUR: 1, TENSOR: 3, UNIT: 2, FLOATS: 3}, FLOATS),
    "real": ({GEOMETRY: 1, TENSOR: 2, FLOATS: 2}, FLOATS),
    "other": ({OTHER: 1}, OTHER),
}
HOLDERS = ["T.Compose", "v2.Compose", "Chain", "Module", "closure", "behind_lambda"]


def alternatives(text, start):
    """The alternatives of the `$(` at `start`, and where it ends."""
    found, depth, begin = [], 0, start + 2
    for at in range(begin, len(text)):
        if depth == 0 and text[at] in "|)":
            found.append(text[begin:at].strip())
            begin = at + 1
            if text[at] == ")":
                return found, begin
        depth += (text[at] == "(") - (text[at] == ")")
    raise ValueError(f"a bracket is not closed in {text}")


def filled(text, rng, channels):
    while match := re.search(r"\$(\(|[a-z]+)", text):
        if match[1] == "(":
            options, end = alternatives(text, match.start())
            value = rng.choice(options)
        else:
            value, end = VALUES[match[1]], match.end()
            value = value if isinstance(value, str) else repr(value(rng, channels))
        text = text[: match.start()] + value + text[end:]
    return text


def step(rng, table, form, channels):
    """The source of one step of a table, and the form and channels that it leaves."""
    line, _, after = rng.choice(table.strip().splitlines()).partition(" -> ")
    source = filled(line, rng, channels)
    source = f"lambda x: {source}" if re.search(r"\bx\b", source) else source
    if after in ("RGB", "L"):
        return source, "pillow", len(after)
    return source, after or form, channels


def steps(rng, count, form, channels, onward):
    """`onward` is each step's chance of being a conversion."""
    made = []
    for _ in range(count):
        weights, conversions = TABLES[form]
        table = conversions if rng.random() < onward else rng.choices([*weights], [*weights.values()])[0]
        source, form, channels = step(rng, table, form, channels)
        made.append(source)
    return made, form, channels


def call(name, items, brackets="[]"):
    lines = "".join(f"    {line}\n" for item in items for line in f"{item},".splitlines())
    return f"{name}({brackets[:1]}\n{lines}{brackets[1:]})"


def nested(rng, made):
    """The same steps, with some runs of them put into holders."""
    while made and rng.random() < 0.4:
        start = rng.randrange(len(made))
        end = rng.randint(start + 1, len(made))
        made = [*made[:start], call(rng.choice(HOLDERS), made[start:end]), *made[end:]]
    return made


def view(rng, form, channels, most):
    first, form, channels = steps(rng, rng.randint(1, most), form, channels, 0.1)
    last, _, _ = steps(rng, rng.randint(0, most), form, channels, 0.55)
    return first + last


class Pipeline(NamedTuple):
    mode: str
    source: str

    def build(self):
        return eval(self.source, dict(NAMES))


def pipeline(seed):
    rng = random.Random(seed)
    mode = rng.choice(["RGB", "RGB", "RGB", "L"])
    if rng.random() < 0.25:
        made, form, channels = steps(rng, rng.randint(0, 2), "pillow", len(mode), 0.2)
        each = [call(rng.choice(HOLDERS), view(rng, form, channels, 2)) for _ in range(rng.randint(2, 3))]
        made.append(call("views", [rng.choice(["list", "tuple", "dict", "'nested'"]), *each], ""))
    else:
        made = view(rng, "pillow", len(mode), 4)
    if rng.random() < 0.25:
        return Pipeline(mode, call("Seeded", [call(rng.choice(HOLDERS), nested(rng, made)), seed], ""))
    return Pipeline(mode, call(rng.choice(HOLDERS[:2]), [f"Seed({seed})", *nested(rng, made)]))
