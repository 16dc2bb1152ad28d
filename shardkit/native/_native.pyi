"""The functions of module.c. They keep no state, and raise ValueError for input that they cannot take.

Arrays are C-contiguous. Every function that takes long releases the GIL.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Buffer: TypeAlias = bytes | memoryview | NDArray[Any]
_Pixels: TypeAlias = NDArray[Any]
# Start, extent, resized, first, count: `extent` pixels from `start` are resized to `resized`, of which
# `count` from `first` are wanted. Columns add whether to mirror before the resize, and after it.
_Rows: TypeAlias = tuple[float, float, int, int, int]
_Columns: TypeAlias = tuple[float, float, int, int, int, bool, bool]
_Frame: TypeAlias = tuple[int, ...]  # height, width, and whether the channels are planar
_BoxAxis: TypeAlias = tuple[int, int, int, int, bool]  # length, kernel, stride, padding, count_padding

def build_index(jpeg: _Buffer, tile: int = 0, /) -> bytes:
    """The seek index. `tile` is the MCUs between entries; 0 picks the least that fits the size budget."""

def jpeg_size(jpeg: _Buffer, /) -> tuple[int, int]:
    """The height and width of a baseline JPEG."""

def splice(
    jpeg: _Buffer, index: _Buffer, top: int, left: int, bottom: int, right: int, /
) -> tuple[bytes, int, int, int, int]:
    """A smaller JPEG that covers the region, and the top, left, bottom and right that it holds."""

def resize(
    pixels: _Buffer, shape: tuple[int, ...], rows: _Rows, columns: _Columns, bicubic: bool, out: _Buffer, /
) -> None:
    """Crop, resize and mirror uint8 pixels of `shape` (H, W, C) into `out`, with torch's rounding."""

def channel_sums(pixels: _Buffer, channels: int, /) -> list[tuple[int, int, int, int]]:
    """For each channel of interleaved uint8 pixels: the sum, the sum of squares, the min and the max."""

def augment(
    pixels: _Buffer,
    draw: _Buffer,
    out: _Buffer,
    frame: _Frame,
    out_frame: _Frame,
    jitters: int,
    scale: float,
    gains: tuple[float, ...] | list[float],
    biases: tuple[float, ...] | list[float],
    /,
) -> None:
    """Crop, flip, jitter and normalise one uint8 RGB image into float32, by one row of random draws."""

# A lookup holds an int32 for each row or column of the result: the one that it shows, or -1 for the border.
def gather(
    source: _Buffer,
    starts: _Buffer,
    size: tuple[int, int],
    rows: _Buffer,
    columns: _Buffer,
    fill: _Buffer,
    out: _Buffer,
    /,
) -> None:
    """Copy the images of `size` at the int64 `starts`, each through its own lookups. `fill` is one pixel."""

def render_runs(
    runs: _Buffer, size: tuple[int, int], rows: _Buffer, columns: _Buffer, fill: int, out: _Buffer, /
) -> None:
    """Draw the int64 run lengths of one mask of `size` through the lookups, as uint8."""

def scan_raw(data: _Buffer, ranges: _Buffer, header: _Buffer, image_size: int, out: _Buffer, /) -> None:
    """For the sample at each int64 (offset, length), write where its pixels start, and its label or -1.

    Every sample's first member must be a .npy file of `image_size` bytes that starts with `header`.
    """

def box_mean(
    pixels: _Buffer,
    out: _Buffer,
    is_float: bool,
    channels: int,
    rows: _BoxAxis,
    columns: _BoxAxis,
    first: int,
    last: int,
    /,
) -> None:
    """Write the means whose windows start in the blocks from `first` to `last`, of `kernel` rows each."""

# The steps take uint8 arrays of shape (H, W, 1) or (H, W, 3), and an `out` that does not overlap `pixels`.
def jitter(pixels: _Pixels, out: _Pixels, steps: Sequence[tuple[int, float]], /) -> None:
    """Apply each (kind, factor) in order. The kinds 0 to 3 are brightness, contrast, saturation and hue."""

def grayscale(pixels: _Pixels, out: _Pixels, /) -> None:
    """Write the grey of RGB pixels to every channel of `out`."""

def permute(pixels: _Pixels, out: _Pixels, order: Sequence[int], /) -> None:
    """Channel i of `out` is channel `order[i]` of RGB pixels."""

def interleave(planes: _Pixels, out: _Pixels, /) -> None:
    """Copy (3, H, W) to (H, W, 3)."""

def autocontrast(pixels: _Pixels, out: _Pixels, /) -> None: ...
def equalize(pixels: _Pixels, out: _Pixels, /) -> None: ...
def sharpness(pixels: _Pixels, out: _Pixels, factor: float, /) -> None: ...
def gaussian_blur(
    pixels: _Pixels, out: _Pixels, kernel_size: Sequence[int], sigma: Sequence[float], /
) -> None:
    """Both pairs are (x, y)."""

def warp(
    pixels: _Pixels,
    out: _Pixels,
    matrix: Sequence[float],
    bilinear: bool,
    fill: Sequence[float],
    has_fill: bool,
    fused_grid: bool,
    /,
) -> None:
    """torchvision's affine warp. `fill` has three levels, and `out` may have any height and width."""

def pillow_warp(
    pixels: _Pixels, out: _Pixels, matrix: Sequence[float], bicubic: bool, fill: Sequence[int], /
) -> None:
    """Pillow's bilinear or bicubic affine transform. `fill` has three levels."""

def pillow_blur(pixels: _Pixels, out: _Pixels, radius: Sequence[float], /) -> None:
    """Pillow's Gaussian blur, with an (x, y) radius of at most 32."""

def repack(pixels: _Pixels, out: _Pixels, /) -> None:
    """Copy (H, W, 3) to (H, W, 4), as Pillow holds RGB, or back."""

def has_avx2() -> bool:
    """Whether the AVX2 and FMA code runs on this processor."""
