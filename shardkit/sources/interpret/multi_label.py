"""Reads several labels an image: as names, or as a flag for each class."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from shardkit.errors import OptionError, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.text import Fault, parse_cell, shown
from shardkit.sources.interpret.keys import pick
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_missing, read_number

# Each holds a list of names in `extra`, and becomes a vector with a 1 for each of those classes.
MULTI_HOT, UNCERTAIN = "multi_hot", "uncertain"
LABEL_SET_KEYS = ("labels", "label", "tags", "classes", "categories")

_SEPARATORS = ("|", ";", ",", "\t")
_TRUTH = {"false": 0, "true": 1}


def split_labels(value: Any, separator: str | None = None) -> list[str]:
    """The names in a list, or in text. Text with no other separator is split at spaces."""
    if isinstance(value, str) and value.startswith(("[", "('", '("')):
        quoted = re.findall(r"'([^']*)'", value) if re.fullmatch(r"\[(?:'[^']*'\s*)+\]", value) else None
        if not isinstance(value := quoted or parse_cell(value), list):  # NumPy prints no commas.
            raise Fault(f"its labels {shown(value)} are not a list. Fix them.")
    if isinstance(value, str):
        value = value.split(separator or next((mark for mark in _SEPARATORS if mark in value), None))
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise Fault(f"its labels {shown(value)} are not names or numbers. Fix them.")
    names = (class_name(int(item) if type(item) is bool else item) for item in items if not is_missing(item))
    return list(filter(None, names))


def label_set(collected: Collected, annotation: Annotation) -> list[str]:
    keys = (MULTI_HOT, UNCERTAIN) if collected.options.multi_label else ()
    return [name for key in keys if isinstance(names := annotation.extra.get(key), list) for name in names]


def take_label_sets(collected: Collected, keys: list[str]) -> None:
    """Take each image's labels from one column, from its several rows, or from a column of flags a class."""
    stated, good = collected.options.label_column, collected.good()
    free = [key for key in keys if key not in collected.options.stated_types]
    if (key := stated or pick(free, LABEL_SET_KEYS)) not in keys:
        if stated or len(flags := _flag_columns(good, free)) < 2:
            raise OptionError(f"--multi-label: pass --label-column. There are: {some(keys, 20) or 'none'}.")
        _take_flags(collected, flags, keep_columns=False)
        return
    cells = [cell for a in good if isinstance(cell := a.extra.get(key), str) and not cell.startswith("[")]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), None)
    has_row_a_label = len({(annotation.file, annotation.image) for annotation in good}) < len(good)
    if separator is None and not has_row_a_label and any(" " in cell for cell in cells):
        collected.note(f'"{key}" is split at spaces. If names hold spaces, separate them with semicolons')
    first: dict[tuple[str, str], Annotation] = {}
    for annotation in good:
        if key in annotation.extra:
            with collected.checking(annotation):
                names = split_labels(
                    annotation.extra.pop(key), separator or ("|" if has_row_a_label else None)
                )
                kept = first.setdefault((annotation.file, annotation.image), annotation)
                kept.extra.setdefault(MULTI_HOT, []).extend(names)
    collected.annotations = [
        a for a in collected.annotations if a.rejected or first.get((a.file, a.image), a) is a
    ]
    take_vectors(collected)


def take_vectors(collected: Collected) -> None:
    """No list of classes repeats a number or has -1, so lists such as [0, 1, 0] are a flag for each class."""
    rows = [annotation.extra for annotation in collected.good() if MULTI_HOT in annotation.extra]
    values = {_flag(name) for row in rows for name in row[MULTI_HOT]}
    widths = {len(row[MULTI_HOT]) for row in rows}
    if not values or None in values or (max(widths) < 3 and "-1" not in values):
        return
    for annotation in collected.good():
        if len(flags := annotation.extra.get(MULTI_HOT, ())) not in (0, max(widths)):
            collected.reject(annotation, f"it has {len(flags)} flags, and others have {max(widths)}. Fix it.")
    collected.numbers = {str(at): at for at in range(max(widths))}
    collected.classes = collected.classes or list(collected.numbers)
    has_doubt = collected.has_doubt or {"0", "-1"} <= values
    for row in rows:
        _set_flags(row, {str(at): _flag(flag) for at, flag in enumerate(row[MULTI_HOT])}, has_doubt)


def take_attributes(collected: Collected, keys: list[str]) -> None:
    """Without --multi-label, columns of 1 and -1 are attributes, as in CelebA. They are kept as columns too."""
    good, free = collected.good(), [key for key in keys if key not in collected.options.stated_types]
    if len(free) < 3 or MULTI_HOT in keys or any(a.label or a.boxes is not None for a in good):
        return
    flags = _flag_columns(good, free)
    if len(flags) < 2 or not any("-1" in values for values in flags.values()):
        return
    if len(flags) > 2 and set().union(*flags.values()) == {"1", "-1"}:
        collected.options = collected.options._replace(multi_label=True)
        _take_flags(collected, flags, keep_columns=True)
    elif any("" in values for values in flags.values()):
        raise OptionError(
            f"{good[0].file}: {some(flags)} hold 1, -1 and blanks. To read such columns as classes, pass "
            f"--multi-label. To keep one as numbers, pass --field '{min(flags)}:float?'."
        )


@functools.lru_cache(maxsize=64)
def _read_flag(cell: str | float | None) -> str | None:
    number = read_number(_TRUTH.get(cell.lower(), cell) if isinstance(cell, str) else cell, "")
    return "" if number is None else str(int(number)) if number in (0, 1, -1) else None


def _flag(cell: Any) -> str | None:
    """One of "1", "0", "-1" and "" for a blank; or None for a cell that is no flag."""
    return _read_flag(cell) if isinstance(cell, str | int | float | None) else None


def _flag_columns(annotations: list[Annotation], keys: list[str]) -> dict[str, set[str | None]]:
    """The columns that hold only flags, each with those that it has."""
    rows, found = [annotation.extra for annotation in annotations], {}
    for key in keys:
        if all(_flag(row.get(key)) is not None for row in rows):
            found[key] = {_flag(row[key]) for row in rows if key in row}
    return {key: values for key, values in found.items() if values - {""}}


def _take_flags(collected: Collected, flags: dict[str, set[str | None]], keep_columns: bool) -> None:
    # Beside 1 alone, -1 is no. Beside 0 or a blank, as in CheXpert, it is neither yes nor no.
    has_doubt = collected.has_doubt or any("-1" in values and values & {"0", ""} for values in flags.values())
    names = {key: class_name(key) for key in flags}
    for row in (annotation.extra for annotation in collected.good()):
        if cells := {names[k]: _flag(row[k] if keep_columns else row.pop(k)) for k in flags if k in row}:
            _set_flags(row, cells, has_doubt)
    collected.classes = list(names.values())
    collected.note(f"The classes are the columns that hold only flags: {some(flags, 10)}")
    if has_doubt:
        collected.note(f'A blank is 0 in "{MULTI_HOT}". So is -1, which is 1 in "{UNCERTAIN}"')


def _set_flags(row: dict[str, Any], flags: Mapping[str, str | None], has_doubt: bool) -> None:
    row[MULTI_HOT] = [name for name, flag in flags.items() if flag == "1"]
    if has_doubt:
        row[UNCERTAIN] = [name for name, flag in flags.items() if flag == "-1"]
