"""The class list and the splits, for a source of any format."""

from collections.abc import Mapping
from typing import Any

from shardkit.errors import OptionError
from shardkit.sources.sample import Source


def arrange(
    source: Source,
    *,
    classes: Any = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    seed: int = 0,
) -> Source:
    if classes is not None or split or split_by:
        raise OptionError("--classes, --split and --split-by are not supported yet.")
    return source
