"""A JSON file an image."""

from typing import Any

from shardkit.errors import counted, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import ending
from shardkit.sources.files.naming import common_folder, folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, parse_json, read_text, shown
from shardkit.sources.interpret.objects import pick
from shardkit.sources.interpret.records import MASK_KEYS, interpret, take_mask, take_size

NAME_KEYS = ("filename", "file_name", "image", "image_path", "image_name", "imagepath", "file", "path")


def describe_files(collected: Collected, files: list[str]) -> str:
    top = common_folder(folder_of(collected.matcher.relative(file)) for file in files)
    return counted(len(files), "file") + (f" in {top}" if top else "")


def read_sidecars(collected: Collected, files: list[str]) -> None:
    collected.description = f"a JSON file an image ({describe_files(collected, files)})"
    misnamed: list[str] = []
    for file in files:
        try:
            record = parse_json(read_text(file))
            if isinstance(record, list):
                single = len(record) == 1 and isinstance(record[0], dict) and pick(record[0], NAME_KEYS)
                named = any(isinstance(item, dict) for item in record)
                record = record[0] if single else {"objects" if named else "bboxes": record}
            if not isinstance(record, dict):
                raise Fault(f"it holds {shown(record)}, not a JSON object. Fix it.")
            annotation = Annotation(_image_of(collected, file, record, misnamed), file, extra=record)
        except Fault as fault:
            collected.problem(file, "", fault)
            collected.accounted.update(collected.matcher.beside(file))
            continue
        collected.annotations.append(annotation)
        if "bboxes" in record or "boxes" in record:
            take_size(annotation)
        if key := pick(record, MASK_KEYS):
            take_mask(collected, annotation, key)
    if misnamed:
        collected.notes.append(
            f"{counted(len(misnamed), 'file')} naming an image that is not there, and paired by the file's "
            f"own name instead: {some(misnamed)}"
        )
    interpret(collected)


def _image_of(collected: Collected, file: str, record: dict[str, Any], misnamed: list[str]) -> str:
    matcher = collected.matcher
    key = collected.options.image_column or pick(
        [k for k, v in record.items() if isinstance(v, str)], NAME_KEYS
    )
    name = record.get(key or "")
    mask = record.get(pick(record, MASK_KEYS) or "")
    mask_name = name_of(mask.replace("\\", "/")) if isinstance(mask, str) else ""
    if not name or not isinstance(name, str):
        record.pop("filename", None)
        return matcher.find_beside(file, mask_name)
    del record[key or ""]
    own = matcher.beside(file, mask_name=mask_name)
    if ending(name) == "json":
        name = name[: -len(".json")]
    if len(own) == 1 and name in (stem_of(own[0]), name_of(own[0])):
        return own[0]
    if len(own) == 1 and not matcher.matches(name, file):
        misnamed.append(matcher.relative(file))
        return own[0]
    return matcher.find(name, file)
