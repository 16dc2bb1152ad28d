"""Reads Hugging Face's datasets without decoding their images, and finds their splits and class names."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardkit.errors import OptionError
from shardkit.sources.interpret import keys
from shardkit.sources.options import SourceOptions


def _is_a(value: Any, *names: str) -> bool:
    """The library is never imported here: whoever holds one of its objects has done that."""
    library = sys.modules.get("datasets")
    kinds = [getattr(library, name, None) for name in names]
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def is_dataset(source: Any) -> bool:
    return _is_a(source, "Dataset", "IterableDataset")


def splits_of(source: Any) -> dict[str, Any] | None:
    """The datasets in a DatasetDict, by the name of the folder that each will get."""
    if not _is_a(source, "DatasetDict", "IterableDatasetDict"):
        return None
    splits = {str(name): dataset for name, dataset in source.items()}
    for name in splits:
        if not re.fullmatch(r"\w([\w.-]*\w)?", name):
            raise OptionError(f"The split {name!r} cannot name a folder. Rename it.")
    return splits


def rows(dataset: Any, options: SourceOptions) -> Iterator[Any]:
    """The rows, with the image as its file's bytes or path, and without a label that says "none"."""
    features = dataset.features or {}
    label_key = options.label_column or "label"
    images = [name for name, feature in features.items() if _is_a(feature, "Image")]
    column = options.image_column or next((key for key in keys.IMAGE_DATA_KEYS if key in features), None)
    renamed = column is None and len(images) == 1
    column = images[0] if renamed else column
    # A transform, or a mode other than the loader's own, changes the pixels, so those are what is meant.
    as_stored = column in images and features[column].mode in (None, "RGB")
    if as_stored := as_stored and getattr(dataset, "format", {}).get("type") != "custom":
        dataset = dataset.cast_column(column, type(features[column])(decode=False))
    for row in dataset:
        if not isinstance(row, Mapping):
            yield row
            continue
        row = dict(row)
        if _is_a(features.get(label_key), "ClassLabel") and row.get(label_key) == -1:
            del row[label_key]
        try:
            if as_stored and isinstance(row.get(column), Mapping):
                _take_file(row, str(column))
        except OSError as error:
            yield error
            continue
        yield {"image": row.pop(column), **row} if renamed and column in row else row


def _take_file(row: dict[str, Any], column: str) -> None:
    data, path = row[column]["bytes"], row[column]["path"]
    if data is None and path and "://" in path:  # in an archive or on the Hub
        with sys.modules["datasets.utils.file_utils"].xopen(path, "rb") as file:
            data = file.read()
    row[column] = path if data is None else data
    if data is not None and path and "filename" not in row:
        inner = path.partition("::")[0]
        is_whole = os.path.isabs(inner) or "://" in inner.removeprefix("zip://")
        row["filename"] = (
            os.path.basename(inner.partition("?")[0]) if is_whole else inner.removeprefix("zip://")
        )


def class_names(dataset: Any, label_key: str) -> list[str] | None:
    """The names of the label's ClassLabel or, where there is no such column, of the objects'."""
    features = dataset.features or {}
    if label_key in features:
        return getattr(_element(features[label_key]), "names", None)
    for group in map(_element, features.values()):
        if isinstance(group, Mapping) and (key := keys.pick(group, keys.OBJECT_LABEL_KEYS)):
            return getattr(_element(group[key]), "names", None)
    return None


def _element(feature: Any) -> Any:
    """What a list holds, or else the feature itself."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)


def unused_classes(dataset: Any, label_key: str) -> list[str]:
    """A note on each ClassLabel column that is stored as plain numbers."""
    features = dataset.features or {}
    return [
        f'"{name}" has class names, which are not kept; to load it as "label", pass label_column="{name}"'
        for name, feature in features.items()
        if label_key not in features and _is_a(feature, "ClassLabel")
    ]
