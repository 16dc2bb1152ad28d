"""The functions of module.c. They keep no state, and raise ValueError for input that they cannot take.

Arrays are C-contiguous. Every function that takes long releases the GIL.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Buffer: TypeAlias = bytes | memoryview | NDArray[Any]
_Pixels: TypeAlias = NDArray[Any]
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

def decode(jpeg: _Buffer, index: _Buffer, top: int, left: int, out: _Pixels, /) -> None:
    """Write libjpeg-turbo's RGB pixels of the rectangle at (top, left) to `out`, which is (H, W, 3).

    It takes only what it decodes faster than libjpeg-turbo does, and nothing on a processor without AVX2.
    """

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

def run(pixels: _Pixels, ops: Sequence[tuple[Any, ...]], out: _Pixels, /) -> None:
    """Run the operations on uint8 (H, W, 1 or 3) pixels, into an `out` of their shape that lies apart.

    These give Pillow's bytes. A fill is three levels, of which a grey image takes the first.

    (0, rows, columns, bicubic, rounding): a view. `rows` is (start, extent, resized, first, count): `extent`
        pixels from `start` are resized to `resized`, of which `count` from `first` are wanted. `columns` adds
        whether to mirror before the resize, and after it. The rectangle may lie partly outside the image, if
        the wanted pixels do not read there. The roundings are 0, Pillow's across first; 1, Pillow's down
        first; and 2, torch's.
    (1, top, left, height, width, fill): a border, with the image at (top, left) inside it.
    (2, method): `Image.transpose`.
    (3, height, width, matrix, resample, fill): the affine `Image.transform`, with resample 0, 2 or 3.
    (4, table): `Image.point`, with 256 bytes for each channel.
    (5 to 8, factor): `ImageEnhance`'s `Brightness`, `Contrast`, `Color` and `Sharpness`.
    (9, shift): add 0 to 255 to the hue of RGB pixels, through the mode HSV.
    (10, channels): `convert("L")`, in 1 or 3 channels.
    (11,) and (12,): `ImageOps`' `autocontrast` and `equalize`.
    (13, order): channel i becomes channel `order[i]` of RGB pixels.
    (14, x, y): `ImageFilter.GaussianBlur`, with radii of at most 32.

    These give the bytes of torchvision v2 on a uint8 tensor.

    (15 to 19, factor): brightness, contrast, saturation, sharpness and hue. A contrast is refused if it would
        depend on which multiply-adds torch fuses.
    (20, channels): grey.
    (21,): autocontrast.
    (22, kernel_size, sigma): Gaussian blur. Both pairs are (x, y).
    (23, height, width, matrix, bilinear, fill, has_fill, fused_grid): the affine warp. The matrix takes an
        output's (x, y, 1) to its source, both from the centre. `fused_grid` says whether torch's matrix
        product fuses its multiply-adds, which decides ties.
    """

def lookup(pixels: _Pixels, table: _Pixels, out: _Pixels, planar: bool, /) -> None:
    """Replace each level of a uint8 (N, H, W, 1 or 3) batch by its item of 2, 4 or 8 bytes in a (C, 256) table.

    `out` is (N, H, W, C), or (N, C, H, W) if `planar`.
    """

def repack(pixels: _Pixels, out: _Pixels, /) -> None:
    """Copy (H, W, 3) to (H, W, 4), as Pillow holds RGB, or back."""

_Programs: TypeAlias = tuple[tuple[tuple[Any, ...], ...], ...]  # operations as `run` takes them, a view first

def pack_jpeg(jpeg: _Buffer, index: _Buffer, programs: _Programs, /) -> bytes:
    """What the kernels need to run the programs, as pack/layout.h has it. An error's text is a short reason."""

def pack_pixels(pixels: _Pixels, programs: _Programs, /) -> bytes:
    """The same for uint8 (H, W, 1 or 3) pixels."""

def join_photos(
    photos: tuple[bytes, ...], rows: tuple[tuple[int, int, int], ...], take: Callable[[int], _Pixels], /
) -> tuple[int, int, list[tuple[int, int, int, int]], list[tuple[int, int, int, int, int, int]]]:
    """Fill `take(size)` with packed photos, and return the fields of a `Plan`. A row is (output, photo, view)."""

def has_avx2() -> bool:
    """Whether the AVX2 and FMA code runs on this processor."""
