"""Draws samples as captioned tiles, and lays the tiles out as a contact sheet."""

import colorsys
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from shardkit.errors import ShardkitError, counted, printable
from shardkit.fields.kinds import NO_CLASS, RESERVED
from shardkit.fields.move import fit_ids
from shardkit.storage.local import LocalFolder

SIDE = 320
_GAP = 8
_LINE = 17
_CAPTION = 2 * _LINE + 4
_PAPER, _INK, _FAINT = (32, 32, 36), (240, 240, 240), (160, 160, 168)
_MARK = "shardkit show"

Colour = tuple[int, int, int]


def draw_tile(sample: Mapping[str, Any], classes: Sequence[str], has_keypoints: bool = False) -> Image.Image:
    """One sample, as a row of a batch holds it, with a caption of two lines under it."""
    image = Image.fromarray(np.ascontiguousarray(np.asarray(sample["image"]).transpose(1, 2, 0)))
    scale = SIDE / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    pixels = np.array(image.resize((width, height), Image.Resampling.BILINEAR))
    boxes = np.asarray(sample.get("boxes", ()), np.float64).reshape(-1, 4)
    labels = [int(label) for label in sample["labels"]] if "labels" in sample else None
    colours = [_colour(label) for label in (range(len(boxes)) if labels is None else labels)]
    if "mask" in sample:
        ids = fit_ids(np.asarray(sample["mask"]), 1, (height, width))
        for value in np.setdiff1d(ids, (0, NO_CLASS)).tolist():
            _tint(pixels, ids == value, _colour(value))
    for mask, colour in zip(sample.get("masks", ()), colours):
        _tint(pixels, fit_ids(np.asarray(mask), 1, (height, width)) != 0, colour)

    picture = Image.fromarray(pixels)
    names = [_class_name(label, classes) for label in labels or ()]
    _draw_boxes(picture, boxes * ((width / image.width, height / image.height) * 2), colours, names)
    if has_keypoints:
        points = np.add(np.asarray(sample["keypoints"]), (0.5, 0.5, 0))  # the middle of each pixel
        _draw_keypoints(picture, points * (width / image.width, height / image.height, 1))
    tile = Image.new("RGB", (SIDE, SIDE + _CAPTION), _PAPER)
    tile.paste(picture, ((SIDE - width) // 2, SIDE - height))
    draw = ImageDraw.Draw(tile)
    draw.text((0, SIDE + 2), _cut(_caption(sample, classes), tail=False), _INK, _font())
    origin = f"{sample.get('filename') or ''}  {image.height}x{image.width}".strip()
    draw.text((0, SIDE + 2 + _LINE), _cut(origin, tail=True), _FAINT, _font())
    return tile


def draw_pair(name: str, pair: Any) -> Image.Image:
    """A tile of its own. 16-bit grey is stretched from its least value to its greatest."""
    pixels, caption = np.asarray(pair), {"pair": name}
    if pixels.ndim == 2:
        low, high = int(pixels.min()), int(pixels.max())
        pixels = np.stack([(pixels - low) * 255 // max(high - low, 1)] * 3).astype(np.uint8)
        caption["values"] = f"{low} to {high}"
    return draw_tile({"image": pixels, **caption}, ())


def draw_sheet(tiles: Sequence[Image.Image], together: int = 1) -> Image.Image:
    """Each `together` tiles stay in one row."""
    columns = together * max(1, math.ceil(math.sqrt(len(tiles)) / together))
    across, down = SIDE + _GAP, SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP), _PAPER)
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (_GAP + number % columns * across, _GAP + number // columns * down))
    return sheet


def refuse_to_replace(path: Path) -> None:
    """Only an earlier sheet may be replaced, so that a mistyped name cannot cost the user a photo."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as image:
            if image.info.get("comment") in (_MARK, _MARK.encode()):
                return
    except (OSError, Image.DecompressionBombError):
        pass
    raise ShardkitError(f"{path} exists and is not a sheet that shardkit drew. Give another name with -o.")


def save_sheet(sheet: Image.Image, path: Path) -> None:
    with LocalFolder(path.parent).create(path.name) as file:
        if path.suffix.lower() == ".png":
            mark = PngImagePlugin.PngInfo()
            mark.add_text("comment", _MARK)
            sheet.save(file, "PNG", pnginfo=mark, compress_level=3)
        else:
            sheet.save(file, "JPEG", comment=_MARK, quality=92)


def _draw_boxes(
    picture: Image.Image, boxes: NDArray[np.float64], colours: list[Colour], names: list[str]
) -> None:
    draw = ImageDraw.Draw(picture)
    corners = np.rint(boxes).astype(int).tolist()
    for (left, top, right, bottom), colour in zip(corners, colours):
        draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=2)
    named = set()
    for (left, top, _, _), colour, name in zip(corners, colours, names):
        if len(corners) > 12 and name in named:  # In a crowd the tags would hide the objects.
            continue
        named.add(name)
        text = _cut(name, tail=False)
        length = int(_font(11).getlength(text)) + 4
        left, top = max(0, min(left, picture.width - length)), max(0, top - 13)
        draw.rectangle((left, top, left + length, top + 13), fill=colour)
        draw.text((left + 2, top), text, (0, 0, 0), _font(11))


def _draw_keypoints(picture: Image.Image, objects: NDArray[np.float64]) -> None:
    """Each place in the list has its colour, so that a swap of left and right shows."""
    draw = ImageDraw.Draw(picture)
    for points in objects.tolist():
        for number, (x, y, visibility) in enumerate(points):
            if visibility:
                draw.ellipse((x - 3, y - 3, x + 3, y + 3), fill=_colour(number), outline=_PAPER)


def _caption(sample: Mapping[str, Any], classes: Sequence[str]) -> str:
    parts = [_class_name(int(sample["label"]), classes)] if "label" in sample else []
    if "boxes" in sample:
        parts.append(counted(len(sample["boxes"]), "box"))
    if "mask" in sample:
        ids = [value for value in np.unique(np.asarray(sample["mask"])).tolist() if value != NO_CLASS]
        parts.append(f"mask ids {' '.join(map(str, ids))}" if ids else "no mask")
    for name, value in sample.items():
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if name not in RESERVED and isinstance(value, str | int | float):
            parts.append(f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(parts)


def _class_name(number: int, classes: Sequence[str]) -> str:
    named = 0 <= number < len(classes) and all(map(_has_glyph, printable(classes[number])))
    return classes[number] if named else str(number)


@functools.cache
def _has_glyph(character: str) -> bool:
    """A font draws the same box for every character that it lacks, and every font lacks U+FFFF."""
    if character.isascii() or character.isspace():
        return True
    return bytes(_font().getmask(character)) != bytes(_font().getmask("\uffff"))


def _tint(pixels: NDArray[np.uint8], where: NDArray[np.bool_], colour: Colour) -> None:
    pixels[where] = pixels[where] // 2 + np.array(colour, np.uint8) // 2


def _colour(number: int) -> Colour:
    """Steps of the golden angle keep neighbouring numbers far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.381966 % 1, 0.8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _cut(text: str, *, tail: bool) -> str:
    """As much as fits across a tile, from the start or from the end."""
    text = printable(text[-100:] if tail else text[:100])
    shown = text
    while _font().getlength(shown) > SIDE:
        text = text[1:] if tail else text[:-1]
        shown = f"...{text}" if tail else f"{text}..."
    return shown


@functools.cache
def _font(size: int = 13) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has little beyond ASCII, so a system font is better where there is one."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
