"""Reads a row for each image or for each box: CSV, TSV, JSON Lines, a JSON list, Parquet or a DataFrame."""

from typing import Any, NamedTuple

from shardkit.errors import ShardkitError, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.delimited import Sheet, parse_delimited
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import in_mask_folder, name_of, plain_key, stem_of
from shardkit.sources.files.text import (
    Fault,
    SeveralDocuments,
    fatal_in,
    lines_of,
    parse_json,
    read_text,
    shown,
)
from shardkit.sources.interpret.embedded import bytes_in, embedded_annotation, embedded_column, load_parquet
from shardkit.sources.interpret.keys import MASK_KEYS, is_image_key, keys_in
from shardkit.sources.interpret.multi_label import label_set
from shardkit.sources.interpret.records import interpret
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Notation, decimal_mark, is_missing, storable

_FRAME_NAME = "the DataFrame"

_ROWS_TO_TRY = 200


class Table(NamedTuple):
    file: str
    rows: list[tuple[int | str, dict[str, Any] | Fault]]  # each with its line or number
    notation: Notation
    note: str = ""
    classes: list[str] | None = None  # where the file lists them

    def keys(self) -> list[str]:
        return keys_in(row for _, row in self.rows if isinstance(row, dict))


def is_data_frame(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def read(collected: Collected, files: list[str]) -> None:
    frame = collected.options.annotations
    tables = [_load_data_frame(frame)] if is_data_frame(frame) else []
    for file in files:
        with fatal_in(file):
            if ending(file) == "parquet":
                rows, classes = load_parquet(file, collected.scratch, collected.options)
                tables.append(Table(file, rows, Notation(), classes=classes))
            else:
                tables.append(parse_table(collected, file, read_text(file)))
    collected.description = f"a table ({some(map(collected.matcher.relative, files)) or 'a DataFrame'})"
    _read_rows(collected, tables)


def _load_data_frame(frame: Any) -> Table:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(drop=any(name in frame.columns for name in frame.index.names))
    elif len(frame) and isinstance(frame.index[0], str):
        frame = frame.reset_index()
    names = [str(name).strip() for name in frame.columns]
    if len(set(names)) < len(names):
        raise ShardkitError(f"{_FRAME_NAME} has two columns with one name. Rename one.")
    columns = []
    for at in range(len(names)):
        series = frame.iloc[:, at]
        columns.append(
            [None if gone else storable(v) for v, gone in zip(series.tolist(), series.isna().tolist())]
        )
    rows: list[Any] = [(f"row {at}", dict(zip(names, cells))) for at, cells in enumerate(zip(*columns))]
    return Table(_FRAME_NAME, rows, Notation(whole_numbers_are_floats=True))


def parse_table(collected: Collected, file: str, text: str) -> Table:
    if ending(file) in ("json", "jsonl", "ndjson"):
        return Table(file, _json_rows(text, ending(file) != "json"), Notation())
    stated = collected.options.image_column
    sheet = parse_delimited(
        text,
        lambda cell: is_image_key(cell) or (stated is not None and plain_key(cell) == plain_key(stated)),
        lambda cell: bool(collected.matcher.matches(cell, file)),
    )
    notation = Notation(text_cells=True, whole_numbers_are_floats=True, decimal=_decimal_mark(sheet))
    names, width = sheet.names, len(sheet.names)
    joined = next((name for name in names if plain_key(name) in ("imageidclassid", "imagelabel")), "")
    joined = joined if "EncodedPixels" in names else ""  # Kaggle's cells such as 1.jpg_3
    rows: list[Any] = sheet.rows  # changed in place, so that a million rows are not held twice
    for at, (line, cells) in enumerate(rows):
        if len(cells) > width and any(cells[width:]):
            cause = f"it has {len(cells)} cells and the header has {width}. Quote any cell with a comma."
            rows[at] = line, Fault(cause)
        else:
            row = dict(zip(names, cells))
            row.pop("", None)
            if joined in row:
                row["image"], _, row["class"] = row.pop(joined).rpartition("_")
            rows[at] = line, row
    note = f"{name_of(file)} has no header row to name its columns, so they are {some(filter(None, names))}"
    return Table(file, rows, notation, "" if sheet.has_header else note)


def _decimal_mark(sheet: Sheet) -> str:
    cells = [cell for _, row in sheet.rows[:2000] for cell in row]
    has_points = any("." in cell and cell[-1].isdigit() for cell in cells)
    # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
    return decimal_mark(cells) or ("," if sheet.delimiter == ";" and not has_points else "")


def _json_rows(text: str, lines: bool) -> list[Any]:
    """`lines` says that the file is named as JSON Lines. Files of either name may hold the other form."""
    try:
        document = parse_json(text) if not lines or text.lstrip().startswith("[") else None
    except Fault as fault:
        if not lines and not isinstance(fault, SeveralDocuments):
            raise
        document = None
    if document is not None:
        if (records := records_in(document)) is None:
            raise Fault("it is not a list of records. Pass --format if it is not a table.")
        return [(f"record {number}", _checked(record)) for number, record in enumerate(records, 1)]
    rows: list[Any] = []
    for number, line in enumerate(lines_of(text), 1):
        if line.strip():
            try:
                rows.append((number, _checked(parse_json(line.lstrip("\ufeff")))))
            except Fault as fault:
                rows.append((number, fault))
    return rows


def _checked(record: Any) -> dict[str, Any] | Fault:
    return record if isinstance(record, dict) else Fault(f"{shown(record)} is not a JSON object. Fix it.")


def records_in(document: Any) -> list[Any] | None:
    """The rows of a JSON document: a list, a list under some key, or a mapping from file names."""
    if isinstance(document, list):
        return document if any(isinstance(record, dict) for record in document[:_ROWS_TO_TRY]) else None
    if not isinstance(document, dict) or not document:
        return None
    if 2 * sum(ending(key) in IMAGE_ENDINGS for key in document) > len(document):
        return [
            {"filename": key} | (value if isinstance(value, dict) else {_key_for(value): value})
            for key, value in document.items()
        ]
    if any(is_image_key(key) and isinstance(value, str) for key, value in document.items()):
        return [document]
    lists = [value for value in document.values() if isinstance(value, list) and records_in(value)]
    return lists[0] if len(lists) == 1 else None


def _key_for(value: Any) -> str:
    return "value" if isinstance(value, list | float) else "label"


def image_columns(collected: Collected, table: Table) -> list[str]:
    """The columns that best name images. More than one means that they cannot be told apart."""
    rows = [row for _, row in table.rows[:: len(table.rows) // _ROWS_TO_TRY + 1] if isinstance(row, dict)]
    scores = {}
    hits: dict[str, list[list[str]]] = {}
    for key in keys_in(rows):
        if key.lower() in MASK_KEYS or key == collected.options.label_column:
            continue
        cells = [_stated_name(row.get(key)) for row in rows]
        hits[key] = [collected.matcher.matches(cell, table.file) if cell else [] for cell in cells]
        found = [paths[0] for paths in hits[key] if paths]
        spelled = any(ending(cell) in IMAGE_ENDINGS for cell in cells)
        # Matches alone are weak evidence: the labels 1 and 2 also match the images 1.jpg and 2.jpg.
        named = is_image_key(key) or key.lower() == "id"
        if found and (spelled or named or (2 * len(set(found)) > len(rows) and key.lower() != "label")):
            masks = all(in_mask_folder(path[: path.rfind("/") + 1]) for path in found)
            scores[key] = (2 * len(found) > len(rows), not masks, spelled, is_image_key(key), named)
    best = [key for key, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:  # Columns that all point to the same images are as good as one.
        sure = max(best, key=lambda key: sum(len(paths) == 1 for paths in hits[key]))
        if all(
            set(ours) <= set(theirs) for key in best for ours, theirs in zip(hits[sure], hits[key]) if theirs
        ):
            return [sure]
    return best


def _stated_name(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict):  # Hugging Face's Image feature
        value = value.get("path")
    return "" if is_missing(value) or isinstance(value, list | dict | bytes | tuple) else class_name(value)


def _image_column(collected: Collected, table: Table, keys: list[str]) -> str:
    if stated := collected.options.image_column:
        if stated not in keys:
            raise ShardkitError(
                f"--image-column {stated}: {table.file} has only the columns {some(keys, 20)}."
            )
        return stated
    found = image_columns(collected, table) or [key for key in keys if is_image_key(key)][:1]
    if len(found) > 1:
        raise ShardkitError(
            f"{table.file}: the columns {shown(found[0])} and {shown(found[1])} both name images. "
            "Pass --image-column with the one to store."
        )
    if not found:
        raise ShardkitError(
            f"{table.file}: none of the columns {some(keys, 20)} names images under {collected.matcher.top}. "
            "Pass --image-column, or give the folder of the images as the source and this as --annotations."
        )
    return found[0]


def _read_rows(collected: Collected, tables: list[Table]) -> None:
    marks = {table.notation.decimal for table in tables} - {""}
    notation = next((table.notation for table in tables if table.notation.text_cells), tables[0].notation)
    collected.notation = notation._replace(decimal=marks.pop() if len(marks) == 1 else "")
    for table in tables:
        if not table.rows:
            raise ShardkitError(f"{table.file} has no rows. Export it again.")
        collected.spell_options(keys := table.keys())
        column = embedded = _embedded_column(collected, table)
        if keys and not embedded:
            column = _image_column(collected, table, keys)
        for where, row in table.rows:
            try:
                if isinstance(row, Fault):
                    raise row
                name = _stated_name(cell := row.pop(column, None))
                if embedded and (data := bytes_in(cell)):
                    annotation = embedded_annotation(collected, table.file, where, row, cell, data)
                elif name:
                    annotation = Annotation(collected.matcher.find(name, table.file), table.file, where, row)
                else:
                    raise Fault(f"{shown(column)} names no image. Fill it in, or remove the row.")
            except Fault as fault:
                collected.problem(table.file, where, fault)
                continue
            collected.annotations.append(annotation)
        collected.notes += filter(None, [table.note])
    if all(name_of(table.file) == "_classes.csv" for table in tables) and not collected.options.multi_label:
        _label_one_hot(collected)
    interpret(collected, "xywh" if all(stem_of(table.file) == "metadata" for table in tables) else None)
    used = {name for a in collected.good() for name in (a.label, *(a.labels or ()), *label_set(collected, a))}
    if (listed := tables[0].classes) and set() < used - {None} <= set(listed):
        collected.classes = listed


def _embedded_column(collected: Collected, table: Table) -> str:
    """The column that holds the images themselves, if any. In a DataFrame, paths that lead to files win."""
    first = table.rows[0][1]
    column = embedded_column(first, collected.options.image_column) if isinstance(first, dict) else ""
    return "" if column and table.file == _FRAME_NAME and _names_files(collected, first) else column


def _names_files(collected: Collected, row: Any) -> bool:
    stated = collected.options.image_column
    names = (_stated_name(cell) for key, cell in row.items() if stated in (None, key) and key != "label")
    return any(collected.matcher.matches(name, _FRAME_NAME) for name in names if name)


def _label_one_hot(collected: Collected) -> None:
    """Make a label of Roboflow's columns, of which each is a class and holds 0 or 1."""
    rows = [annotation.extra for annotation in collected.annotations]
    if collected.options.label_column or not rows:
        return
    chosen = [[key for key, cell in row.items() if cell not in ("0", "0.0")] for row in rows]
    if any(len(keys) != 1 or row[keys[0]] not in ("1", "1.0") for row, keys in zip(rows, chosen)):
        collected.note("Not every image has exactly one class, so each is a field: --multi-label joins them")
        return
    collected.classes = keys_in(map(class_name, row) for row in rows)
    for annotation, keys in zip(collected.annotations, chosen):
        annotation.label = class_name(keys[0])
    collected.note("The label is the column that holds the 1; the columns are kept as well")
