"""Lists a folder, tells which of its files are images, and reads their headers."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from shardkit.errors import ShardkitError
from shardkit.images.codecs import NPY_MAGIC, decode
from shardkit.images.pillow import no_pixel_limit
from shardkit.sources.files.text import Fault
from shardkit.sources.sample import FileRange, read_image

# A file with one of these endings is meant as an image, so one that cannot be read is an error.
IMAGE_ENDINGS = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff ppm pgm pbm pnm jp2 j2k tga avif heic heif".split()  # noqa: SIM905
)
# These are never opened to look for an image, because a dataset may hold one for every image.
_OTHER_ENDINGS = frozenset(
    "json jsonl xml txt csv tsv yaml yml md py ipynb html pdf zip tar gz npy npz pt mat db ini ico".split()  # noqa: SIM905
)
# Pillow recognises these, but has no decoder for them or would start another program.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


@dataclass
class Listing:
    """The files under a folder, as sorted relative paths with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # each with a closing slash

    def take_images(self, taken: set[str]) -> list[str]:
        """Remove these images, which have turned out to be masks, and return their full paths."""
        self.images = [path for path in self.images if path not in taken]
        return [os.path.join(self.root, path) for path in sorted(taken)]


def ending(name: str) -> str:
    """The extension in lower case, without its dot."""
    _, dot, last = name.rpartition(".")
    return last.lower() if dot and "/" not in last else ""


def is_yaml(path: object) -> bool:
    return isinstance(path, Path) and ending(path.name) in ("yaml", "yml") and path.is_file()


def find_images(root: Path) -> list[str]:
    """Every image under `root`, as sorted relative paths."""
    return list_folder(root).images


def list_folder(root: Path) -> Listing:
    listing = Listing(root)
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        folder = os.path.join(root, prefix)
        try:
            status = os.stat(folder)
            identity = (status.st_dev, status.st_ino)
            if status.st_ino and identity in above:  # a link to a folder that holds it
                continue
            listing.folders.append(prefix)
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or name in _LITTER:
                        continue
                    if entry.is_dir():
                        pending.append((f"{prefix}{name}/", (*above, identity)))
                    elif entry.is_file() or not os.path.exists(entry):  # a broken link is reported later
                        usual = name.endswith((".jpg", ".png")) or is_image(entry.path)
                        (listing.images if usual else listing.others).append(prefix + name)
        except OSError as error:
            where = error.filename or folder
            raise ShardkitError(f"cannot list {where}: {error.strerror}. Check the path.") from None
    listing.images.sort()
    listing.others.sort()
    listing.folders.sort()
    return listing


def is_image(path: str) -> bool:
    extension = ending(path)
    if extension in IMAGE_ENDINGS or extension in _OTHER_ENDINGS:
        return extension in IMAGE_ENDINGS
    try:
        with open(path, "rb") as file:
            if file.read(8).startswith((b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")):
                return True
        with opened(path):
            return True
    except (OSError, Fault):
        return False


@contextmanager
def opened(path: str | BinaryIO, what: str = "") -> Iterator[Image.Image]:
    """An image of any size, with only its header read. Check its size before touching its pixels."""
    try:
        with no_pixel_limit(), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.format in _NOT_DECODED:
                raise ValueError(f"it is {image.format}")
            yield image
    except ShardkitError:
        raise
    except Exception as error:  # Pillow fails in many ways on files that are not images
        raise Fault(f"{what or path} cannot be read as an image ({error}). Replace it.") from None


def image_sizes(source: str | bytes | FileRange) -> list[tuple[int, int]]:
    """The (height, width) that annotations may refer to: upright, then as stored if EXIF turns it."""
    data = b"" if isinstance(source, str) else read_image(source)
    if data.startswith(NPY_MAGIC):
        return [decode(data, None).shape[:2]]
    with opened(source if isinstance(source, str) else io.BytesIO(data)) as image:
        width, height = image.size
        # Look in `info` first: getexif() decodes a whole PNG if its header has no EXIF.
        turned = "exif" in image.info and image.getexif().get(0x0112) in (5, 6, 7, 8)
    return [(width, height), (height, width)] if turned else [(height, width)]
