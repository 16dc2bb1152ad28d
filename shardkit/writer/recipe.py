"""The options that decide a dataset's bytes, checked."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shardkit.errors import OptionError

ENCODINGS = ("keep", "jpeg", "png", "raw")
DEFAULT_QUALITY = 95


@dataclass(frozen=True)
class Recipe:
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

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The stored size of an upright image. The long side rounds down, as in torchvision's Resize."""
        if isinstance(self.resize, tuple):
            return self.resize
        if self.resize is None or min(height, width) <= self.resize:
            return height, width
        long = self.resize * max(height, width) // min(height, width)
        return (self.resize, long) if height <= width else (long, self.resize)


def make_recipe(resize: Any, encoding: Any, quality: Any, page: Any, draft: Any, max_pixels: Any) -> Recipe:
    max_pixels = whole("max_pixels", max_pixels, least=1)
    if isinstance(resize, tuple | list) and len(resize) == 2:
        resize = (whole("resize's height", resize[0], least=1), whole("resize's width", resize[1], least=1))
        if resize[0] * resize[1] > max_pixels:
            raise OptionError(f"resize={resize} is past the limit of {max_pixels:,} pixels (max_pixels).")
    elif isinstance(resize, Integral):
        resize = whole("resize", resize, least=1)
    elif resize is not None:
        raise OptionError(f"resize must be the short side (256) or (height, width), not {resize!r}.")
    choose("encoding", encoding, ENCODINGS)
    if quality is not None:
        quality = whole("quality", quality, least=1, most=100)
        if encoding in ("png", "raw"):
            raise OptionError(
                f"quality is for JPEGs, and encoding {encoding!r} is lossless. Drop one of them."
            )
    return Recipe(resize, encoding, quality, whole("page", page), bool(draft), max_pixels)


def whole(name: str, value: Any, *, least: int | None = None, most: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise OptionError(f"{name} must be a whole number, not {value!r}.")
    number = int(value)
    if (least is not None and number < least) or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise OptionError(f"{name} must be {bounds}, not {number}.")
    return number


def choose(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
