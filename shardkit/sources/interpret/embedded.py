"""Reads Parquet, and the images and masks that its rows or those of a DataFrame embed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from shardkit.errors import DamageError, ShardkitError, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import name_of, spelled
from shardkit.sources.files.spool import Spool
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.keys import IMAGE_DATA_KEYS, MASK_IMAGE_KEYS, OBJECT_LABEL_KEYS, pick
from shardkit.sources.interpret.masks import PackedMask
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange
from shardkit.sources.values.arrays import mask_of
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import storable

_ROWS_AT_ONCE = 64
_MASK_KEYS = ("mask", *MASK_IMAGE_KEYS)
_IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")


def load_parquet(file: str, scratch: Path, options: SourceOptions) -> tuple[list[Any], list[str] | None]:
    """The rows, and the classes if Hugging Face listed them. Images wait in `scratch`, not in memory."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ShardkitError(f"{file} is Parquet, which needs pyarrow: pip install pyarrow") from None
    rows: list[Any] = []
    column, lists = None, dict[str, list[str]]()
    with contextlib.ExitStack() as stack:
        try:
            parquet = stack.enter_context(pyarrow.parquet.ParquetFile(file))
            about = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features")
            for batch in parquet.iter_batches(_ROWS_AT_ONCE):
                for row in batch.to_pylist():
                    row = _named(storable(row), features, "", lists)
                    if column is None and (column := embedded_column(row, options.image_column)):
                        spool = Spool(scratch)
                        stack.callback(spool.close)
                    if column and isinstance(data := bytes_in(cell := row[column]), bytes):
                        path = cell.get("path") if isinstance(cell, dict) else None
                        row[column] = {"bytes": spool.store(data), "path": path}
                    rows.append((f"row {len(rows)}", row))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise Fault(f"it cannot be read as Parquet ({error}). Download or export it again.") from None
    return rows, lists.get(spelled(options.label_column or "", lists) or pick(lists, OBJECT_LABEL_KEYS) or "")


def _named(value: Any, feature: Any, key: str, lists: dict[str, list[str]]) -> Any:
    """The value with each ClassLabel's number as its name, and -1 as None. `lists` gathers the names by key."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") in ("Sequence", "List", "LargeList"):
        return _named(value, feature.get("feature"), key, lists)
    if isinstance(value, list):
        return [_named(item, feature, key, lists) for item in value]
    if isinstance(value, dict):
        return {name: _named(item, feature.get(name), name, lists) for name, item in value.items()}
    if feature.get("_type") != "ClassLabel" or type(value) is not int:
        return value
    if key not in lists:
        lists[key] = list(map(class_name, feature.get("names", ())))
    if value >= len(lists[key]):
        raise Fault(f'its "{key}" holds {value}, and it names {len(lists[key])} classes. Export it again.')
    return lists[key][value] if value >= 0 else None


def bytes_in(cell: Any) -> bytes | FileRange | None:
    """A cell's bytes, bare or as Hugging Face's {"bytes", "path"}."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if data and isinstance(data, bytes | FileRange) else None


def embedded_column(row: dict[str, Any], stated: str | None) -> str:
    """The column that holds the image itself, or "" if none does."""
    held = {key: data for key, cell in row.items() if (data := bytes_in(cell))}
    if named := (stated and spelled(stated, row)) or pick(held, IMAGE_DATA_KEYS):
        return named if named in held else ""
    images = [
        key for key, data in held.items() if not isinstance(data, bytes) or data.startswith(_IMAGE_STARTS)
    ]
    if len(images := [key for key in images if key not in _MASK_KEYS]) > 1:
        raise ShardkitError(f"the columns {some(images)} all hold images. Pass --image-column with one.")
    return images[0] if images else ""


def embedded_annotation(
    collected: Collected, file: str, where: int | str, row: dict[str, Any], cell: Any, data: bytes | FileRange
) -> Annotation:
    """The annotation of a row that holds its image, and perhaps its mask."""
    number = str(where).removeprefix("row ")
    path = (cell.get("path") if isinstance(cell, dict) else None) or row.pop("filename", None)
    # Paths inside such files repeat, so the row is what tells one image from another.
    annotation = Annotation(f"{collected.matcher.relative(file)}/{number}", file, where, row, data=data)
    annotation.filename = name_of(str(path or number).replace("\\", "/"))
    for key in _MASK_KEYS:
        if key not in collected.options.stated_types and isinstance(mask := bytes_in(row.get(key)), bytes):
            try:
                ids = mask_of(mask)
            except (DamageError, OSError) as error:
                raise Fault(f'its "{key}" cannot be read ({error}). Replace it.') from None
            if ids is None:
                raise Fault(
                    f'its "{key}" is not a PNG of class ids. Pass --field {key}:value to keep it as it is.'
                )
            annotation.mask = PackedMask.of(ids)
            del row[key]
            break
    return annotation
