"""Reads lists with a path and a label on each line, such as train.txt and val.txt."""

import re
from collections.abc import Iterator
from contextlib import suppress

from shardkit.errors import ShardkitError, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.naming import folder_of, is_image_folder, name_of, split_named
from shardkit.sources.files.text import Fault, fatal_in, lines_of, read_text, shown
from shardkit.sources.interpret.keys import is_image_key
from shardkit.sources.interpret.multi_label import MULTI_HOT, split_labels
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import to_number

_HEAD_BYTES = 1 << 14
_GAP = r"(?:[\s,;|]+|$)"
# A path may hold spaces if it has quotes or an image's ending.
_PATH = re.compile(rf"""(?i)"([^"]+)"{_GAP}|(.+?\.(?:{"|".join(IMAGE_ENDINGS)})){_GAP}|([^\s,;|]+){_GAP}""")
_BEFORE_BOX = re.compile(
    r"(\S*[^\d\s]\S*)(?:\s+\d+){4}(?:\s.*)?"
)  # as in ImageNet's and Tiny ImageNet's lists
_TEXT_COLUMN = re.compile(r"(?i)caption|comment|text|description")
_ONLY_BOX = re.compile(r"\d+(?:\s+\d+){3}")


def _entries(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its path, and what follows the path."""
    for number, line in enumerate(map(str.strip, lines_of(text)), 1):
        if (match := _PATH.match(line)) and not re.match(r"#(?:\s|\D\S*\s|$)", line):
            yield number, match[1] or match[2] or match[3], line[match.end() :].rstrip(",;| \t")


def _head(file: str) -> list[tuple[int, str, str]]:
    with suppress(Fault):
        return list(_entries(read_text(file, _HEAD_BYTES)))[:50]
    return []


def is_list(matcher: ImageMatcher, file: str) -> bool:
    """Whether most of a text file's first lines start with an image. A bare number may be anything."""
    head = _head(file)
    if head and is_image_key(head[0][1]) and _TEXT_COLUMN.search(head[0][2]):
        return False  # a table of captions, as Flickr8k's captions.txt is
    paths = [path for _, path, _ in head]
    named = [path for path in paths if len(path) > 2 or not path.isdecimal()]
    return 2 * sum(bool(matcher.matches(path, file)) for path in named) >= len(paths) > 0


def has_labels(collected: Collected, file: str) -> bool:
    """Whether each line is an image and a label. A header, or numbers that are no class, make it a table."""
    head = _head(file)
    if not head or not (ending(head[0][1]) in IMAGE_ENDINGS or is_list(collected.matcher, file)):
        return False
    if is_image_key(head[0][1]) or any(not rest for _, _, rest in head[:1]):
        return False
    with suppress(Fault):
        return collected.options.multi_label or {_label(rest) for _, _, rest in head} != {None}
    return False


def _label(text: str) -> str | None:
    if match := _BEFORE_BOX.fullmatch(text):
        return class_name(match[1])
    numbers = [to_number(word) for word in re.split(r"[\s,;|]+", text)]
    if "\t" in text or (None not in numbers and len(numbers) > 1):
        raise Fault(f"{shown(text)} is more than one label. Pass --multi-label, or --format table.")
    if len(numbers) == 1 and (numbers[0] or 0) % 1:
        raise Fault(f"{shown(text)} is not a class. For other values, pass --format table.")
    if len(numbers) == 1 and isinstance(numbers[0], float):  # NumPy saves 1 as 1.000e+00.
        return str(int(numbers[0]))
    if text.lower() in ("nan", "n/a", "#n/a", "null"):
        return None
    return class_name(text.removeprefix('"').removesuffix('"')) or None


def read(collected: Collected, files: list[str]) -> None:
    matcher, collected.joins_folders = collected.matcher, True
    boxes = {file for file in files if all(_ONLY_BOX.fullmatch(rest) for _, _, rest in _head(file))}
    if 0 < len(boxes) < len(files) and not collected.options.multi_label:  # Tiny ImageNet has one a class.
        collected.note(f"Not read: {some(map(matcher.relative, sorted(boxes)))}, with boxes and no labels")
        files = [file for file in files if file not in boxes]
    collected.description = f"lists of paths ({some(map(matcher.relative, files))})"
    for file in files:
        with fatal_in(file):
            entries = list(_entries(read_text(file)))
        if entries and is_image_key(entries[0][1]) and not matcher.matches(entries[0][1], file):
            del entries[0]  # a header
        if len(entries) > 20 and all(rest == str(at) for at, (_, _, rest) in enumerate(entries, 1)):
            raise ShardkitError(
                f"{file} numbers its lines, and has no labels. Pass --annotations with a list that has."
            )
        for line, path, rest in entries:
            try:
                annotation = Annotation(matcher.find(path, file), file, line)
            except Fault as fault:
                collected.problem(file, line, fault)
                continue
            collected.annotations.append(annotation)
            with collected.checking(annotation):
                if collected.options.multi_label:
                    annotation.extra[MULTI_HOT] = split_labels(rest)
                else:
                    annotation.label = _label(rest)
        if any(_BEFORE_BOX.fullmatch(rest) for _, _, rest in entries[:50]):
            collected.note(f"Not read: the numbers after each label in {matcher.relative(file)}")
    if not any(annotation.label or annotation.extra for annotation in collected.annotations):
        _label_by_folder(collected)
    elif len({(a.file, a.image) for a in collected.annotations}) < len(collected.annotations):
        collected.note("Some images are on several lines of one list, and are written once a line")


def _label_by_folder(collected: Collected) -> None:
    """Lists of bare paths only divide class folders into splits, as Food-101's do."""
    names = [name_of(folder_of(annotation.image)[:-1]) for annotation in collected.annotations]
    if len(set(names)) > 1 and not any(not n or split_named(n) or is_image_folder(n) for n in set(names)):
        for annotation, name in zip(collected.annotations, names):
            annotation.label = class_name(name)
        collected.note("The lists have no labels, so each image has its folder's")
