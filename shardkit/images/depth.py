"""Finds the value that is white in 16-bit images. Cameras and scanners often use only 10, 12 or 14 of the bits."""

import contextlib
import sys
from collections.abc import Iterable

from shardkit.errors import DamageError, ShardkitError
from shardkit.images import pillow
from shardkit.images.codecs import NPY_MAGIC, decode
from shardkit.images.jpeg import Buffer

SAMPLE_SIZE = 64  # images that are measured, where a dataset does not record its white
_FIRST_FEW = 4  # If none of these is 16-bit, the rest are not read.
_WHITES = tuple((1 << bits) - 1 for bits in (8, 10, 12, 14, 16))


def white_for(brightest: int) -> int:
    return next(white for white in _WHITES if brightest <= white)


def measure_white(images: Iterable[Buffer], where: str) -> int:
    """The white of a dataset's 16-bit grey, by a sample of its images. Colour that would be nearly black is refused."""
    grey, colour = list[int](), list[int]()
    for count, data in enumerate(images):
        if not (grey or colour) and (count == _FIRST_FEW or data[:2] == b"\xff\xd8"):
            break
        with contextlib.suppress(DamageError):  # Whatever reads the image next will say so.
            image = None if data[:6] == NPY_MAGIC else pillow.open_image(data, max_pixels=sys.maxsize)
            if image and pillow.is_deep_colour(image):
                colour.append(int(pillow.to_array(image, None).max()) << 8)
            elif (not image or image.mode.startswith("I")) and (pixels := decode(data, None)).itemsize == 2:
                grey.append(int(pixels.max()))
        if max(grey + colour, default=0) > _WHITES[-2]:
            return pillow.WHITE
    if colour:
        raise ShardkitError(
            f"The images of {where} are 16-bit colour, and use 14 of those bits or fewer. Pillow reads only the "
            "top 8, so they would be nearly black. Scale them to 8 bits, or to the whole range, first."
        )
    return white_for(max(grey)) if grey else pillow.WHITE
