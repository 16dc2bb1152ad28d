"""Converts Pillow images, arrays, tensors and other Python objects to plain data, or raises `Fault`."""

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
from shardkit.images.pillow import is_transparent, open_image, to_array
from shardkit.sources.files.text import MAX_DEPTH, Fault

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
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face's undecoded image
        value = value["bytes"] or value["path"]
    if isinstance(value, str | os.PathLike):
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(os.fsdecode(value)))):
            raise Fault(f"there is no image file {path!r}. Fix the path")
        return path
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        if not (data := _file_of(value)) and is_transparent(value):
            changes["images lost their transparency"] += 1
        return data or encode_npy(to_array(ImageOps.exif_transpose(value), None))
    if isinstance(value, np.ndarray) or is_tensor(value):
        pixels = _channels_last(as_array(value), first=is_tensor(value))
        if pixels.shape[2] in (2, 4):
            changes["images lost their last band, which was taken for transparency"] += 1
        return encode_npy(_to_levels(pixels[:, :, : 3 if pixels.shape[2] > 2 else 1], changes))
    raise Fault(
        f"its image is {'missing' if value is None else f'a {type(value).__name__}'}. Give a path, encoded "
        "bytes, a Pillow image, an array or a tensor"
    )


def mask_of(value: Any) -> NDArray[Any] | None:
    """An (H, W) array of class ids, or None for a value that is not shaped like one."""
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
    if (ids := one_channel(ids)).ndim == 3:
        raise Fault(f"its mask has the shape {ids.shape}. Give one class id a pixel, as (H, W)")
    return ids if ids.dtype.isnative else ids.astype(np.float64)  # Only a native uint16 keeps its width.


def one_channel(mask: NDArray[Any]) -> NDArray[Any]:
    """A 3-D mask as (H, W) if it has one plane or is grey, and otherwise unchanged."""
    if mask.ndim != 3 or len(mask) == 1:
        return mask[0] if mask.ndim == 3 else mask
    is_grey = mask.shape[2] in _CHANNELS and not (mask[:, :, :3] != mask[:, :, :1]).any()
    return mask[:, :, 0] if is_grey else mask


def planes_of(masks: Any) -> NDArray[Any] | None:
    """Instance masks as (K, H, W), or None for a value of another shape."""
    try:
        planes = as_array(masks)
    except ValueError:
        if all(getattr(plane, "ndim", 0) == 2 for plane in masks):
            raise Fault("its masks differ in size. Give each the image's size") from None
        return None
    if planes.ndim == 4 and planes.shape[1] == 1:
        planes = planes[:, 0]
    if planes.ndim != 3 or planes.dtype.kind not in "buif":
        return None
    if planes.dtype.kind == "f" and (planes % 1).any():
        raise Fault("its masks hold fractions. Threshold them, as in masks > 0.5")
    return planes


def plain(value: Any, key: Any, depth: int = 0) -> Any:
    """The value under `key` as data that msgpack holds. An array of numbers stays one, unless it is nested."""
    if depth > MAX_DEPTH:
        raise Fault(f"its {key!r} is nested more than {MAX_DEPTH} deep. Flatten it")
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
        raise Fault(f"its {key!r} is a whole number past 64 bits. Give it as text")
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, Mapping):
        # As in JSON, keys become text: msgpack in other readers refuses numbers there.
        items = {str(name): plain(item, key, depth + 1) for name, item in value.items()}
        if len(items) < len(value):
            raise Fault(f"its {key!r} has two keys that are the same as text. Change one")
        return items
    if isinstance(value, list | tuple):
        return [plain(item, key, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytearray):
        return bytes(value)
    raise Fault(
        f"its {key!r} is a {type(value).__name__}, which shards cannot hold without pickle. Give "
        "numbers, text, bytes, arrays, or lists and dicts of those"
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
    """The pixels as (H, W, C). Where the shape allows both, `first` says that channels come first."""
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and len(pixels) in _CHANNELS and (first or pixels.shape[2] not in _CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise Fault(
            f"its image has the shape {pixels.shape}. Give (H, W), (H, W, C) or (C, H, W), with 1 to 4 channels"
            if pixels.ndim != 3 or not pixels.size
            else f"its image has {min(pixels.shape[::2])} channels. Choose one, or three as RGB"
        )
    return pixels


def _to_levels(pixels: NDArray[Any], changes: Counter[str]) -> NDArray[Any]:
    """The pixels as uint8, or as uint16 if they are 16-bit grey. `changes` counts the lossy conversions."""
    kind, size = pixels.dtype.kind, pixels.dtype.itemsize
    if (kind, size) == ("u", 1) or (kind, size, pixels.shape[2]) == ("u", 2, 1):
        return pixels
    if (kind, size) == ("u", 2):
        if 0 < pixels.max() < 1 << 14:
            raise Fault(
                f"its 16-bit colour reaches only {pixels.max()}, which is nearly black. Scale it to uint8"
            )
        changes["16-bit colour images were reduced to 8 bits"] += 1
        return (pixels >> 8).astype(np.uint8)
    if kind not in "buif":
        raise Fault(f"its image holds {pixels.dtype}. Give uint8 pixels")
    low, high = pixels.min(), pixels.max()
    if kind in "ui" and 0 <= low <= high <= 255:
        return pixels.astype(np.uint8)
    if kind in "bf" and -1e-3 <= low <= high <= 1.001:  # Resizing in float overshoots a little.
        if kind == "f":
            changes["float images were rounded to 8 bits"] += 1
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    raise Fault(
        f"its image holds {pixels.dtype} from {low:g} to {high:g}. Give uint8, uint16 grey or floats from 0 "
        "to 1; Normalize belongs in the loader's transform"
    )
