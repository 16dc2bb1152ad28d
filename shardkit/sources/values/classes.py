"""Class lists: those made from labels, those in a dataset's files, and those that the user gives."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from shardkit.errors import MissingFileError, OptionError, some
from shardkit.shards.format.manifest import MANIFEST_NAME, parse_manifest
from shardkit.shards.locate import NoShardsError, open_splits
from shardkit.sources.files.listing import ending
from shardkit.sources.files.naming import name_of
from shardkit.sources.files.text import Fault, fatal_in, lines_of, parse_json, parse_yaml, read_text
from shardkit.sources.values.columns import clean
from shardkit.storage.urls import is_url, redact

MOST_CLASSES = 1 << 20

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)[.,]0+")
_LIST_FILES = ("class_names.txt", "classes.txt", "labels.txt", "labelmap.txt", "_darknet.labels")
_NUMBERED_LINES = (
    re.compile(r"(?P<id>[0-9]{1,5})[\s,:;=]+(?P<name>.*\D.*)"),
    re.compile(r"(?P<name>.*?[^\d\s].*?)[\s,:;=]+(?P<id>[0-9]{1,5})"),
)
_CVAT_LINE = re.compile(r"([^:]+):\d+,\d+,\d+:.*")


def class_name(value: Any) -> str:
    """A label as text. Spreadsheets and pandas save the label 3 as 3.0."""
    text = unicodedata.normalize("NFC", " ".join(clean(str(value)).replace("\0", "").split()))
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def _look_alikes(names: list[str]) -> list[str]:
    """The names that differ from another only in case, spacing or a full stop, as typing mistakes do."""
    plain = [re.sub(r"[\s_]|\.$", "", unicodedata.normalize("NFKC", name).casefold()) for name in names]
    counts = Counter(plain)
    return [name for name, key in zip(names, plain) if counts[key] > 1]


def are_numbers(names: Iterable[str]) -> bool:
    return all(map(_NUMBER.fullmatch, names))


def infer_classes(labels: Collection[str], notes: list[str]) -> list[str]:
    """The class list for a source that has none.

    Names are sorted, as ImageFolder sorts them. Small numbers keep their values, so their gaps are filled.
    """
    if labels and are_numbers(labels):
        numbers = sorted(map(int, labels))
        if numbers[0] >= 0 and numbers[-1] < max(1000, 2 * len(numbers)):
            return list(map(str, range(numbers[-1] + 1)))
        notes.append(f"The labels are renumbered from 0: {some(map(str, numbers))} are now class names")
        return list(map(str, numbers))
    classes = sorted(labels)
    if 0 < 2 * len(words := [name for name in classes if not are_numbers([name])]) < len(classes):
        notes.append(f"Most labels are numbers, but not {some(map(repr, words))}, so all are sorted as names")
    if alike := _look_alikes(classes):
        notes.append(f"These classes look alike, and are kept apart: {some(map(repr, alike), 6)}")
    return classes


def is_class_file(path: str) -> bool:
    return name_of(path).lower() in _LIST_FILES or ending(path) == "names"


def read_class_file(path: str) -> dict[int, str]:
    """The names by their ids: a name a line, perhaps with its id; or the `names` of YAML, or a JSON list."""
    with fatal_in(path):
        text = read_text(path)
        if ending(path) in ("yaml", "yml", "json"):
            document = parse_json(text) if ending(path) == "json" else parse_yaml(text)
            if isinstance(document, dict):
                document = document.get("names", document.get("classes"))
            return numbered_names(document)
    lines = [line.strip() for line in lines_of(text) if line.strip() and not line.startswith("# ")]
    # LabelMe lists `__ignore__` first and gives it the id -1, so it is no class.
    names = [class_name(m[1] if (m := _CVAT_LINE.fullmatch(n)) else n) for n in lines if n != "__ignore__"]
    for pattern in _NUMBERED_LINES:
        found = {int(m["id"]): m["name"] for m in map(pattern.fullmatch, names) if m}
        # In "1 dollar" and "5 dollar" the numbers are part of the names, which would repeat without them.
        if len(found) == len(names) > 1 and min(found) < 2 and len(set(found.values())) > 0.9 * len(names):
            return dict(sorted(found.items()))
    return dict(enumerate(names))


def renames(given: list[str] | None, own: Iterable[str]) -> bool:
    """Whether --classes takes the place of a source's own list. One that shares a name only reorders it."""
    return given is not None and set(map(class_name, given)).isdisjoint(own)


def by_position(names: dict[int, str]) -> list[str]:
    """A list with each name at its id. An id that has none is its own name."""
    if min(names, default=0) < 0 or max(names, default=0) >= MOST_CLASSES:
        return list(names.values())
    return [names.get(number, str(number)) for number in range(max(names, default=-1) + 1)]


def numbered_names(names: Any) -> dict[int, str]:
    """A list of names, or a mapping from ids to names, in the order of the ids."""
    try:
        pairs = enumerate(names) if isinstance(names, list) else [(int(k), v) for k, v in names.items()]
        found = dict(sorted(pairs, key=lambda pair: pair[0]))
    except (AttributeError, ValueError):
        found = {}
    if not found or not all(isinstance(name, str | int) for name in found.values()):
        raise Fault("its class names are neither a list nor a mapping from ids to names. Fix them.")
    return {number: class_name(name) or str(number) for number, name in found.items()}


def given_classes(classes: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The names that `--classes` gives, as a list, a file or a dataset."""
    if isinstance(classes, str | os.PathLike):
        location = os.fspath(classes)
        if is_url(location) or not os.path.isfile(location):
            return _of_dataset(location, storage_options)
        classes = by_position(read_class_file(location))
    listed = getattr(classes, "classes", classes)
    if isinstance(listed, Mapping | set | frozenset | bytes) or not isinstance(listed, Iterable):
        raise OptionError(
            f"classes must be a list of names, a text file or a dataset, not {type(classes).__name__}."
        )
    if not (names := [clean(str(name)) for name in listed]) and listed is classes:
        raise OptionError("--classes names no class. Give a file with one name a line.")
    return names


def _of_dataset(location: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    if is_url(location) or os.path.isdir(os.path.expanduser(location)):
        with suppress(NoShardsError, MissingFileError):
            for folders, _ in open_splits(location, storage_options).values():
                for folder in folders:  # Splits share one list.
                    return parse_manifest(folder.read(MANIFEST_NAME), folder.describe(MANIFEST_NAME)).classes
    raise OptionError(
        f"--classes {redact(location)} is neither a text file nor a dataset with a {MANIFEST_NAME}. "
        "Give a file with one name a line, or a folder that shardkit wrote."
    )
