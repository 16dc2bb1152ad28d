"""All that shardkit knows of JPEG: its header, its seek index, and how simplejpeg decodes and encodes it.

A JPEG is "plain" if simplejpeg decodes it to the upright pixels that Pillow gives. Pillow decodes the rest.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardkit import native
from shardkit.errors import DamageError
from shardkit.images import pillow

Buffer = bytes | memoryview
JPEG_LIBRARY = f"simplejpeg {simplejpeg.__version__}"

_MAGIC, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(b"\xff[^\0\xd0-\xd7\xff]")  # any but those that a scan's data may hold
_APP1, _SCAN, _FILL = 0xE1, 0xDA, 0xFF  # APP1 segments hold EXIF and XMP.
_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_HARMLESS = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))  # tables, comments and metadata
_WITHOUT_LENGTH = (0x01, 0xD8)
_ORIENTATION_TAGS = (b"\x01\x12", b"\x12\x01", b"Orientation")  # EXIF's in either byte order, and XMP's
_FOUR_CHANNELS = ("CMYK", "YCCK")  # simplejpeg rounds these differently from Pillow.
_ARITHMETIC = re.compile(b"\xff[\xc9\xca]")
_LOST_DATA = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)  # libjpeg's
_LONGEST_SIDE = 65_500
_MOST_SCANS, _MOST_EXIF_SEGMENTS = 1000, 100  # Encoders write about ten scans, and one EXIF segment.


class Header(NamedTuple):
    height: int
    width: int
    colour_space: str  # such as "YCbCr" or "Gray"
    sampling: str  # such as "420"


def read_header(data: Buffer | NDArray[np.uint8]) -> Header | None:
    """None for anything that simplejpeg does not take for a JPEG."""
    try:
        return Header(*simplejpeg.decode_jpeg_header(data))
    except (ValueError, KeyError):
        return None


def plain_header(data: Buffer, upright: bool) -> Header | None:
    """The header of a plain JPEG. `upright` says that `shardkit write` has checked its size and rotation."""
    if not upright:
        check_markers(data)
    if data[:2] != _MAGIC or (header := read_header(data)) is None or header.colour_space in _FOUR_CHANNELS:
        return None
    if not upright:
        pillow.check_pixels(header.height, header.width, pillow.MAX_PIXELS)
        if _may_have_exif(data) and pillow.orientation(pillow.open_image(data)) != 1:
            return None
    return header


def plain_size(data: Buffer, seek: Buffer, upright: bool) -> tuple[int, int] | None:
    """The height and width of a plain JPEG. One with a seek index is known to be plain, which is quicker."""
    if native.BUILT and len(seek):
        try:
            return native.jpeg_size(data)
        except ValueError as error:
            raise DamageError(str(error)) from None
    header = plain_header(data, upright)
    return header and header[:2]


def unrotated_size(data: bytes) -> tuple[int, int] | None:
    """The size of a common JPEG with no metadata to rotate it. Pillow's parser holds the GIL much longer."""
    if not data.startswith(_MAGIC):
        return None
    size = None
    for marker, at, end in _segments(data):
        if at + 9 > len(data):
            break
        if marker == _SCAN:
            return size if size and all(size) else None
        if marker in _FRAMES and size is None and data[at + 4] == 8:
            size = int.from_bytes(data[at + 5 : at + 7]), int.from_bytes(data[at + 7 : at + 9])
        elif marker not in _HARMLESS or (
            marker == _APP1 and any(data.find(tag, at, end) >= 0 for tag in _ORIENTATION_TAGS)
        ):
            break
    return None


def check_length(jpeg: bytes, height: int, width: int) -> None:
    """Refuse a JPEG too short for its size. A decode would fill the memory before it noticed."""
    # Huffman coding spends at least a bit on each block of 64 pixels.
    if height * width > 8 * 64 * len(jpeg) and not _ARITHMETIC.search(jpeg):
        raise DamageError(f"it is truncated: {len(jpeg):,} bytes cannot hold a {height}x{width} JPEG")


