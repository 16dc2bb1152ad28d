"""Notes for the summary, on columns of numbers that may not load as their user expects."""

from collections.abc import Iterator

import numpy as np

from shardkit.fields.kinds import Kind
from shardkit.sources.values.columns import Column, is_id_name, to_number


def note_on_numbers(key: str, column: Column, text_is_meant: bool) -> Iterator[str]:
    if column.kind is Kind.FLOAT and not column.faults and _floats_merge(column.values):
        yield (
            f'"{key}" loads as float32, which cannot tell some of its numbers apart; to keep every digit, '
            f"pass --field {key}:text"
        )
    may_be_numbers = column.kind is Kind.TEXT and not text_is_meant and not is_id_name(key)
    if may_be_numbers and all(text and to_number(text) is not None for text in column.values):
        yield f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float'


def _floats_merge(values: list[float]) -> bool:
    """Whether float32 would make distinct numbers equal, more often than chance does in a long column."""
    exact = np.unique(np.array(values, np.float64))
    exact = exact[np.abs(exact) < 3.4e38]
    rounded = exact.astype(np.float32)
    gaps = np.diff(exact)[rounded[1:] == rounded[:-1]]
    return bool(10 * len(gaps) > len(exact) or (gaps >= 0.01).any())
