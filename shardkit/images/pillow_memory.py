"""Copies pixels into and out of Pillow's memory. It holds RGB in four bytes, and pads and packs slowly."""

from typing import Any

import numpy as np
from PIL import Image

from shardkit import native
from shardkit.images.codecs import Pixels

CHANNELS = {"L": 1, "RGB": 3}


def core_of(pixels: Pixels) -> Any:
    """What a Pillow image keeps as its `im`, for uint8 pixels of 1 or 3 channels."""
    height, width, channels = pixels.shape
    mode = layout = "RGB" if channels == 3 else "L"
    data: Any = np.ascontiguousarray(pixels)
    if native.BUILT and channels == 3:
        native.repack(data, padded := np.empty((height, width, 4), np.uint8))
        data, layout = padded, "RGBX"
    image = Image.new(mode, (width, height), None)
    image.frombytes(data, "raw", layout)
    return image.im


def pixels_of(image: Image.Image) -> Pixels:
    """A copy of an image in a mode of `CHANNELS`, as (H, W, C)."""
    width, height = image.size
    if native.BUILT and image.mode == "RGB" and width and height:
        padded = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(height, width, 4)
        native.repack(padded, out := np.empty((height, width, 3), np.uint8))
        return out
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, CHANNELS[image.mode])
