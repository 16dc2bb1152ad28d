"""Tells which format a source's annotation files have, and runs that format's reader."""

import os
import re
from collections import defaultdict
from contextlib import suppress

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import ending, is_yaml, list_folder
from shardkit.sources.files.naming import spelled, split_of_file, stem_of
from shardkit.sources.files.text import Fault, SeveralDocuments, fatal_in, lines_of, parse_json, read_text
from shardkit.sources.formats import FORMATS, coco, labelme, lists, others, sidecars, table, voc, yolo
from shardkit.sources.interpret.keys import is_image_key, pick

_FILES_TO_TRY = 8
_HEAD = 1 << 18
_LARGE = 1 << 23
_UNREAD, _EMPTY = "unread", "empty"  # beside the formats, for files that none takes
_READ = {extension for format in FORMATS.values() for extension in format.endings}
_TO_IGNORE = "To write the images alone, pass --format flat or --format folders."
_STARTS_AS_COCO = re.compile(r'(?s)\s*\{.*?"(?:images|annotations)"\s*:\s*\[\s*\{')
_NAMED_LIKE_ANNOTATIONS = re.compile(r"(?i)label|annot|train|val|test|data|target|truth|_classes")
_ABOUT_THE_DATASET = re.compile(
    r"(?i).*submission.*|dataset[-_](?:info|infos|dict|metadata)|state|_?info|notes|meta|package|shardkit|sizes"
)


class _NoImages(Fault):
    """A table whose images are all missing, as those of a test split may be."""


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
    try:
        format.load().read(collected, files)
    except ShardkitError as error:
        if name == "parquet" and options.annotations is options.format is None and matcher.listing.images:
            error.args = (f"{error} {_TO_IGNORE}",)
        raise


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
        return _format_of_named(collected, str(given)), [str(given)]
    listing = list_folder(given) if given else matcher.listing
    files = [os.path.join(listing.root, path) for path in listing.others]
    collected.outside = [matcher.relative(file) for file in files] if given else []
    found, faults = _sort(collected, files)
    unread = found.pop(_UNREAD, [])
    if format:  # If none seems to be of the format, its reader says what is wrong with those that could be.
        title, endings = FORMATS[format].title, FORMATS[format].endings
        could = [file for file in files if ending(file) in endings]
        if not could:
            raise ShardkitError(
                f"no .{endings[0]} files under {listing.root} to read as {title}. Pass --annotations."
            )
        chosen = found.get(format) or [file for file in could if not yolo.is_about_all(file)] or could
        _refuse_broken(collected, chosen, faults)
        return format, chosen
    first = {name: kept for name, own in found.items() if (kept := [f for f in own if _comes_first(name, f)])}
    if not first and any(folder.endswith("SegmentationClass/") for folder in listing.folders):
        return "voc", []
    if len(readings := first or found) > 1:
        titles = [f"{FORMATS[name].title} ({matcher.relative(own[0])})" for name, own in readings.items()]
        flags = " or ".join(f"--format {name}" for name in readings)
        raise ShardkitError(
            f"{listing.root} could be read as {' or as '.join(titles)}. Pass {flags}, or --annotations."
        )
    format, chosen = next(iter(readings.items()), (None, []))
    _refuse_broken(collected, chosen, faults)
    if format is None and given:
        raise ShardkitError(
            f"--annotations {given} holds none for the images under {matcher.top}. Each file is named "
            "as its image; check both paths, or pass --format."
        )
    rest = {*unread, *faults}.union(*found.values()).difference(chosen)
    if format in ("yolo", "voc"):  # These read their own lists.
        rest = {file for file in rest if ending(file) != "txt" or not _names_a_split(file)}
    if rest:
        names = some(map(matcher.relative, sorted(rest)))
        collected.note(f"Not read: {names}. If one holds annotations, pass it as --annotations")
    return format, chosen


def _comes_first(format: str, file: str) -> bool:
    """Lists, captions and Parquet often lie beside a dataset's real annotations, so they give way."""
    return format == "yolo" or ending(file) not in ("txt", "parquet")


def _names_a_split(file: str) -> bool:
    return bool(split_of_file(os.path.basename(file)))


def _refuse_broken(collected: Collected, chosen: list[str], faults: dict[str, Fault]) -> None:
    """Refuse a file that cannot be read, if there is no other or if it belongs with the chosen ones."""
    paths, names, endings = set(chosen), set(map(os.path.basename, chosen)), set(map(ending, chosen))
    for file, fault in faults.items():
        is_other_tools = isinstance(fault, others.OtherTool)
        if not chosen and collected.matcher.listing.images and not (is_other_tools and collected.mask_files):
            raise ShardkitError(f"{fault.fatal(file)} {_TO_IGNORE}")
        of_a_split = _names_a_split(file) and ending(file) in endings and type(fault) is Fault
        is_left_to_reader = file in paths and not is_other_tools
        if (of_a_split or os.path.basename(file) in names) and not is_left_to_reader:
            raise fault.fatal(file)


