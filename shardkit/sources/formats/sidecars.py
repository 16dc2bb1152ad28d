"""Reads a free-form JSON file for each image."""

from typing import Any

from shardkit.errors import counted, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import name_of, spelled, stem_of
from shardkit.sources.files.text import Fault, parse_json, read_text, shown
from shardkit.sources.interpret.keys import IMAGE_NAME_KEYS, MASK_KEYS, pick
from shardkit.sources.interpret.records import interpret, take_size


def sniff(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    name = document.get(pick(document, IMAGE_NAME_KEYS) or "")
    names_a_file = isinstance(name, str) and ending(name) in {*IMAGE_ENDINGS, "json"}
    return names_a_file or bool(pick(document, ("bboxes", "boxes")))


def read(collected: Collected, files: list[str]) -> None:
    misnamed: list[str] = []
    for file in files:
        with collected.reading(file):
            record = parse_json(read_text(file))
            if isinstance(record, list):
                is_wrapped = (
                    len(record) == 1 and isinstance(record[0], dict) and pick(record[0], IMAGE_NAME_KEYS)
                )
                has_objects = any(isinstance(item, dict) for item in record)
                record = record[0] if is_wrapped else {"objects" if has_objects else "bboxes": record}
            if not isinstance(record, dict):
                raise Fault(f"it holds {shown(record)}, not a JSON object. Fix it.")
            annotation = Annotation(_image_of(collected, file, record, misnamed), file, extra=record)
            collected.annotations.append(annotation)
            if "bboxes" in record or "boxes" in record:
                take_size(collected, annotation)
    if misnamed:
        collected.note(
            f"{counted(len(misnamed), 'file')} naming an image that is not there, and paired by the file's "
            f"own name instead: {some(misnamed)}"
        )
    interpret(collected)


def _image_of(collected: Collected, file: str, record: dict[str, Any], misnamed: list[str]) -> str:
    """The image that the record names, or else the one that its file is named after. Removes the name."""
    matcher = collected.matcher
    key = spelled(collected.options.image_column or "", record) or pick(
        [k for k, v in record.items() if isinstance(v, str)], IMAGE_NAME_KEYS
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