def check_markers(data: Buffer) -> None:
    """Refuse a JPEG that would take quadratic time. Each scan, however short, is a pass over the whole image,
    and Pillow copies all the EXIF so far for each further segment of it."""
    at, scans, exifs, components = 2, 0, 0, b""
    while data[:2] == _MAGIC and (found := _MARKER.search(data, at)) and found[0] != _END:
        marker, at = found[0][1], found.end()
        if marker in _FRAMES[:2]:
            components = bytes(data[at + 7 : at + 8])
        elif marker == _APP1 and data[at + 2 : at + 6] == b"Exif":
            if (exifs := exifs + 1) > _MOST_EXIF_SEGMENTS:
                raise DamageError(f"it has over {_MOST_EXIF_SEGMENTS} EXIF segments. Encode it again")
        elif marker == _SCAN:
            if not scans and data[at + 2 : at + 3] == components:  # This scan is the whole image.
                return
            if (scans := scans + 1) > _MOST_SCANS:
                raise DamageError(f"it has over {_MOST_SCANS:,} scans. Encode it again")
        if marker not in _WITHOUT_LENGTH:
            at += int.from_bytes(data[at : at + 2])


def decode_jpeg(
    jpeg: Buffer,
    grey: bool = False,
    draft_size: tuple[int, int] = (0, 0),
    coarse_colour: bool = False,
    buffer: NDArray[np.uint8] | None = None,
) -> NDArray[np.uint8]:
    """RGB or grey pixels. Raises ValueError for any fault, though Pillow may still read the file.

    With a `draft_size`, the decoder shrinks the image as far as it can while keeping that height and width.
    `coarse_colour` repeats halved chroma where it would be interpolated, which is faster.
    """
    height, width = draft_size
    return simplejpeg.decode_jpeg(
        jpeg, "GRAY" if grey else "RGB", False, coarse_colour, height, width, buffer=buffer
    )


def decode_region(jpeg: Buffer, seek: Buffer, top: int, left: int, out: NDArray[np.uint8]) -> bool:
    """Fill `out` with the RGB pixels from (top, left) on. False leaves them to `splice` and simplejpeg."""
    try:
        native.decode(jpeg, seek, top, left, out)
    except ValueError:
        return False
    return True


def decodes_regions() -> bool:
    """Whether `decode_region` works on this processor, and gives the bytes of this build of simplejpeg."""
    return native.BUILT and _agrees_with_simplejpeg()


@functools.cache
def _agrees_with_simplejpeg() -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (35, 45, 3), np.uint8)
    for sampling in ("444", "422", "420", "440", "Gray"):
        jpeg, out = simplejpeg.encode_jpeg(noise, 90, "RGB", sampling), np.empty_like(noise)
        if not decode_region(jpeg, build_index(jpeg), 0, 0, out) or (out != decode_jpeg(jpeg)).any():
            return False
    return True


def decode_checked(jpeg: bytes, draft_size: tuple[int, int] = (0, 0)) -> NDArray[np.uint8] | None:
    """The pixels as stored, or None where Pillow must decode them. Lost image data is a `DamageError`."""
    try:
        space = simplejpeg.decode_jpeg_header(jpeg)[2]
        pixels = decode_jpeg(jpeg, space == "Gray", draft_size)
    except (ValueError, KeyError) as error:
        # Pillow reads odd headers that simplejpeg will not, but it would also paint lost data grey.
        if _LOST_DATA.search(str(error)):
            raise DamageError(f"it is truncated or corrupt ({error})") from None
        return None
    # A draft is approximate anyway, so its rounding need not be Pillow's.
    return None if space in _FOUR_CHANNELS and not any(draft_size) else pixels


