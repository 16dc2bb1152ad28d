"""Encoded images to pixels, whole or in part."""

import contextlib
import functools
import io
import sys
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardkit import native
from shardkit.errors import DamageError
from shardkit.images import pillow

Buffer = bytes | memoryview
Pixels = NDArray[Any]  # (H, W, C), uint8 or uint16
NPY_MAGIC = b"\x93NUMPY"
_JPEG_SIDE = 65_500
MODES = {"RGB": (3, np.uint8), "L": (1, np.uint8), "I;16": (1, np.uint16)}


def decode(data: Buffer, mode: str | None = "RGB", *, upright: bool = True) -> Pixels:
    """The whole image, in a mode of MODES or, for None, as stored. Errors give the cause alone.

    `upright` says that `shardkit write` checked the image: it needs no EXIF rotation and no pixel limit.
    """
    if (header := plain_jpeg(data, upright)) is not None:
        grey = header[2] == "Gray" and mode != "RGB"
        with contextlib.suppress(ValueError):  # Pillow forgives more, and says what it cannot.
            return pillow.convert(simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB"), mode)
    if data[:6] == NPY_MAGIC:
        return pillow.convert(_read_npy(data), mode)
    image = pillow.open_image(data, max_pixels=sys.maxsize if upright else pillow.MAX_PIXELS)
    pixels = pillow.to_array(image, mode)
    return pixels if upright else pillow.turn_upright(pixels, pillow.orientation(image))


def plain_jpeg(data: Buffer, upright: bool) -> tuple[int, int, str, str] | None:
    """Height, width, colour space and sampling, if simplejpeg gives this image's upright pixels exactly."""
    if data[:2] != b"\xff\xd8":
        return None
    try:
        header: tuple[int, int, str, str] = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if header[2] in ("CMYK", "YCCK"):  # simplejpeg rounds these differently from Pillow.
        return None
    if not upright:
        pillow.check_pixels(header[0], header[1], pillow.MAX_PIXELS)
        if _has_metadata(data) and pillow.orientation(pillow.open_image(data)) != 1:
            return None
    return header


def plain_size(data: Buffer, seek: Buffer, upright: bool) -> tuple[int, int] | None:
    """The height and width that `plain_jpeg` gives. A seek index vouches for the rest of the header."""
    if native.BUILT and len(seek):
        try:
            size: tuple[int, int] = native.jpeg_size(data)
        except ValueError as error:
            raise DamageError(str(error)) from None
        return size
    header = plain_jpeg(data, upright)
    return header and header[:2]


def splice(
    jpeg: Buffer, seek: Buffer, height: int, width: int, region: tuple[int, int, int, int]
) -> tuple[Buffer, int, int, int, int]:
    """A JPEG that covers a (top, left, bottom, right) region, and the region that it holds."""
    top, left, bottom, right = region
    if not native.BUILT or not len(seek) or (bottom - top + 8) * (right - left + 8) > 0.95 * height * width:
        return jpeg, 0, 0, height, width
    try:
        spliced: tuple[bytes, int, int, int, int] = native.splice(jpeg, seek, top, left, bottom, right)
    except ValueError as error:
        raise DamageError(str(error)) from None
    return spliced


def _has_metadata(jpeg: Buffer) -> bool:
    """Whether an APP1 segment, where EXIF lives, may come before the image data."""
    at = 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] not in (0xE1, 0xFF):
        if jpeg[at + 1] == 0xDA:
            return False
        at += 2 + (jpeg[at + 2] << 8 | jpeg[at + 3])
    return True


def _read_npy(data: Buffer) -> Pixels:
    """A view of the stored pixels, not a copy."""
    start = 10 + int.from_bytes(data[8:10], "little")
    try:
        shape, dtype = _npy_header(bytes(data[:start]))
        return np.frombuffer(data, dtype, offset=start).reshape(shape)
    except Exception as error:  # NumPy's header parser raises whatever Python's own parsers do.
        raise DamageError(f"it is not an image array ({error})") from None


@functools.lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    shape = (*shape, 1) if len(shape) == 2 else shape
    if fortran or len(shape) != 3 or min(shape) < 1 or (shape[2], dtype.type) not in MODES.values():
        raise ValueError(f"{dtype} of shape {shape}")
    if not dtype.isnative:
        raise ValueError("big-endian")
    return shape, dtype


def encode_jpeg(pixels: Pixels, quality: int) -> bytes:
    height, width, channels = pixels.shape
    if pixels.dtype != np.uint8:
        raise DamageError("it is a 16-bit image, and JPEG holds 8 bits. Use --encoding keep, png or raw")
    if max(height, width) > _JPEG_SIDE:
        raise DamageError(
            f"it is {height}x{width}, and a JPEG's side is at most {_JPEG_SIDE:,}. Use --encoding png"
        )
    # At high quality, halved chroma would cost more than the quantisation does.
    space, sampling = ("GRAY", "Gray") if channels == 1 else ("RGB", "444" if quality >= 90 else "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, space, sampling, fastdct=False)


def encode_png(pixels: Pixels) -> bytes:
    out = io.BytesIO()
    Image.fromarray(_plain(pixels)).save(out, "PNG", compress_level=3)
    return out.getvalue()


def encode_npy(pixels: Pixels) -> bytes:
    out = io.BytesIO()
    np.save(out, _plain(pixels), allow_pickle=False)
    return out.getvalue()


def _plain(pixels: Pixels) -> Pixels:
    """Row-major and little-endian, and grey without its channel axis, as other readers expect."""
    return np.ascontiguousarray(
        pixels[:, :, 0] if pixels.shape[2] == 1 else pixels, pixels.dtype.newbyteorder("<")
    )