def _sort(collected: Collected, files: list[str]) -> tuple[dict[str, list[str]], dict[str, Fault]]:
    """The files by the format that each seems to have, and the faults of those that cannot be read."""
    groups, found, faults = defaultdict(list), defaultdict[str, list[str]](list), dict[str, Fault]()
    for file in files:
        if ending(file) in _READ:
            groups[os.path.dirname(file), ending(file)].append(file)
        elif ending(file) in others.DATA_ENDINGS:
            found[_UNREAD].append(file)
    for (_, extension), group in groups.items():
        own = list(filter(collected.matcher.beside, group)) if extension in ("json", "xml", "txt") else []
        shared = _UNREAD
        try:
            found[shared := _format_of_sidecars(collected, own)] += own
        except others.OtherTool as fault:
            faults |= dict.fromkeys(own, fault)
        for file in sorted(set(group) - set(own)):
            try:
                if not _ABOUT_THE_DATASET.fullmatch(stem_of(os.path.basename(file))):
                    name = _format_of(collected, file, unasked=True)
                    found[name if name and (name != "yolo" or shared == "yolo") else _UNREAD].append(file)
                elif extension in FORMATS["table"].endings:
                    found[_UNREAD].append(file)
            except Fault as fault:
                if extension != "txt" and 2 * len(own) >= len(group) and type(fault) is Fault:
                    found[shared].append(file)  # It is one of those, and costs only its own image.
                else:
                    faults[file] = fault
    empty = found.pop(_EMPTY, [])  # Empty files alone are no evidence of either.
    if name := next((name for name in ("yolo", "captions") if found[name]), None):
        found[name] += empty
    found[_UNREAD] = [f for f in found[_UNREAD] if _names_a_split(f) or not yolo.is_about_all(f)]
    return {name: sorted(own) for name, own in found.items() if own}, faults


def _format_of_sidecars(collected: Collected, files: list[str]) -> str:
    """Files that are named after images, and share a folder and an ending, get one format from a few of them."""
    if files and ending(files[0]) == "txt":
        files = [file for file in files if os.path.isfile(file) and os.path.getsize(file) > 2]
    if not files:
        return _EMPTY
    extension, texts, seen = ending(files[0]), [], []
    for file in files[:: len(files) // _FILES_TO_TRY + 1]:
        with suppress(Fault):  # The reader reports it.
            texts.append(read_text(file))
            seen.append(_format_of_json(texts[-1]) if extension == "json" else None)
    for text in texts:
        others.refuse_tool(extension, text[:_HEAD])
    if extension == "json":
        return next((name for name in ("labelme", "coco") if name in seen), "json")
    if extension == "xml":
        return "voc" if any(map(voc.sniff, texts)) else _UNREAD
    if "labels" in collected.matcher.relative(files[0]).split("/") or any(map(yolo.sniff, texts)):
        return "yolo"
    text = "".join(texts)
    return "captions" if sum(map(str.isalpha, text)) > sum(map(str.isdigit, text)) else _UNREAD


def _format_of_named(collected: Collected, file: str) -> str:
    """The format of a file that the user named."""
    others.refuse_ending(file)
    options = collected.options
    with fatal_in(file):
        name = _format_of(collected, file, unasked=False)
    if options.format and (options.format, name) != ("json", "table"):  # People say "json" for a table too.
        return options.format
    if name == "list" and (options.label_column or options.image_column or options.field_types):
        return "table"
    return name or {"json": "json", "xml": "voc"}.get(ending(file), "table")


def _format_of(collected: Collected, file: str, *, unasked: bool) -> str | None:
    """The format of one file. One that the user did not name must also be seen to describe the images."""
    if (extension := ending(file)) == "parquet":
        return "parquet"
    text = read_text(file)
    others.refuse_tool(extension, head := text[:_HEAD])
    if extension == "xml":
        return "voc" if voc.sniff(head) else None
    if extension == "txt":
        if not (name := lists.format_of(collected, file, head)):
            return "yolo" if yolo.sniff(head) and not yolo.is_about_all(file) else None
        # A list of a few images, such as the damaged ones, is not the dataset.
        is_whole = _names_a_split(file) or 2 * len(lines_of(text)) >= len(collected.matcher.listing.images)
        return name if is_whole or not unasked or collected.options.format else None
    name = _format_of_json(text) if extension == "json" else "table"
    return None if name == "table" and unasked and not _names_images(collected, file, text) else name


def _format_of_json(text: str) -> str | None:
    # A large file is known by its keys, so that it is parsed only once, by its reader.
    if len(text) > _LARGE and _STARTS_AS_COCO.match(text, 0, _HEAD) and '"image_id"' in text:
        return "coco"
    try:
        document = parse_json(text)
    except SeveralDocuments:
        return "table"
    for name, module in (("coco", coco), ("labelme", labelme), ("json", sidecars)):
        if module.sniff(document):
            return name
    return "table" if table.records_in(document) else None


def _names_images(collected: Collected, file: str, text: str) -> bool:
    """Whether a column of the table names images. Raises `Fault` if one seems meant to, and none does."""
    if len(text) > _HEAD and ending(file) != "json":
        with suppress(Fault):  # The cut may fall inside a quoted cell.
            start = table.parse_table(collected, file, text[:_HEAD].rpartition("\n")[0])
            if table.image_columns(collected, start):
                return True
    whole = table.parse_table(collected, file, text)
    keys = whole.keys()
    if spelled(collected.options.image_column or "", keys) in keys or table.image_columns(collected, whole):
        return True
    if not keys and whole.rows and isinstance(fault := whole.rows[0][1], Fault):
        raise Fault(fault.cause, whole.rows[0][0])
    if key := next(filter(is_image_key, keys), None):
        where, row = next((where, row) for where, row in whole.rows if isinstance(row, dict) and key in row)
        try:
            collected.matcher.find(str(row[key]), file)
        except Fault as fault:
            raise _NoImages(f"{fault.cause} No other row's image is there either.", where) from None
    is_meant = _NAMED_LIKE_ANNOTATIONS.search(os.path.basename(file)) or pick(keys, ("id",))
    if ending(file) == "json" or not is_meant:
        return False
    if not whole.rows:
        raise Fault("it has no rows. Export it again.")
    raise Fault(
        f"none of its columns ({', '.join(keys[:20])}) names images under {collected.matcher.top}. "
        "Pass --image-column, or give the folder that holds the images as the source."
    )
