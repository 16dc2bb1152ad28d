"""One item of a Python source as a row of plain values, and the temporary file in which rows wait."""

import os
import zlib
from array import array
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.fields.rle import to_runs
from shardkit.sources.interpret.rows import take_nested
from shardkit.sources.sample import FileRange
from shardkit.sources.values.arrays import as_array, boxes_of, image_of, is_image, is_tensor, mask_of, plain

_IMAGE_KEYS = ("image", "img", "jpg", "jpeg", "png", "webp")
_MASK_KEYS = ("annotation", "segmentation", "segmentation_mask", "seg", "label_map", "label")
_ARRAY = 1


class Row(NamedTuple):
    position: int  # in the source
    image: Any  # a path, or the offset and length of its bytes in the spool
    values: dict[str, Any]  # all but the geometry
    geometry: dict[str, Any]  # "boxes", "masks" and "mask" where the item has them, and their "size"


def as_dict(item: Any, image_key: str | None, label_key: str | None) -> dict[Any, Any]:
    """Torch datasets give (image, target), where the target is a class, a mask or a dict."""
    if isinstance(item, Mapping):
        return dict(item)
    image_key = image_key or "image"
    if is_image(item):
        return {image_key: item}
    if not isinstance(item, tuple | list) or not item:
        raise ValueError(f"it is a {type(item).__name__}. Give a dict with an 'image', or (image, label)")
    if hasattr(item, "_asdict"):
        return item._asdict()
    row = {image_key: item[0]} | {f"item{place}": value for place, value in enumerate(item[2:], 2)}
    for target in item[1:2]:
        dimensions = getattr(target, "ndim", 0)
        if isinstance(target, Mapping):
            return {("image_" if key == image_key else key): value for key, value in target.items()} | row
        if isinstance(target, Image.Image) or (dimensions > 1 and _same_size(item[0], target.shape[-2:])):
            row["mask"] = target
        else:
            row[label_key or "label"] = target
    return row


class Spool:
    """Rows and images on disk: shuffling needs them all, and an iterable gives each only once."""

    def __init__(
        self, folder: Path, box_format: str | None, image_key: str | None, typed: Collection[str]
    ) -> None:
        self.nested: set[str] = set()  # the keys that objects were taken from
        self._typed = typed
        self.changes: Counter[str] = Counter()
        self._box_format, self._image_key = box_format, image_key
        self._path = str(folder / "python.spool")
        self._rows = array("q")  # each row's offset and length
        self._size = 0
        self._file = open(self._path, "xb")  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._rows) // 2

    def digest(self, position: int, item: dict[Any, Any]) -> tuple[Row, bytes]:
        """The row, and the image's bytes if it has no path. Raises `ValueError` for a bad item."""
        key = self._image_key or next((key for key in _IMAGE_KEYS if key in item), None)
        if key not in item:
            raise ValueError(
                f"it has no {self._image_key or 'image'!r}, only {', '.join(map(repr, item)) or 'nothing'}. "
                "Name the key that holds the image with image_column"
            )
        image = image_of(item.pop(key), self.changes)
        geometry = self._geometry(item)
        values = {}
        for name, value in item.items():
            try:
                values[str(name)] = plain(value)
            except ValueError as error:
                raise ValueError(f"its {name!r} {error}") from None
        if "boxes" not in geometry and (key := take_nested(values, geometry, self._box_format, self._typed)):
            self.nested.add(key)
        if isinstance(image, str):
            return Row(position, os.fsencode(image), values, geometry), b""
        return Row(position, [self._size, len(image)], values, geometry), image

    def append(self, row: Row, image: bytes) -> None:
        packed = msgpack.packb(row, default=_pack_array, unicode_errors="surrogatepass")
        self._file.write(image)
        self._file.write(packed)
        self._rows.extend((self._size + len(image), len(packed)))
        self._size += len(image) + len(packed)

    def close(self) -> None:
        self._file.close()

    def row(self, number: int) -> Row:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._rows[2 * number])
            data = file.read(self._rows[2 * number + 1])
        return Row(*msgpack.unpackb(data, ext_hook=_unpack_array, unicode_errors="surrogatepass"))

    def image(self, row: Row) -> str | FileRange:
        return os.fsdecode(row.image) if isinstance(row.image, bytes) else FileRange(self._path, *row.image)

    def _geometry(self, item: dict[Any, Any]) -> dict[str, Any]:
        """Take out of the item what must move with the image."""
        geometry: dict[str, Any] = {}
        key = next((key for key in ("boxes", "bboxes") if key in item), None)
        if key is not None and not isinstance(item[key], str | int | float):
            boxes = item.pop(key)
            geometry["boxes"] = [] if boxes is None else boxes_of(boxes, self._box_format)
            if hasattr(boxes, "canvas_size"):
                geometry["size"] = list(map(int, boxes.canvas_size))
        if (planes := _planes(item.get("masks"))) is not None:
            del item["masks"]
            geometry["masks"] = [to_runs(plane) for plane in planes]
            if "boxes" not in geometry:
                geometry["boxes"] = [_bounds(plane) for plane in planes]
            if len(planes):
                geometry["size"] = planes.shape[1:]
        for name in _MASK_KEYS:
            drawn = isinstance(item.get(name), Image.Image) and len(item[name].getbands()) == 1
            if drawn and "mask" not in item and name not in self._typed:
                item["mask"] = item.pop(name)
                self.changes[f"images under {name!r} were read as masks"] += 1
        if item.get("mask") is not None and (ids := mask_of(item["mask"])) is not None:
            del item["mask"]
            geometry["mask"] = [zlib.compress(ids.tobytes(), 1), ids.dtype.str, *ids.shape]
        return geometry


def unpack_mask(data: bytes, dtype: str, height: int, width: int, *image_size: int) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(data), dtype).reshape(height, width)


def given(value: Any, *image_size: int) -> Any:
    return value


def _planes(masks: Any) -> NDArray[Any] | None:
    """Instance masks as (K, H, W), or None for a value of another shape."""
    try:
        planes = as_array(masks)
    except ValueError:
        if all(getattr(plane, "ndim", 0) == 2 for plane in masks):
            raise ValueError("its masks differ in size. Give each the image's size") from None
        return None
    if planes.ndim == 4 and planes.shape[1] == 1:
        planes = planes[:, 0]
    if planes.ndim != 3 or planes.dtype.kind not in "buif":
        return None
    if planes.dtype.kind == "f" and (planes % 1).any():
        raise ValueError("its masks hold fractions. Threshold them, as in masks > 0.5")
    return planes


def _bounds(plane: NDArray[Any]) -> list[float]:
    rows, columns = np.flatnonzero(plane.any(axis=1)), np.flatnonzero(plane.any(axis=0))
    return list(map(float, (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else (0,) * 4))


def _same_size(image: Any, size: tuple[int, ...]) -> bool:
    if isinstance(image, Image.Image):
        return image.size[::-1] == tuple(size)
    if isinstance(image, np.ndarray) or is_tensor(image):
        return tuple(size) in (tuple(image.shape[:2]), tuple(image.shape[-2:]))
    return True


def _pack_array(value: NDArray[Any]) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, msgpack.packb((value.dtype.str, value.shape, value.tobytes())))


def _unpack_array(code: int, data: bytes) -> NDArray[Any]:
    dtype, shape, body = msgpack.unpackb(data)
    return np.frombuffer(body, dtype).reshape(shape)
