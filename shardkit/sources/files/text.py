"""Reads annotation files as text, JSON, XML and YAML, in any common encoding and within safe limits."""

import ast
import json
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from xml.etree import ElementTree

import charset_normalizer
import numpy as np

from shardkit.errors import ShardkitError, printable, warn
from shardkit.nested import MAX_DEPTH

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!(?i:utf))([\w.-]+)["']""")
_FOUR_NUMBERS = re.compile(r"[-+0-9.eE]+(?:[\s,]+[-+0-9.eE]+){3}")
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it."
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxlist = 2, 120, 6


class Fault(ShardkitError):
    """Something wrong in an annotation. The code that catches it adds the name of the file or item."""

    def __init__(self, cause: str, where: int | str = "") -> None:
        super().__init__(cause)
        self.cause, self.where = cause, where

    def fatal(self, file: str) -> ShardkitError:
        """The error for a file that nothing can be taken from."""
        return ShardkitError(f"{locate(file, self.where)}: {self.cause}")


class SeveralDocuments(Fault):
    """Text that holds one JSON value after another, as JSON Lines does."""


@contextmanager
def fatal_in(file: str) -> Iterator[None]:
    """Wrap the reading of a file that the whole source depends on, so that a fault stops the write."""
    try:
        yield
    except Fault as fault:
        raise fault.fatal(file) from None


def locate(file: str, where: int | str) -> str:
    """A file and a place in it, for a message. A number is a line."""
    if isinstance(where, int):
        return f"{file}, line {where}"
    return f"{file}, {where}" if where else file


def shown(value: Any) -> str:
    """A value from a file, short enough for a message."""
    return _SHORT.repr(value)


def read_text(path: str) -> str:
    """The file's text. Line ends stay as they are."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise Fault(f"it cannot be read ({error.strerror}). Check the path and its permissions.") from None
    allowed = [declared[1].decode()] if (declared := _DECLARED.match(data)) else _ENCODINGS
    # The first encoding that decodes is wanted. Judged as prose, short UTF-8 such as "€µ" loses to Windows-1252.
    best = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=99, cp_isolation=allowed
    ).best()
    if best is None or "\0" in str(best)[:2]:
        raise Fault("it is not text in a known encoding. Save it as UTF-8.")
    if best.encoding == "cp1252" and not declared:
        folder = printable(os.path.dirname(path) or ".")  # one warning for a folder of many such files
        warn(f"Annotations in {folder} are not UTF-8 and were read as Windows-1252. Check accented names.")
    return str(best).lstrip("\ufeff").rstrip("\x1a")


def lines_of(text: str) -> list[str]:
    """Split at line ends only: `str.splitlines` also splits at separators that JSON strings may hold."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def read_lines(path: str) -> list[str]:
    """The stripped lines of a list that the whole source depends on, without the empty ones."""
    with fatal_in(path):
        return [line.strip() for line in lines_of(read_text(path)) if line.strip()]


def parse_json(text: str, hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    if len(text) > 2 * MAX_DEPTH and _nests_too_deep(text):
        raise Fault(_TOO_DEEP)
    try:
        return json.loads(text, object_hook=hook)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise Fault("it is empty, which is not valid JSON. Export it again.") from None
        cause = (
            f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Fix it there."
        )
        raise (SeveralDocuments if error.msg == "Extra data" else Fault)(cause, error.lineno) from None
    except ValueError:
        raise Fault("it holds a number with thousands of digits. Put that in quotes.") from None


def parse_cell(value: Any) -> Any:
    """The list or dict that a cell spells, as JSON, Python or NumPy prints one. Other values pass through."""
    if not isinstance(value, str):
        return value
    text = f"[{value}]" if _FOUR_NUMBERS.fullmatch(value) else value
    if text[:1] in ("[", "(", "{"):
        with suppress(Fault):
            return parse_json(text)
        # Only strings go to `literal_eval`, which would read all of NumPy's ['a' 'b'] as ['ab'].
        with suppress(Fault, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            parts = _QUOTED.split(text)
            parts[1::2] = [json.dumps(ast.literal_eval(quoted)) for quoted in parts[1::2]]
            parts[::2] = map(_as_json, parts[::2])
            return parse_json("".join(parts))
    return value


def _as_json(unquoted: str) -> str:
    """Turn tuples into lists, and give NumPy's `[1. 2.]` its comma and no bare points."""
    text = re.sub(r"(?<=\d)\.(?!\d)", "", unquoted.replace("(", "[").replace(")", "]"))
    return re.sub(r"(?<=[\d\]])\s+(?=[-\d\[])", ",", text)


def _nests_too_deep(text: str) -> bool:
    """Count the open brackets outside strings, before the parser can run out of stack on them."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    data = text.encode(errors="replace")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = (brackets & 2).astype(np.int8) - 1  # this bit is set in [ and {, and clear in ] and }
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH)


def parse_xml(text: str) -> ElementTree.Element:
    """The root element, with tags in lower case and without their namespaces."""
    if "<!ENTITY" in text:
        raise Fault("it declares XML entities, which can expand without bound. Remove its DOCTYPE.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        cause = str(error).partition(": line")[0]
        raise Fault(f"it is not valid XML ({cause}). Fix it there.", error.position[0]) from None
    level = [root]
    for _ in range(MAX_DEPTH):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            return root
    raise Fault(_TOO_DEEP)


def parse_yaml(text: str) -> Any:
    """YAML with every scalar as text. Other loaders would turn the classes `no` and `007` into False and 7."""
    import yaml

    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise Fault(_TOO_DEEP)
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise Fault(f"it is not valid YAML ({cause}). Fix it there.", mark.line + 1 if mark else "") from None
