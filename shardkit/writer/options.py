"""Checks the options of `write` that decide how each image is stored."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shardkit.errors import OptionError, warn
from shardkit.options import one_of, whole_number

ENCODINGS = ("keep", "jpeg", "png", "raw")
EXTENSIONS = {"jpeg": "jpg", "png": "png", "raw": "npy"}
DEFAULT_QUALITY = 95


@dataclass(frozen=True)
class ImageOptions:
    """How each image is stored."""

    resize: int | tuple[int, int] | None
    encoding: str
    quality: int | None  # None leaves JPEGs alone under encoding="jpeg"
    page: int
    draft: bool
    max_pixels: int

    @property
    def holds_jpegs(self) -> bool:
        return self.encoding in ("keep", "jpeg")

    def encodes(self, extension: str) -> bool:
        """Whether a file of this kind is encoded again, even if its pixels stay as they are."""
        requantised = self.encoding == "jpeg" and self.quality is not None
        return requantised or EXTENSIONS.get(self.encoding, extension) != extension

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The stored size of an upright image. The long side rounds down, as in torchvision's Resize."""
        if isinstance(self.resize, tuple):
            return self.resize
        if self.resize is None or min(height, width) <= self.resize:
            return height, width
        long = self.resize * max(height, width) // min(height, width)
        return (self.resize, long) if height <= width else (long, self.resize)


def check_image_options(
    resize: Any, encoding: Any, quality: Any, page: Any, draft: Any, max_pixels: Any
) -> ImageOptions:
    max_pixels = whole_number("max_pixels", max_pixels, 1)
    if isinstance(resize, tuple | list) and len(resize) == 2:
        resize = (whole_number("resize's height", resize[0], 1), whole_number("resize's width", resize[1], 1))
        if resize[0] * resize[1] > max_pixels:
            raise OptionError(f"resize={resize} is past the limit of {max_pixels:,} pixels (max_pixels).")
    elif isinstance(resize, Integral):
        resize = whole_number("resize", resize, 1)
    elif resize is not None:
        raise OptionError(f"resize must be the short side (256) or (height, width), not {resize!r}.")
    elif draft:
        warn("draft only speeds up a resize, so without one it does nothing.")
    one_of("encoding", encoding, ENCODINGS)
    if quality is not None:
        quality = whole_number("quality", quality, 1, 100)
        if encoding in ("png", "raw"):
            raise OptionError(
                f"quality is for JPEGs, and encoding {encoding!r} is lossless. Drop one of them."
            )
    return ImageOptions(resize, encoding, quality, whole_number("page", page), bool(draft), max_pixels)
