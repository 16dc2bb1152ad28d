"""Pixels to bytes. Every function takes (H, W, C): uint8 RGB, uint8 grey or uint16 grey."""

import io

import numpy as np
import simplejpeg
from PIL import Image

from shardkit.errors import DamageError
from shardkit.images.codecs import Pixels

_JPEG_SIDE = 65_500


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
