"""Decodes an image of any format to pixels, and encodes pixels as PNG or .npy."""

import contextlib
import functools
import io
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.errors import DamageError
from shardkit.images import pillow
from shardkit.images.jpeg import Buffer, decode_jpeg, plain_header, with_end_marker

Pixels = NDArray[Any]  # (H, W, C), uint8 or uint16
MOST_CHANNELS = 4  # An axis that is longer is taken for a side of the image.
NPY_MAGIC = b"\x93NUMPY"
MODES = {"RGB": (3, np.uint8), "L": (1, np.uint8), "I;16": (1, np.uint16)}
_PNG_METADATA = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp")


def decode(
    data: Buffer, mode: str | None = "RGB", *, upright: bool = True, white: int = pillow.WHITE
) -> Pixels:
    """The whole image, in a mode of MODES or, for None, as stored. Errors give the cause alone.

    `upright` says that `shardkit write` checked the image: it needs no EXIF rotation and no pixel limit.
    """
    if (header := plain_header(data, upright)) is not None:
        grey = header.colour_space == "Gray" and mode != "RGB"
        with contextlib.suppress(ValueError):  # Pillow reads more files, and explains its failures.
            return pillow.convert(decode_jpeg(data, grey), mode)
    if (ended := with_end_marker(data)) is not None:
        return decode(ended, mode, upright=upright)
    if data[:6] == NPY_MAGIC:
        return pillow.convert(_npy_pixels(data), mode, white)
    image = pillow.open_image(data, max_pixels=sys.maxsize if upright else pillow.MAX_PIXELS)
    pixels = pillow.to_array(image, mode, white)
    return pixels if upright else pillow.turn_upright(pixels, pillow.orientation(image))


def decode_pair(data: Buffer, mode: str, *, upright: bool) -> Pixels:
    """As `decode`, but 16-bit grey keeps its values, as (H, W) int32."""
    pixels = decode(data, None, upright=upright)
    return pixels[:, :, 0].astype(np.int32) if pixels.itemsize == 2 else pillow.convert(pixels, mode)


def image_size(data: Buffer, *, upright: bool) -> tuple[int, int] | None:
    """The height and width that `decode` gives, or None if the header does not tell. No pixel is decoded.

    The start of an image is enough if it is `upright`.
    """
    with contextlib.suppress(DamageError):
        if data[:6] == NPY_MAGIC:
            shape, dtype = npy_layout(data) or ((), np.dtype(float))
            is_last = len(shape) < 3 or (shape[2], dtype.type) in MODES.values()
            return (shape[1 - is_last], shape[2 - is_last]) if len(shape) in (2, 3) else None
        if header := plain_header(data, upright):
            return header[:2]
        image = pillow.open_image(data, max_pixels=sys.maxsize)
        # Pillow decodes a whole PNG to look for EXIF after its pixels.
        plain = upright or (image.format == "PNG" and not any(map(bytes(data).__contains__, _PNG_METADATA)))
        return image.size if not plain and pillow.orientation(image) > 4 else image.size[::-1]
    return None


def decode_npy(data: bytes) -> NDArray[Any]:
    """Any array of numbers. Unlike numpy.load, this allocates no more than the data holds."""
    shape, fortran, dtype = _npy_header(file := io.BytesIO(data))
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype}, not numbers")
    array = np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def npy_layout(npy: Buffer) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """The shape and type that the start of a .npy file declares."""
    try:
        return _npy_header(io.BytesIO(npy[:4096]))[::2]
    except Exception:  # NumPy's header parser raises whatever Python's own parsers do.
        return None


def holds_pixels(npy: bytes) -> bool:
    """Whether the start of a .npy file declares an image: uint8 with 1 or 3 channels, or uint16 grey."""
    shape, dtype = npy_layout(npy) or ((), np.dtype(float))
    shape = (*shape, 1) if len(shape) == 2 else shape
    fits = len(shape) == 3 and min(shape) > 0
    return fits and any((channels, dtype.type) in MODES.values() for channels in shape[::2])


def as_stored_npy(npy: memoryview) -> memoryview:
    """Someone else's array of pixels as `decode` takes it: channels last, row-major and in native order."""
    with contextlib.suppress(DamageError):
        _npy_pixels(npy)
        return npy
    try:
        pixels = np.atleast_3d(decode_npy(bytes(npy)))
    except Exception as error:  # as above
        raise DamageError(f"it is not an image array ({error})") from None
    is_last = (pixels.shape[2], pixels.dtype.type) in MODES.values()
    return memoryview(encode_npy(pixels if is_last else np.moveaxis(pixels, 0, -1)))


def encode_png(pixels: Pixels) -> bytes:
    out = io.BytesIO()
    Image.fromarray(_for_other_readers(pixels)).save(out, "PNG", compress_level=3)
    return out.getvalue()


def encode_npy(pixels: Pixels) -> bytes:
    out = io.BytesIO()
    np.save(out, _for_other_readers(pixels), allow_pickle=False)
    return out.getvalue()


def _npy_pixels(data: Buffer) -> Pixels:
    """A view of the stored pixels, not a copy."""
    start = 10 + int.from_bytes(data[8:10], "little")
    try:
        shape, dtype = _pixels_header(bytes(data[:start]))
        return np.frombuffer(data, dtype, offset=start).reshape(shape)
    except Exception as error:  # NumPy's header parser raises whatever Python's own parsers do.
        raise DamageError(f"it is not an image array ({error})") from None


@functools.lru_cache(maxsize=4096)
def _pixels_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    shape, fortran, dtype = _npy_header(io.BytesIO(header))
    shape = (*shape, 1) if len(shape) == 2 else shape
    if fortran or len(shape) != 3 or min(shape) < 1 or (shape[2], dtype.type) not in MODES.values():
        raise ValueError(f"{dtype} of shape {shape}, not uint8 with 1 or 3 channels or uint16 with 1")
    if not dtype.isnative:
        raise ValueError("big-endian")
    return shape, dtype


def _npy_header(file: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0)(file)


def _for_other_readers(pixels: Pixels) -> Pixels:
    """Row-major and little-endian, and grey without its channel axis, as other readers expect."""
    return np.ascontiguousarray(
        pixels[:, :, 0] if pixels.shape[2] == 1 else pixels, pixels.dtype.newbyteorder("<")
    )
