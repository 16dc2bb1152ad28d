"""Parses CSV and TSV as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.text import Fault, lines_of, shown

_DELIMITERS = "\t;,|"  # the earlier wins a tie, because commas are also found in numbers and sentences
_HEAD = 50
_DECLARED = re.compile(r'"?sep=(.)"?[^\w\r\n]*(?:\r\n|\r|\n)')


class Sheet(NamedTuple):
    names: list[str]
    rows: list[tuple[int, list[str]]]  # each with its line
    delimiter: str
    has_header: bool


def parse_delimited(
    text: str, is_image_name: Callable[[str], bool], is_image: Callable[[str], bool]
) -> Sheet:
    """`is_image_name` recognises the image column's header, and `is_image` a cell that names an image."""
    declared = _DECLARED.match(text)
    if declared:
        text = "\n" + text[declared.end() :]
    limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter = declared[1] if declared else _delimiter(text[:200_000])
        text = re.sub(r" +(?=[\r\n]|$)", "", text.replace("\xa0", " ")) if delimiter == " " else text
        rows = _rows(text, delimiter, is_image)
    finally:
        csv.field_size_limit(limit)
    if not rows:
        raise Fault("it is empty. Export it again.")
    at = _header_row([cells for _, cells in rows[:_HEAD]], is_image_name, is_image)
    header = [] if at is None else rows[at][1]
    rows = [row for row in rows[0 if at is None else at + 1 :] if row[1] != header]
    if "#" in text:
        rows = [row for row in rows if not _is_comment(row[1], is_image)]
    if not rows and any(map(is_image_name, header)):
        raise Fault("it has no rows. Export it again.")
    widths = {len(cells) for _, cells in rows[:_HEAD]}
    if delimiter == " " and widths == {len(header) + 1}:  # CelebA and R give the first column no name.
        header = header and ["filename", *header]
    width = len(header) or max(widths)
    names = [" ".join(name.split()) for name in header + [""] * (width - len(header))]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Fault(f"two columns are named {shown(twice[0])}. Rename one.")
    for column, name in enumerate(names):
        if not name and any(column < len(cells) and cells[column] for _, cells in rows):
            names[column] = f"column{column + 1}"
    return Sheet(names, rows, delimiter, has_header=at is not None)


def _reader(
    text: str, delimiter: str, *, strict: bool = False, quotes: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Fault(f"a quotation mark is not closed ({error}). Close it, or write it twice.", line) from None


def _delimiter(head: str) -> str:
    """The delimiter that gives the most rows of one width."""

    def agreement(delimiter: str) -> float:
        widths = [len(cells) for _, cells in islice(_reader(head, delimiter), _HEAD)]
        width, rows = max(Counter(widths).items(), key=lambda pair: pair[::-1], default=(0, 0))
        return rows + sum(w > 1 for w in widths) if width > 1 else 0

    best = max(_DELIMITERS, key=agreement)
    if agreement(best):
        return best
    words = [line.split() for line in head.splitlines()[:_HEAD] if line.strip()]
    spaced = 2 * sum(len(row) > 1 and ending(row[0]) in IMAGE_ENDINGS for row in words) >= len(words)
    return " " if spaced else ","


def _rows(text: str, delimiter: str, is_image: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
    try:
        try:
            rows = list(_reader(text, delimiter, strict=True))
        except Fault:  # Spaces after a closing quote are harmless.
            tidy = re.sub(rf'(?<=") +(?={re.escape(delimiter)}|\r|\n|$)', "", text)
            rows = list(_reader(tidy, delimiter, strict=True))
        for line, cell in (
            (n, c) for n, cells in (rows if '"' in text else ()) for c in cells if delimiter in c
        ):
            inner = [part for row in lines_of(cell) if delimiter in row for part in row.split(delimiter)]
            if len(lines_of(cell)) > 1 and cell[0] not in "[{(" and any(map(is_image, inner)):
                raise Fault("a quotation mark takes in the rows below it. Close it, or write it twice.", line)
    except Fault:
        if delimiter != "\t":  # TSV often has no quoting at all.
            raise
        rows = list(_reader(text, delimiter, quotes=False))
    if '="' in text:  # Exports write ="007" to stop spreadsheets from dropping the zeros.
        rows = [(line, [re.sub(r'^="([^"]*)"$', r"\1", cell) for cell in cells]) for line, cells in rows]
    return rows


def _header_row(
    head: list[list[str]], is_image_name: Callable[[str], bool], is_image: Callable[[str], bool]
) -> int | None:
    """The header's position among the first rows, past any titles. None if the data start at once."""

    def is_data(cells: list[str]) -> bool:
        # A header may hold 1 and 2, which also match 1.jpg and 2.jpg, but not in its first cell.
        words = [cell for at, cell in enumerate(cells) if cell and not (at and cell.isdigit())]
        return any(is_image(cell) or (ending(cell) in IMAGE_ENDINGS and " " not in cell) for cell in words)

    # pandas leaves the name of its index empty.
    filled = [sum(map(bool, cells)) + (not cells[0] and all(cells[1:])) for cells in head]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1])[0]
    wide = [at for at, count in enumerate(filled) if count >= max(min(usual, 2), usual - 1)]
    named = [at for at, cells in enumerate(head) if any(map(is_image_name, cells))]
    first_data = next((at for at in wide if at not in named and is_data(head[at])), len(head))
    above = [at for at in wide if at < first_data]
    if titled := [at for at in named if at < first_data]:
        return max(titled, key=lambda at: (filled[at], -at))
    return next((at for at in above if filled[at] >= usual), above[0] if above else None)


def _is_comment(cells: list[str], is_image: Callable[[str], bool]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:]) and not is_image(cells[0])
