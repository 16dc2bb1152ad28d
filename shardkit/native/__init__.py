"""The C extension, where it was built."""

import importlib
from typing import Any

from shardkit.errors import warn_once

native: Any
try:
    native = importlib.import_module("shardkit.native._native")
except ImportError:
    native = None


def warn_if_missing() -> None:
    if native is None:
        warn_once(
            "shardkit's C extension is not built, so JPEGs get no seek index and are decoded whole, at about "
            "half the speed. Install a C compiler, then install shardkit again."
        )
