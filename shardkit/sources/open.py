"""Hands a source to the reader for its kind: files, tars or Python objects."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.sources.finish.arrange import arrange
from shardkit.sources.finish.notes import cautions
from shardkit.sources.formats.detect import is_data_frame, open_source
from shardkit.sources.formats.python import read_python
from shardkit.sources.formats.tars import is_tars, read_tars
from shardkit.sources.sample import Source
from shardkit.sources.values.classes import given_classes
from shardkit.storage.folder import Folder
from shardkit.storage.urls import is_url

_ARRANGING = ("classes", "split", "split_by", "seed")
_PYTHON = ("classes", "box_format", "image_column", "label_column", "field_types")


def read_source(
    source: Any, spool: Path, dest: Folder, storage_options: Mapping[str, Any] | None, **options: Any
) -> Source:
    found = _read(source, spool, dest, storage_options, options)
    found.notes += cautions(found)
    return found


def _read(
    source: Any, spool: Path, dest: Folder, storage_options: Mapping[str, Any] | None, options: dict[str, Any]
) -> Source:
    if options["classes"] is not None:
        options["classes"] = given_classes(options["classes"], storage_options)
    is_path = isinstance(source, str | os.PathLike)
    if is_tars(source) and not (is_path and _says_files(source, options)):
        _refuse_others(options, (), "tars")
        _refuse_overlap([source] if is_path else source, dest)
        found = read_tars(source, spool=spool, storage_options=storage_options)
    elif is_path or is_data_frame(source):
        return open_source(source, **options)
    else:
        _refuse_others(options, _PYTHON, "a Python source")
        found = read_python(source, spool=spool, **{name: options[name] for name in _PYTHON})
    return arrange(found, **{name: options[name] for name in _ARRANGING})


def _says_files(source: Any, options: Mapping[str, Any]) -> bool:
    """A folder of a few images may hold a tar too."""
    return os.path.isdir(source) and any(options[name] is not None for name in ("annotations", "format"))


def _refuse_others(options: Mapping[str, Any], allowed: tuple[str, ...], kind: str) -> None:
    for name, value in options.items():
        if value is not None and name not in (*allowed, *_ARRANGING):
            raise OptionError(f"The option {name} does not apply to {kind}. Leave it out.")


def _refuse_overlap(locations: list[Any], dest: Folder) -> None:
    """For object stores. Local sources tell the destination which folders they read."""
    inner = dest.describe().rstrip("/") + "/"
    for location in filter(is_url, locations):
        outer = location.rstrip("/") + "/"
        if inner.startswith(outer) or outer.startswith(inner):
            raise ShardkitError(
                f"The destination {dest.describe()} and the source lie one inside the other. Choose another "
                "prefix for the destination."
            )
