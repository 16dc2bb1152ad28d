"""Says why Pillow cannot open a file that is an image all the same."""

import contextlib
import io
import re
import sys
import warnings

from PIL import TiffImagePlugin

from shardkit.errors import DamageError
from shardkit.images.pillow import open_image

# Each format's first bytes, its name, and the package that adds it to Pillow.
_PLUGINS = (
    (rb"....ftyp(?:avif|avis)", "AVIF", "pillow-avif-plugin"),
    (rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)", "HEIF", "pillow-heif"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", "pillow-jxl-plugin"),
)
_BITS, _BANDS, _SAMPLE_FORMAT = 258, 277, 339  # TIFF's tags


def why_unreadable(data: bytes) -> str | None:
    """The cause and the fix, or None if the bytes are nothing that is known here."""
    with contextlib.suppress(DamageError):
        open_image(data, max_pixels=sys.maxsize)
        return None  # The fault is in a later page.
    for start, name, package in _PLUGINS:
        if re.match(start, data, re.DOTALL):
            return (
                f"it is {name}, which this Pillow cannot open. Convert it to JPEG or PNG, or register "
                f"{package} in Python before calling write"
            )
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the image. Run git lfs pull"
    if data[:4] in TiffImagePlugin.PREFIXES:
        # A directory that is damaged fails in many ways, and then Pillow's own cause stands.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
            file = io.BytesIO(data)
            file.seek(tags.next)
            tags.load(file)
            numbers = {2: "signed ", 3: "floating-point "}.get(tags.get(_SAMPLE_FORMAT, (1,))[0], "")
            if tags[_BANDS] > 1 or numbers:
                return (
                    f"it is a TIFF with {tags[_BANDS]} {numbers}{tags[_BITS][0]}-bit bands, which Pillow cannot "
                    "open. Save one band or three, as unsigned 8-bit or 16-bit values"
                )
    return None
