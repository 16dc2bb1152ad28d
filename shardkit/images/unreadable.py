"""Says why Pillow cannot open a file."""

import contextlib
import io
import re
import warnings

from PIL import TiffImagePlugin

# Each format's first bytes, its name, and the package that adds it to Pillow.
_PLUGINS = (
    (rb"....ftyp(?:avif|avis)", "AVIF", "pillow-avif-plugin"),
    (rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)", "HEIF", "pillow-heif"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", "pillow-jxl-plugin"),
)
_BITS, _BANDS, _SAMPLE_FORMAT = 258, 277, 339  # TIFF's tags


def why_unreadable(data: bytes) -> str:
    """The cause, with the fix if these bytes are an image all the same."""
    for start, name, package in _PLUGINS:
        if re.match(start, data, re.DOTALL):
            return f"it is {name}, which this Pillow cannot open. Convert it, or register {package} in Python"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the image. Run git lfs pull"
    if data[:4] in TiffImagePlugin.PREFIXES:
        return _tiff_fault(data)
    return "it is not an image" if data else "it is empty"


def _tiff_fault(data: bytes) -> str:
    # Damage fails in many ways.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags.get(_BANDS, 1), tags[_BITS][0]
        numbers = {2: "signed ", 3: "floating-point "}.get(tags.get(_SAMPLE_FORMAT, (1,))[0], "")
        found = f"it is a TIFF with {bands} {numbers}{bits}-bit band{'s' * (bands > 1)}"
        if numbers or bits not in (8, 16):
            return f"{found}, which Pillow cannot open. Save one band or three, as unsigned 8-bit or 16-bit values"
        if bands == 3:
            return f"{found} that it does not call RGB, so Pillow cannot open it. Save it with the photometric RGB"
        if bands > 1:
            return f"{found}, and an image is grey or RGB. Save one band, or three as RGB"
    return "it is a TIFF that is damaged, or that Pillow cannot open. Save it again as PNG"
