"""Sort a folder's files by the annotation format that each belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import stem_of
from shardkit.sources.files.text import Fault, parse_json, read_text
from shardkit.sources.formats.sidecars import NAME_KEYS
from shardkit.sources.formats.table import image_columns, is_image_key, keys_of, load_table, records_in
from shardkit.sources.formats.yolo import is_label_file, looks_like_labels
from shardkit.sources.interpret.objects import pick

TABLE_ENDINGS = ("csv", "tsv", "jsonl", "ndjson")
_FILES_TO_TRY = 8
_HEAD = 1 << 18
_LARGE = 1 << 23
_SUGGESTIVE = re.compile(r"(?i)label|annot|train|val|test|data|target|truth|_classes")
_ABOUT_THE_DATASET = re.compile(
    r"(?i).*submission.*|dataset[-_](?:info|infos|dict|metadata)|state|_?info|notes|meta|package|shardkit|sizes"
)


@dataclass
class Survey:
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by format
    doubtful: dict[str, Fault] = field(default_factory=dict)  # meant as annotations, it seems, and unreadable
    unmatched: list[str] = field(default_factory=list)  # tables whose images are all missing
    unread: list[str] = field(default_factory=list)


def survey(collected: Collected, files: list[str]) -> Survey:
    found = Survey()
    groups = defaultdict(list)
    for file in files:
        groups[os.path.dirname(file), ending(file)].append(file)
    for (_, extension), group in groups.items():
        if extension == "xml":
            is_voc = any(re.search(r"(?i)<(?:\w+:)?annotation[\s>/]", head) for head in _heads(group))
            (found.files["voc"] if is_voc else found.unread).extend(group)
        elif extension == "txt":
            matcher = collected.matcher
            _sort_text(
                collected,
                [f for f in group if is_label_file(matcher.relative(f)) or matcher.beside(f)],
                found,
            )
        elif extension == "json":
            _sort_json(collected, group, found)
        elif extension in TABLE_ENDINGS:
            for file in group:
                if not _is_about_the_dataset(file):
                    _sort_table(collected, file, found)
        elif extension in ("xlsx", "xls", "parquet", "mat"):
            found.unread += group
    # Empty label files prove nothing alone, and belong to the others if there are any.
    empty = found.files.pop("empty", [])
    if found.files.get("yolo"):
        found.files["yolo"] += empty
    found.files = {name: sorted(files) for name, files in found.files.items() if files}
    return found


def _is_about_the_dataset(file: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(stem_of(os.path.basename(file))))


def _spread(files: list[str]) -> list[str]:
    return files[:: len(files) // _FILES_TO_TRY + 1]


def _heads(files: list[str]) -> Iterator[str]:
    for file in _spread(files):
        try:
            yield read_text(file, 4096)
        except Fault:
            continue


def _sort_text(collected: Collected, files: list[str], found: Survey) -> None:
    paired = [file for file in files if collected.matcher.beside(file)]
    filled = [file for file in paired if os.path.isfile(file) and os.path.getsize(file) > 2]
    in_labels = paired and "labels" in collected.matcher.relative(paired[0]).split("/")
    if any(map(looks_like_labels, _heads(filled))) or (in_labels and filled):
        own = set(paired)
        found.files["yolo"] += [f for f in files if f in own or any(map(looks_like_labels, _heads([f])))]
    elif paired and not filled:
        found.files["empty"] += paired
    else:
        found.unread += files


def _sort_json(collected: Collected, files: list[str], found: Survey) -> None:
    paired = [file for file in files if collected.matcher.beside(file)]
    kinds = [kind for file in _spread(paired) if isinstance(kind := _json_kind(file), str)]
    # One COCO file for each image is still COCO.
    kind = next((name for name in ("labelme", "coco") if name in kinds), "json")
    found.files[kind] += paired
    others = [file for file in sorted(set(files) - set(paired)) if not _is_about_the_dataset(file)]
    for file in others:
        own = _json_kind(file)
        if isinstance(own, Fault):
            if len(paired) >= len(others):
                found.files[kind].append(file)
            else:
                found.doubtful[file] = own
        elif own == "table":
            _sort_table(collected, file, found)
        else:
            (found.files[own] if own else found.unread).append(file)


def _json_kind(file: str) -> str | Fault | None:
    try:
        if os.path.isfile(file) and os.path.getsize(file) > _LARGE and (kind := _kind_by_keys(file)):
            return kind
        return kind_of_document(parse_json(read_text(file)))
    except Fault as fault:
        return "table" if "Extra data" in fault.cause else fault


def _kind_by_keys(file: str) -> str | None:
    """A large file is parsed once, by its reader."""
    head = read_text(file, _HEAD).lstrip()
    if head.startswith("["):
        return "table"
    if re.search(r'"images"\s*:\s*\[\s*\{|"annotations"\s*:\s*\[\s*\{', head) and '"shapes"' not in head:
        with open(file, "rb") as stream:
            while chunk := stream.read(_LARGE):
                if b'"image_id"' in chunk:
                    return "coco"
    return None


def kind_of_document(document: Any) -> str | None:
    if isinstance(document, dict):
        if isinstance(document.get("images"), list) and {"annotations", "categories"} & document.keys():
            return "coco"
        if (
            isinstance(document.get("shapes"), list)
            and {"imagePath", "imageData", "version"} & document.keys()
        ):
            return "labelme"
        name = document.get(pick(document, NAME_KEYS) or "")
        if pick(document, ("bboxes", "boxes")) or (
            isinstance(name, str) and ending(name) in {*IMAGE_ENDINGS, "json"}
        ):
            return "json"
    return "table" if records_in(document) else None


def kind_of_file(file: str) -> str:
    """The format of a file that the user named."""
    extension = ending(file)
    if extension == "json":
        kind = _json_kind(file)
        if isinstance(kind, Fault):
            raise kind.fatal(file)
        return kind or "json"
    if extension == "txt" and any(map(looks_like_labels, _heads([file]))):
        return (
            "table"
            if any(ending(word) in IMAGE_ENDINGS for word in next(_heads([file])).split()[:1])
            else "yolo"
        )
    return {"xml": "voc", "yaml": "yolo", "yml": "yolo"}.get(extension, "table")


def _sort_table(collected: Collected, file: str, found: Survey) -> None:
    try:
        try:
            table = load_table(collected, file, _HEAD)
        except Fault:  # the cut may have fallen inside a quoted cell
            table = load_table(collected, file)
        keys = keys_of(table)
        if collected.options.image_column in keys or image_columns(collected, table):
            found.files["table"].append(file)
            return
        if not keys and table.rows and isinstance(fault := table.rows[0][1], Fault):
            raise Fault(fault.cause, table.rows[0][0])
        suggestive = ending(file) != "json" and (
            _SUGGESTIVE.search(os.path.basename(file)) or pick(keys, ("id",))
        )
        if not suggestive and not any(map(is_image_key, keys)):
            found.unread.append(file)
            return
        table = load_table(collected, file)
        if image_columns(collected, table):
            found.files["table"].append(file)
            return
        if not table.rows:
            raise Fault("it has no rows. Export it again.")
        if any(map(is_image_key, keys)):
            found.unmatched.append(file)
        raise Fault(
            f"none of its columns ({', '.join(keys[:20])}) names images under {collected.matcher.top}. "
            "Pass --image-column, or give the folder that holds the images as the source."
        )
    except Fault as fault:
        found.doubtful[file] = fault
