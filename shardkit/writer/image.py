"""Turns a source image into the bytes that are stored: upright, at its final size, and checked."""

import math
import sys
from dataclasses import dataclass

import numpy as np
from PIL import Image

from shardkit import native
from shardkit.errors import DamageError
from shardkit.fields.move import Frame
from shardkit.images.codecs import NPY_MAGIC, Pixels, decode, encode_npy, encode_png
from shardkit.images.jpeg import (
    build_index,
    check_length,
    check_markers,
    decode_checked,
    encode_jpeg,
    unrotated_size,
    with_end_marker,
)
from shardkit.images.pillow import (
    check_pixels,
    is_deep_colour,
    is_transparent,
    open_image,
    orientation,
    to_array,
    turn_upright,
)
from shardkit.images.render import draft_factor
from shardkit.images.run import run
from shardkit.images.settings import needs_settings
from shardkit.images.view import View
from shardkit.writer.options import DEFAULT_QUALITY, EXTENSIONS, ImageOptions

_KEPT = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
_PNG_METADATA = (b"eXIf", b"Xtexif", b"Raw profile type exif", b"XML:com.adobe.xmp")


@dataclass
class StoredImage:
    extension: str
    data: bytes
    seek: bytes
    frame: Frame
    size: tuple[int, int]  # as stored
    sixteen_bit: bool
    events: list[str]  # what happened to it, for the summary
    brightest: int = 0  # of 16-bit values, if they were decoded


def read_frame(data: bytes, options: ImageOptions) -> Frame:
    return _open(data, options)[0]


def store_image(
    data: bytes, options: ImageOptions, turned: Frame | None = None, seek: bytes | None = None
) -> StoredImage:
    """Keep the bytes if the options allow, and otherwise encode again. Bad images raise `DamageError`.

    `turned` stands in for the frame that the file states. An image that comes with its `seek` index, though it
    be empty, was checked when shardkit wrote it, and is decoded only if it must change.
    """
    given = data = with_end_marker(data) or data  # Other readers of the shards need it.
    frame, found, image = _open(data, options)
    frame, is_checked = turned or frame, seek is not None
    size = options.size_for(*frame.upright)
    events = [] if image is None or is_checked else _losses(image)
    events += ["rotated"] * (frame.orientation != 1) + ["resized"] * (size != frame.upright)
    is_fragile = found == "png" and image is not None and needs_settings(data, image)
    if found and frame == (*size, 1) and not (options.encodes(found) or is_fragile):
        seek = seek or (build_index(data) if found == "jpg" else b"")
        if seek or is_checked:  # An index proves that the JPEG is whole.
            deep = image is not None and image.mode.startswith("I")
            return StoredImage(found, data, seek, frame, size, deep, events)
        extension, pixels = found, _pixels(data, found, image)
    else:
        drafts = options.draft and found == "jpg"
        scale = draft_factor(View.whole(*frame.upright).resized(*size, False)) if drafts else 1
        if scale > 1 and (drafted := _drafted(data, frame, size, scale)) is not None:
            pixels = drafted
        else:
            upright = turn_upright(_pixels(data, found, image), frame.orientation)
            pixels = _resized(upright, frame.upright, size)
        # WebP becomes PNG too, to avoid a second lossy encoding.
        extension = EXTENSIONS.get(options.encoding, "jpg" if found == "jpg" else "png")
        if extension == "jpg":
            data = encode_jpeg(pixels, options.quality or DEFAULT_QUALITY)
        else:
            data = encode_npy(pixels) if extension == "npy" else encode_png(pixels)
        seek = build_index(data) if extension == "jpg" else b""
        events += ["encoded"] * (not is_checked or data != given)
    deep = pixels.itemsize == 2
    return StoredImage(extension, data, seek, frame, size, deep, events, int(pixels.max()) if deep else 0)


def _open(data: bytes, options: ImageOptions) -> tuple[Frame, str | None, Image.Image | None]:
    """The frame, the extension under which the bytes could be kept, and Pillow's image if it was needed."""
    image, found, turn = None, None, 1
    check_markers(data)
    if data.startswith(NPY_MAGIC):
        height, width = decode(data, None).shape[:2]
    elif size := unrotated_size(data):
        (height, width), found = size, "jpg"
    else:
        image = open_image(data, page=options.page, max_pixels=sys.maxsize)
        height, width, found = image.height, image.width, _KEPT.get(image.format or "")
    try:
        check_pixels(height, width, options.max_pixels)
    except DamageError as error:
        raise DamageError(f"{error}. If it is a real image, raise --max-pixels") from None
    if found == "jpg":
        check_length(data, height, width)
    if image is not None and found != "png":
        turn = orientation(image)
    elif image is not None and any(sign in data for sign in _PNG_METADATA):
        # Pillow loads a PNG to find its EXIF, and a load that failed there would seem to succeed next time.
        turn = orientation(open_image(data, max_pixels=sys.maxsize))
    return Frame(height, width, turn), found, image


def _losses(image: Image.Image) -> list[str]:
    """What Pillow's decode will lose, as keys of the summary. Call it before the image is loaded."""
    events = []
    has_alpha = image.has_transparency_data
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        bands = tags.get(277, 1)
        # Pillow calls a fourth band alpha even where the file does not.
        has_alpha = has_alpha and bool({1, 2}.intersection(tags.get(338, ())))
        if bands > (3 + has_alpha if image.mode.startswith("RGB") else len(image.getbands())):
            events.append("extra_bands")
    if is_deep_colour(image):
        events.append("reduced")
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        events.append("multi_page")
    if has_alpha and is_transparent(image):
        events.append("transparent")
    return events


def _pixels(data: bytes, found: str | None, image: Image.Image | None) -> Pixels:
    """A full, strict decode."""
    if found == "jpg":
        pixels = decode_checked(data)
        return decode(data, None) if pixels is None else pixels
    return decode(data, None) if image is None else to_array(image, None)


def _resized(pixels: Pixels, full: tuple[int, int], size: tuple[int, int], scale: int = 1) -> Pixels:
    """Bilinear and antialiased. `pixels` hold an image of the size `full` at 1/`scale`.

    The last row and column of a scaled decode reach past the image, so its true extent is a fraction.
    """
    if full == size:
        return pixels
    deep = pixels.dtype != np.uint8
    if native.BUILT and not deep:
        out = np.empty((*size, pixels.shape[2]), np.uint8)
        run(pixels, [View.whole(*full).resized(*size, False)], out, 0, 0, scale)
        return out
    plane = np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    image = Image.fromarray(plane.astype(np.float32) if deep else plane)
    box = (0, 0, full[1] / scale, full[0] / scale)
    resized = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, box))
    return (np.rint(resized).astype(np.uint16) if deep else resized).reshape(*size, -1)


def _drafted(data: bytes, frame: Frame, size: tuple[int, int], scale: int) -> Pixels | None:
    """The upright image at `size`, or None for a JPEG that must be decoded in full."""
    height, width = math.ceil(frame.height / scale), math.ceil(frame.width / scale)
    small = decode_checked(data, (height, width))
    if small is None or small.shape[:2] != (height, width):
        return None
    held = (size[1], size[0]) if frame.orientation > 4 else size
    return turn_upright(_resized(small, (frame.height, frame.width), held, scale), frame.orientation)