def with_end_marker(jpeg: Buffer) -> bytes | None:
    """The mended file, if this is a whole JPEG that lacks only its end marker."""
    # A download that stopped leaves zeros in its place, and a few of those would decode as data.
    if jpeg[:2] != _MAGIC or bytes(jpeg[-2:]) in (_END, b"\0\0"):
        return None
    if (header := read_header(jpeg)) is None or not _has_every_scan_and_no_end(jpeg):
        return None
    ended = bytes(jpeg) + _END
    try:  # Only a decode shows whether the last scan is whole.
        check_length(ended, header.height, header.width)
        check_markers(ended)
        decode_jpeg(ended, header.colour_space == "Gray", (1, 1))
    except (ValueError, DamageError):
        return None
    return ended


def _has_every_scan_and_no_end(jpeg: Buffer) -> bool:
    """A progressive JPEG that is cut between two scans would decode with no complaint, but blurred."""
    at, missing = 2, {(-1, 0)}  # the coefficients, by component, that are yet to get their last bit
    while found := _MARKER.search(jpeg, at):
        marker, start = jpeg[found.start() + 1], found.end()
        at = start + max(int.from_bytes(jpeg[start : start + 2]), 2)
        if marker == _END[1] or at > len(jpeg):
            return False
        body = bytes(jpeg[start + 2 : at])
        if marker in _FRAMES:
            missing = {(component, number) for component in body[6:18:3] for number in range(64)}
        elif marker == _SCAN and len(body) >= 6 and not body[-1] & 15:
            missing -= {(c, n) for c in body[1:-3:2][:4] for n in range(body[-3], body[-2] + 1)}
    return not missing


def encode_jpeg(pixels: NDArray[Any], quality: int) -> bytes:
    height, width, channels = pixels.shape
    if pixels.dtype != np.uint8:
        raise DamageError("it is a 16-bit image, and JPEG holds 8 bits. Use --encoding keep, png or raw")
    if max(height, width) > _LONGEST_SIDE:
        raise DamageError(
            f"it is {height}x{width}, and a JPEG's side is at most {_LONGEST_SIDE:,}. Use --encoding png"
        )
    # At high quality, halved chroma would cost more than the quantisation does.
    space, sampling = ("GRAY", "Gray") if channels == 1 else ("RGB", "444" if quality >= 90 else "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, space, sampling, fastdct=False)


def build_index(jpeg: bytes) -> bytes:
    """The seek index, which lets a crop be decoded alone. Empty for a JPEG that must be decoded whole.

    An index also proves that the entropy-coded data is complete and that simplejpeg takes the header.
    """
    if not native.BUILT:
        return b""
    try:
        index = native.build_index(jpeg)
        # Some faults, such as a missing quantisation table, show only in a decode.
        decode_jpeg(native.splice(jpeg, index, 0, 0, 1, 1)[0])
    except (ValueError, KeyError):
        return b""
    return index if read_header(jpeg) else b""


def splice(
    jpeg: Buffer, seek: Buffer, height: int, width: int, region: tuple[int, int, int, int]
) -> tuple[Buffer, int, int, int, int]:
    """A JPEG that covers a (top, left, bottom, right) region, and the region that it holds."""
    top, left, bottom, right = region
    if not native.BUILT or not len(seek) or (bottom - top + 8) * (right - left + 8) > 0.95 * height * width:
        return jpeg, 0, 0, height, width
    try:
        return native.splice(jpeg, seek, top, left, bottom, right)
    except ValueError as error:
        raise DamageError(str(error)) from None


def _segments(jpeg: Buffer) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment of the header. The caller stops at the scan."""
    at, length = 2, len(jpeg)
    while at + 4 <= length and jpeg[at] == 0xFF:
        end = at + 2 + (jpeg[at + 2] << 8 | jpeg[at + 3])
        yield jpeg[at + 1], at, end
        at = end


def _may_have_exif(jpeg: Buffer) -> bool:
    for marker, _, _ in _segments(jpeg):
        if marker in (_APP1, _SCAN, _FILL):
            return marker != _SCAN
    return True
