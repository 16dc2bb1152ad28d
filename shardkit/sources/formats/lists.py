"""Reads lists with a path and a label on each line, such as train.txt and val.txt."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from shardkit.errors import ShardkitError, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import folder_of, is_image_folder, name_of, split_named, stem_of
from shardkit.sources.files.text import Fault, fatal_in, lines_of, read_text, shown
from shardkit.sources.interpret.keys import is_image_key
from shardkit.sources.interpret.masks import separate_masks
from shardkit.sources.interpret.multi_label import MULTI_HOT, split_labels, take_vectors
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import to_number

_MOST_WORDS = 4  # Longer labels are likely to be captions.
_GAP = r"(?:[\s,;|]+|$)"
# A path may hold spaces if it has quotes or an image's ending.
_PATH = re.compile(rf"""(?i)"([^"]+)"{_GAP}|(.+?\.(?:{"|".join(IMAGE_ENDINGS)})){_GAP}|([^\s,;|]+){_GAP}""")
_BEFORE_BOX = re.compile(
    r"(\S*[^\d\s]\S*)(?:\s+\d+){4}(?:\s.*)?"
)  # as in ImageNet's and Tiny ImageNet's lists


def _entries(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its path, and what follows the path."""
    for number, line in enumerate(map(str.strip, lines_of(text)), 1):
        if (match := _PATH.match(line)) and not re.match(r"#(?:\s|\D\S*\s|$)", line):
            rest = line[match.end() :].rstrip(",;| \t")
            # A second image is a mask or a pair, which is found by its name.
            yield number, match[1] or match[2] or match[3], "" if ending(rest) in IMAGE_ENDINGS else rest


def format_of(collected: Collected, file: str, head: str) -> str | None:
    """Where most lines start with an image: "table" under a header, and "list" if a label or nothing follows."""
    entries, options = list(islice(_entries(head), 50)), collected.options
    # A bare number may be anything.
    named = [len(path) > 2 and bool(collected.matcher.matches(path, file)) for _, path, _ in entries]
    is_asked = options.annotations is not None or options.format  # Its reader then names the missing images.
    if not entries or not (
        2 * sum(named) >= len(entries) or (is_asked and ending(entries[-1][1]) in IMAGE_ENDINGS)
    ):
        return None
    if not named[0] and ending(entries[0][1]) not in IMAGE_ENDINGS and any(named):
        return "list" if options.format == "list" else "table"
    labelled = 0
    for _, _, rest in entries:
        with suppress(Fault):
            labelled += options.multi_label or (
                not rest or 0 < len((_label(rest) or "").split()) <= _MOST_WORDS
            )
    if 2 * labelled <= len(entries) and not is_asked and split_named(stem_of(os.path.basename(file))):
        raise Fault("it lists a split's images, with other things than classes. Pass it as --annotations.")
    return "list" if 2 * labelled > len(entries) else None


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
    if not collected.mask_files and not collected.only_annotated:
        collected.mask_files = separate_masks(matcher.listing, None)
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
    take_vectors(collected)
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
