"""Tells which format a source's annotation files have, and runs that format's reader."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending, is_yaml, list_folder
from shardkit.sources.files.naming import split_named, split_of_file, stem_of
from shardkit.sources.files.text import Fault, SeveralDocuments, parse_json, read_text
from shardkit.sources.formats import FORMATS, lists, others, table, yolo
from shardkit.sources.interpret.keys import is_image_key, pick

_FILES_TO_TRY = 8
_HEAD_BYTES = 1 << 18
_LARGE_BYTES = 1 << 23
_NAMED_LIKE_ANNOTATIONS = re.compile(r"(?i)label|annot|train|val|test|data|target|truth|_classes")
_ABOUT_THE_DATASET = re.compile(
    r"(?i).*submission.*|dataset[-_](?:info|infos|dict|metadata)|state|_?info|notes|meta|package|shardkit|sizes"
)


def read_annotations(collected: Collected) -> None:
    matcher, options = collected.matcher, collected.options
    name, files = ("table", []) if table.is_data_frame(options.annotations) else _choose(collected)
    format = FORMATS[name or "folders"]
    embeds = format.embeds_images or table.is_data_frame(options.annotations)
    left_out = others.unopened(matcher.listed.others) if matcher.listed else []
    if not matcher.anywhere and not matcher.listing.images and not embeds:
        fix = ". ".join(left_out) or "Give the folder that holds the images as the source"
        raise ShardkitError(f"no images under {matcher.top}. {fix}.")
    collected.notes += left_out
    for option in ("image_column", "label_column", "box_format"):
        value = getattr(options, option)
        # A format that has no choice of box format holds corners, so "xyxy" is true of it.
        if value is not None and option not in format.options and (option, value) != ("box_format", "xyxy"):
            flag = "--" + option.replace("_", "-")
            raise OptionError(f"{flag} does not apply to {format.title}. Drop it, or pass --annotations.")
    collected.description = f"{format.title} ({collected.describe_files(files)})"
    format.load().read(collected, files)


def _choose(collected: Collected) -> tuple[str | None, list[str]]:
    """The format and its files. No format means that there are only images."""
    matcher, given, format = collected.matcher, collected.options.annotations, collected.options.format
    if format and not FORMATS[format].endings:
        if given:
            raise OptionError(f"--format {format} reads no annotations. Drop it, or drop --annotations.")
        return format, []
    if is_yaml(given):
        given, format = None, "yolo"
    if given and not given.is_dir():
        others.refuse([str(given)], by_ending=True)
        # People also say "json" for a table that is saved as JSON.
        own = _format_of_file(collected, str(given)) if format in (None, "json") else format
        return own if format is None or own == "table" else format, [str(given)]
    listing = list_folder(given) if given else matcher.listing
    files = [os.path.join(listing.root, path) for path in listing.others]
    collected.outside = [matcher.relative(file) for file in files] if given else []
    survey = _Survey(collected, files)
    if format:
        chosen = survey.files.get(format) or survey.on_request.get(format)
        if not chosen:
            others.refuse(chosen := _candidates(format, files, listing.root))
        return format, chosen
    if not survey.files:
        others.refuse([] if collected.mask_files else survey.unread)
        if given or not listing.images:  # No earlier write of this can have passed these files over.
            survey.files, survey.on_request = survey.on_request, {}
    if len(survey.files) > 1:
        readings = [
            f"{FORMATS[name].title} ({matcher.relative(own[0])})" for name, own in survey.files.items()
        ]
        flags = " or ".join(f"--format {name}" for name in survey.files)
        raise ShardkitError(f"{listing.root} could be read as {' or as '.join(readings)}. Pass {flags}.")
    if survey.unmatched and not survey.files:  # The reader will name each row's missing image.
        return "table", survey.unmatched
    format, files = next(iter(survey.files.items()), (None, []))
    survey.report_the_rest(files)
    if format is None and given:
        raise ShardkitError(
            f"--annotations {given} holds none for the images under {matcher.top}. Each file is named "
            "as its image; check both paths, or pass --format."
        )
    if format is None and any(folder.endswith("SegmentationClass/") for folder in listing.folders):
        return "voc", []
    return format, files


def _candidates(name: str, files: list[str], root: Path) -> list[str]:
    """Every file that could be of the format, so that its reader can say what is wrong with them."""
    title, endings = FORMATS[name].title, FORMATS[name].endings
    files = [
        file for file in files if ending(file) in endings and (name != "yolo" or yolo.is_label_file(file))
    ]
    if not files:
        raise ShardkitError(f"no .{endings[0]} files under {root} to read as {title}. Pass --annotations.")
    return files


class _Survey:
    """A folder's files, sorted by the format that each seems to have."""

    def __init__(self, collected: Collected, files: list[str]) -> None:
        self.collected, self.matcher = collected, collected.matcher
        self.files: dict[str, list[str]] = defaultdict(list)  # by format
        self.broken: dict[str, Fault] = {}  # files that look like annotations and cannot be read
        self.unmatched: list[str] = []  # tables whose images are all missing
        self.on_request: dict[str, list[str]] = defaultdict(list)  # by a format that only a flag chooses
        self.unread: list[str] = []  # files that no format takes
        self.empty: list[str] = []  # empty text files that are named after an image
        self.of_splits: list[str] = []  # text files such as train.txt in which no images were recognised
        groups = defaultdict(list)
        for file in files:
            is_about_all = _ABOUT_THE_DATASET.fullmatch(stem_of(os.path.basename(file)))
            if is_about_all and not self.matcher.beside(file):
                self.unread += [file] if ending(file) in FORMATS["table"].endings else []
            else:
                groups[os.path.dirname(file), ending(file)].append(file)
        for (_, extension), group in groups.items():
            foreign = others.of_other_tools(group)
            self.unread += foreign
            group = sorted(set(group) - set(foreign))
            if extension == "parquet":
                self.on_request["parquet"] += group
            elif extension == "json":
                self._sort_json([file for file in group if self.matcher.beside(file)], group)
            elif name := _sniff(extension, _heads(group)):
                self.files[name] += group
            elif extension in FORMATS["yolo"].endings:
                self._sort_text(group)
            elif extension in FORMATS["table"].endings:
                for file in group:
                    self._sort_table(file)
            elif extension in others.MAY_HOLD_ANNOTATIONS:
                self.unread += group
        for own in filter(None, (self.files.get("yolo"), self.on_request.get("captions"))):
            own += self.empty  # Empty files alone are no evidence of either.
        self.files = {name: sorted(own) for name, own in self.files.items() if own}

    def report_the_rest(self, chosen: list[str]) -> None:
        """Refuse a broken file that belongs with the chosen ones, and name every other that is not read."""
        for file, fault in self.broken.items():
            if not chosen and self.matcher.listing.images:
                raise ShardkitError(
                    f"{fault.fatal(file)} To ignore it, pass --format flat or --format folders."
                )
            same_name = os.path.basename(file) in map(os.path.basename, chosen)
            of_a_split = split_of_file(self.matcher.relative(file)) and ending(file) in map(ending, chosen)
            if same_name or (of_a_split and file not in self.unmatched):
                raise fault.fatal(file)
        if {"yolo", "voc"} & self.files.keys():  # These read their own lists.
            self.on_request.pop("list", None)
        else:
            self.unread += self.of_splits
        for name, files in self.on_request.items():
            found = some(map(self.matcher.relative, files))
            self.collected.note(f"Not read: {found}. For {FORMATS[name].title}, pass --format {name}")
        if unread := some(map(self.matcher.relative, sorted([*self.unread, *self.broken]))):
            self.collected.note(f"Not read: {unread}. If one holds annotations, pass it as --annotations")

    def _sort_text(self, files: list[str]) -> None:
        paired = dict.fromkeys(file for file in files if self.matcher.beside(file))
        if listing := {file for file in files if file not in paired and lists.is_list(self.matcher, file)}:
            self.on_request["list"] += sorted(listing)
            files = [file for file in files if file not in listing]
        self.of_splits += [file for file in files if file not in paired and split_named(stem_of(file))]
        files = [file for file in files if file in paired or yolo.is_label_file(self.matcher.relative(file))]
        filled = [file for file in paired if os.path.isfile(file) and os.path.getsize(file) > 2]
        in_labels_folder = filled and "labels" in self.matcher.relative(next(iter(paired))).split("/")
        if in_labels_folder or _look_like_yolo(filled):
            self.files["yolo"] += [file for file in files if file in paired or _look_like_yolo([file])]
        elif paired and not filled:
            self.empty += paired
        else:
            self.unread += [file for file in files if file not in paired]
            if filled:
                self.on_request["captions"] += paired

    def _sort_json(self, paired: list[str], files: list[str]) -> None:
        """`paired` are named after images. They all get one format, told from a few of them."""
        seen = [_format_of_json(file) for file in _spread(paired)]
        shared = next((n for n in reversed(FORMATS) if n in seen and n not in ("json", "table")), "json")
        self.files[shared] += paired
        rest = sorted(set(files) - set(paired))
        for file in rest:
            own = _format_of_json(file)
            if isinstance(own, Fault) and len(paired) >= len(rest):
                self.files[shared].append(file)
            elif isinstance(own, Fault):
                self.broken[file] = own
            elif own == "table":
                self._sort_table(file)
            else:
                (self.files[own] if own else self.unread).append(file)

    def _sort_table(self, file: str) -> None:
        try:
            (self.files["table"] if self._names_images(file) else self.unread).append(file)
        except Fault as fault:
            self.broken[file] = fault

    def _names_images(self, file: str) -> bool:
        """Whether a column of the table names images. Raises `Fault` if one seems meant to, and none does."""
        collected = self.collected
        try:
            start = table.load_table(collected, file, _HEAD_BYTES)
        except Fault:  # The cut may have fallen inside a quoted cell.
            start = table.load_table(collected, file)
        keys = start.keys()
        if collected.options.image_column in keys or table.image_columns(collected, start):
            return True
        if not keys and start.rows and isinstance(fault := start.rows[0][1], Fault):
            raise Fault(fault.cause, start.rows[0][0])
        has_image_key = any(map(is_image_key, keys))
        suggestive = _NAMED_LIKE_ANNOTATIONS.search(os.path.basename(file)) or pick(keys, ("id",))
        if not has_image_key and not (suggestive and ending(file) != "json"):
            return False
        whole = table.load_table(collected, file)
        if table.image_columns(collected, whole):
            return True
        if not whole.rows:
            raise Fault("it has no rows. Export it again.")
        if has_image_key:
            self.unmatched.append(file)
        raise Fault(
            f"none of its columns ({', '.join(keys[:20])}) names images under {self.matcher.top}. "
            "Pass --image-column, or give the folder that holds the images as the source."
        )


