"""Hands a source to the reader for its kind: files, tars or Python objects."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError
from shardkit.sources.arrange import arrange
from shardkit.sources.classes import given_classes
from shardkit.sources.detect import open_source
from shardkit.sources.python import read_python
from shardkit.sources.sample import Source
from shardkit.storage.folder import Folder

_ARRANGING = ("classes", "split", "split_by", "seed")
_PYTHON = ("classes", "box_format", "image_column", "label_column", "field_types")


def read_source(
    source: Any, spool: Path, dest: Folder, storage_options: Mapping[str, Any] | None, **options: Any
) -> Source:
    if isinstance(source, str | os.PathLike) or _is_frame(source):
        return open_source(source, **options)
    _refuse_others(options, _PYTHON, "a Python source")
    if options["classes"] is not None:
        options["classes"] = given_classes(options["classes"], storage_options)
    found = read_python(source, spool=spool, **{name: options[name] for name in _PYTHON})
    return arrange(found, **{name: options[name] for name in _ARRANGING})


def _is_frame(source: Any) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def _refuse_others(options: Mapping[str, Any], allowed: tuple[str, ...], kind: str) -> None:
    for name, value in options.items():
        if value is not None and name not in (*allowed, *_ARRANGING):
            raise OptionError(f"The option {name} does not apply to {kind}. Leave it out.")
