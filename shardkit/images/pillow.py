"""Opens any image that Pillow reads, and converts it to an array of a given mode."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.images.settings import limit_users, load_plugins, lock
from shardkit.images.unreadable import why_unreadable

MAX_PIXELS = 500_000_000
WHITE = 65535  # of a 16-bit image that uses all its bits
# By EXIF orientation: whether to swap the axes, then to mirror top to bottom, and then left to right.
UPRIGHT = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_ORIENTATION_TAG, _BITS_TAG = 0x0112, 0x0102


def open_image(data: bytes | memoryview, *, page: int = 0, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Read the header alone. Errors give the cause; the caller adds the file."""
    load_plugins()
    with _reading():
        try:
            # Pillow decodes EPS by running Ghostscript on it, and data never gets to run a program.
            if bytes(data[:4]) in (b"%!PS", b"\xc5\xd0\xd3\xc6"):
                raise DamageError("it is PostScript, which is a program and not an image")
            image = Image.open(io.BytesIO(data))
        except Image.UnidentifiedImageError:
            raise DamageError(why_unreadable(bytes(data))) from None
        if page and image.format == "TIFF":
            pages = getattr(image, "n_frames", 1)
            if not -pages <= page < pages:
                raise DamageError(f"it has {pages} page(s), counted from 0, and so no page {page}")
            image.seek(page % pages)
    check_pixels(image.height, image.width, max_pixels)
    return image


def check_pixels(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DamageError(f"it is {height}x{width}, which is past the limit of {max_pixels:,} pixels")


def orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied to the loaded pixels, from 1 (none) to 8."""
    if image.format == "TIFF":  # Pillow turns these as it loads them.
        return 1
    try:
        with _reading():
            value = image.getexif().get(_ORIENTATION_TAG, 1)
    except DamageError:  # Viewers show an image with broken EXIF as it is stored.
        return 1
    return int(value) if value in range(1, 9) else 1


def to_array(image: Image.Image, mode: str | None, white: int = WHITE) -> NDArray[Any]:
    """(H, W, C) pixels in `mode`, or as stored for None: uint8 RGB, uint8 grey or uint16 grey."""
    with _reading():
        image.load()
        if image.mode.startswith("I") or image.mode == "F":
            return convert(_sixteen_bit(np.asarray(image))[:, :, None], mode, white)
        grey = mode in ("L", "I;16") or image.mode in ("1", "L", "LA", "La")
        if "transparency" in image.info:  # Alpha is dropped; this only keeps Pillow from warning of it.
            image = image.copy()
            del image.info["transparency"]
        if image.mode != ("L" if grey else "RGB"):
            image = image.convert("L" if grey else "RGB")
        return convert(np.array(image).reshape(image.height, image.width, -1), mode)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether the file has 16 bits a channel, of which Pillow reads the top 8. Ask before it is loaded."""
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_BITS_TAG, ())  # type: ignore[attr-defined]
    return any(";16B" in str(tile[3]) for tile in getattr(image, "tile", ()))


def is_transparent(image: Image.Image) -> bool:
    """Whether any pixel is less than opaque. This loads an image that has alpha."""
    if not image.has_transparency_data:
        return False
    with _reading():
        with_alpha = image if "A" in image.getbands() and image.mode != "LAB" else image.convert("RGBA")
        return with_alpha.getchannel("A").getextrema() != (255, 255)


def convert(pixels: NDArray[Any], mode: str | None, white: int = WHITE) -> NDArray[Any]:
    """Stored (H, W, C) pixels in another mode. To become 8-bit, 16-bit values are scaled so that `white` is 255."""
    if mode is None:
        return pixels
    if pixels.shape[2] == 3 and mode != "RGB":
        pixels = np.array(Image.fromarray(pixels).convert("L"))[:, :, None]
    if mode == "I;16":
        return pixels if pixels.dtype == np.uint16 else pixels.astype(np.uint16) * np.uint16(257)
    if pixels.dtype == np.uint16:
        if white < WHITE and pixels.max() > white:
            raise OptionError(
                f"A 16-bit image reaches {pixels.max()}, and a sample of the others showed {white} to be white. "
                'Repack them with `shardkit write`, which measures every image, or load them with mode="I;16".'
            )
        pixels = ((pixels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    return pixels.repeat(3, axis=2) if mode == "RGB" and pixels.shape[2] == 1 else pixels


def own_values(image: Image.Image) -> NDArray[Any]:
    """The numbers in the file, unconverted: a palette's indices, and every band."""
    with _reading():
        values = np.array(image)
    return values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="))


def turn_upright(pixels: NDArray[Any], exif_orientation: int) -> NDArray[Any]:
    swap, vertical, horizontal = UPRIGHT[exif_orientation]
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if vertical else 1, :: -1 if horizontal else 1])


def _sixteen_bit(values: NDArray[Any]) -> NDArray[np.uint16]:
    if values.dtype.kind == "f":
        raise DamageError("its pixels are floating-point, with no known range; convert it to 8 or 16 bits")
    if values.min() < 0 or values.max() > 65535:
        raise DamageError(f"its pixels run from {values.min()} to {values.max()}; convert it to 8 or 16 bits")
    return values.astype(np.uint16)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turn whatever Pillow raises into a `DamageError`."""
    try:
        with no_pixel_limit():
            yield
    except (ShardkitError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's plugins fails in its own way.
        raise DamageError(f"it cannot be decoded ({error or type(error).__name__})") from None


@contextlib.contextmanager
def no_pixel_limit() -> Iterator[None]:
    """Lift Pillow's global limit, which ours replaces, until the last thread that needs that is done."""
    with lock:
        limit_users.append(limit_users[0] if limit_users else Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with lock:
            limit = limit_users.pop()
            if not limit_users:
                Image.MAX_IMAGE_PIXELS = limit
