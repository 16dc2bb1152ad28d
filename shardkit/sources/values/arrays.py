"""Pillow images, arrays, tensors and other Python objects, as plain data.

Each function raises `ValueError` with the cause and the fix.
"""

import datetime
import enum
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from shardkit.images.codecs import encode_npy
from shardkit.images.pillow import open_image, to_array
from shardkit.sources.files.text import MAX_DEPTH

_CHANNELS = (1, 2, 3, 4)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_image(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | Image.Image | np.ndarray) or is_tensor(value)


def as_array(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        return np.array([as_array(item) for item in value])
    return np.asarray(value)


def image_of(value: Any, changes: Counter[str]) -> str | bytes:
    """An absolute path, or bytes: the original file's where they are known, else the pixels as .npy."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face's, undecoded
        value = value["bytes"] or value["path"]
    if isinstance(value, str | os.PathLike):
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(os.fsdecode(value)))):
            raise ValueError(f"there is no image file {path!r}. Fix the path")
        return path
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _file_of(value) or encode_npy(to_array(ImageOps.exif_transpose(value), None))
    if isinstance(value, np.ndarray) or is_tensor(value):
        return encode_npy(_levels(_channels_last(as_array(value), first=is_tensor(value)), changes))
    raise ValueError(
        f"its image is {'missing' if value is None else f'a {type(value).__name__}'}. Give a path, encoded "
        "bytes, a Pillow image, an array or a tensor"
    )


def mask_of(value: Any) -> NDArray[Any] | None:
    """A class-id map, or None for a value that has not the shape of one."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and Path(value).suffix[1:].isalpha()):
        value = open_image(Path(value).read_bytes())
    elif isinstance(value, bytes) and value.startswith(b"\x89PNG"):
        value = open_image(value)
    try:
        ids = as_array(value)
    except ValueError:  # Lists of unequal lengths.
        return None
    if ids.ndim not in (2, 3) or ids.dtype.kind not in "buif" or not ids.size:
        return None
    if ids.ndim == 3:
        if len(ids) != 1 and (ids.shape[2] not in _CHANNELS or (ids[:, :, :3] != ids[:, :, :1]).any()):
            raise ValueError(f"its mask has the shape {ids.shape}. Give one class id a pixel, as (H, W)")
        ids = ids[0] if len(ids) == 1 else ids[:, :, 0]
    if not 0 <= ids.min() <= ids.max() <= 65535 or (ids.dtype.kind == "f" and (ids % 1).any()):
        raise ValueError("its mask holds values that are not class ids. Give whole numbers from 0 to 65535")
    return ids.astype(np.uint8 if ids.max() < 256 and ids.dtype != np.uint16 else np.uint16)


def boxes_of(value: Any, box_format: str | None) -> list[list[float]]:
    """As XYXY. torchvision's BoundingBoxes know their own format."""
    if is_tensor(value) and hasattr(value, "format"):
        box_format = value.format.name.lower()
    try:
        boxes = as_array(value).astype(np.float64)
    except (ValueError, TypeError):
        boxes = np.array(np.nan)
    if not boxes.size:
        return []
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not np.isfinite(boxes).all():
        raise ValueError(f"its boxes are {value!r:.80}. Give a list of boxes, each of four numbers")
    if box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if box_format in ("xywh", "cxcywh"):
        boxes[:, 2:] += boxes[:, :2]
    if box_format is None and (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("a box ends before it begins, if read as xyxy. Fix it, or give box_format")
    return boxes.tolist()


def plain(value: Any, depth: int = 0) -> Any:
    """What msgpack holds or, at the top, an array of numbers."""
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep. Flatten it")
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic | Image.Image) or is_tensor(value):
        array = as_array(value)
        if array.dtype.kind in "mM":
            array = array.astype(str)
        if not depth and array.ndim and array.dtype.kind in "buifc":
            return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        value = array.tolist()
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ValueError("is a whole number past 64 bits. Give it as text")
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, Mapping):
        # As in JSON, keys become text: msgpack in other readers refuses numbers there.
        items = {str(key): plain(item, depth + 1) for key, item in value.items()}
        if len(items) < len(value):
            raise ValueError("has two keys that are the same as text. Change one")
        return items
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytearray):
        return bytes(value)
    raise ValueError(
        f"is a {type(value).__name__}, which shards cannot hold without pickle. Give numbers, text, bytes, "
        "arrays, or lists and dicts of those"
    )


def _file_of(image: Image.Image) -> bytes | None:
    """The file of an image that was opened and never loaded, and so cannot have been changed."""
    file = getattr(image, "fp", None)
    drafted = getattr(image, "decoderconfig", None)
    if file is None or not getattr(image, "tile", None) or image.tell() or drafted:
        return None
    file.seek(0)
    return file.read()


def _channels_last(pixels: NDArray[Any], *, first: bool) -> NDArray[Any]:
    """`first` is the habit of the array's library, which settles shapes that could be either."""
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and len(pixels) in _CHANNELS and (first or pixels.shape[2] not in _CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise ValueError(f"its image has the shape {pixels.shape}. Give (H, W), (H, W, C) or (C, H, W)")
    return pixels[:, :, : 3 if pixels.shape[2] > 2 else 1]  # Alpha goes, as it does when a file is loaded.


def _levels(pixels: NDArray[Any], changes: Counter[str]) -> NDArray[Any]:
    kind, size = pixels.dtype.kind, pixels.dtype.itemsize
    if (kind, size) == ("u", 1) or (kind, size, pixels.shape[2]) == ("u", 2, 1):
        return pixels
    if (kind, size) == ("u", 2):
        changes["16-bit colour images were reduced to 8 bits"] += 1
        return (pixels >> 8).astype(np.uint8)
    if kind not in "buif":
        raise ValueError(f"its image holds {pixels.dtype}. Give uint8 pixels")
    low, high = pixels.min(), pixels.max()
    if kind in "ui" and 0 <= low <= high <= 255:
        return pixels.astype(np.uint8)
    if kind in "bf" and -1e-3 <= low <= high <= 1.001:  # Resizing in float overshoots a little.
        if kind == "f":
            changes["float images were rounded to 8 bits"] += 1
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    raise ValueError(
        f"its image holds {pixels.dtype} from {low:g} to {high:g}. Give uint8, uint16 grey or floats from 0 "
        "to 1; Normalize belongs in the loader's transform"
    )