def _format_of_file(collected: Collected, file: str) -> str:
    """The format of a file that the user named."""
    extension = ending(file)
    if extension == "json":
        if isinstance(name := _format_of_json(file), Fault):
            raise name.fatal(file)
        return name or "json"
    if name := _sniff(extension, _heads([file])):
        return name
    options = collected.options
    names_columns = options.label_column or options.image_column or options.field_types
    if extension == "txt" and not names_columns and lists.has_labels(collected, file):
        return "list"
    # A text file whose lines start with an image's name is a table, whatever numbers follow.
    if extension == "txt" and (
        not _look_like_yolo([file]) or ending(next(_heads([file])).split()[0]) in IMAGE_ENDINGS
    ):
        return "table"
    return next((name for name, format in FORMATS.items() if extension in format.endings), "table")


def _format_of_json(file: str) -> str | Fault | None:
    try:
        is_large = os.path.isfile(file) and os.path.getsize(file) > _LARGE_BYTES
        if is_large and (name := _guess_large_json(file)):
            return name
        document = parse_json(read_text(file))
    except SeveralDocuments:
        return "table"
    except Fault as fault:
        return fault
    return _sniff("json", iter([document])) or ("table" if table.records_in(document) else None)


def _guess_large_json(file: str) -> str | None:
    """Search the text for telling keys, so that a large file is parsed only once, by its reader."""
    head = read_text(file, _HEAD_BYTES).lstrip()
    if head.startswith("["):
        return "table"
    if re.search(r'"images"\s*:\s*\[\s*\{|"annotations"\s*:\s*\[\s*\{', head) and '"shapes"' not in head:
        with open(file, "rb") as stream:
            while chunk := stream.read(_LARGE_BYTES):
                if b'"image_id"' in chunk:
                    return "coco"
    return None


def _sniff(extension: str, contents: Iterator[Any]) -> str | None:
    """The first format that recognises one of these contents. They are read only if a format may."""
    modules = {name: format.load() for name, format in FORMATS.items() if extension in format.endings}
    sniffers = {name: module.sniff for name, module in modules.items() if hasattr(module, "sniff")}
    read = list(contents) if sniffers else []
    return next((name for name, sniff in sniffers.items() if any(map(sniff, read))), None)


def _look_like_yolo(files: list[str]) -> bool:
    return any(map(yolo.looks_like_labels, _heads(files)))


def _spread(files: list[str]) -> list[str]:
    """A few of the files, evenly spaced."""
    return files[:: len(files) // _FILES_TO_TRY + 1]


def _heads(files: list[str]) -> Iterator[str]:
    """The first text of a few of the files."""
    for file in _spread(files):
        with suppress(Fault):
            yield read_text(file, 4096)
