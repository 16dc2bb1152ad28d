"""Turns the samples of a webdataset pipeline into Python rows, by the rules for the members of a tar.

A sample's keys are extensions, and its values are bytes or whatever `decode` made of them.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardkit.errors import DamageError, OptionError, some
from shardkit.fields.kinds import Kind, free_name
from shardkit.shards.foreign.keys import (
    IMAGES,
    KNOWN_ROLES,
    MASK,
    ending,
    image_among,
    is_named,
    is_word,
    may_pair,
    role,
    split_names,
)
from shardkit.shards.foreign.members import ExtensionStats, decoded, is_class_map, kind_of, label_in
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.rows import RowReader
from shardkit.sources.values.arrays import as_array, is_image, is_tensor

_PARSED = ("json", "jsn", "mp", "msg", "msgpack")
_DECODED_MASKS = "decode() changes the ids of palette and 16-bit masks; to keep those, leave it out"
_NAMES = {"cls": "label", "txt": "text", "txt.gz": "text"}


def from_webdataset(source: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "webdataset" for kind in type(source).__mro__)


def refuse_endless(source: Any) -> None:
    if not from_webdataset(source) or getattr(source, "nsamples", 1) > 0:
        return
    resamples = any(type(stage).__name__ == "ResampledShards" for stage in getattr(source, "pipeline", ()))
    if resamples or getattr(source, "repetitions", 1) == sys.maxsize:
        raise OptionError("This pipeline never ends. Leave out resampled=True and repeat().")


def as_rows(items: Iterable[Any], reader: RowReader, *, is_pipeline: bool) -> Iterator[Any]:
    """The items, with webdataset's samples as rows. One that cannot be read is given as its error."""
    for item in items:
        if isinstance(item, Mapping) and "__key__" in item and (is_pipeline or "__url__" in item):
            try:
                yield from [_row(key, members, reader) for key, members in _samples(item).items()]
            except (DamageError, Fault) as error:
                yield Fault(f"in {item['__key__']!r:.100}, {getattr(error, 'cause', error)}")
        elif is_pipeline and isinstance(item, tuple | list) and any(type(x) is bytes for x in item[1:]):
            raise OptionError("This pipeline gives tuples of undecoded members. Leave out to_tuple().")
        else:
            yield item


def _samples(item: Mapping[Any, Any]) -> Mapping[str, dict[str, Any]]:
    """An item's members by key and extension. webdataset ends a key at its first dot, which may be too soon."""
    if not isinstance(key := item["__key__"], str):
        raise OptionError("This pipeline gives batches. Leave out batched().")
    members = {str(name): value for name, value in item.items() if not str(name).startswith("__")}
    roles = set(map(role, members))
    if not all(is_word(name) for name in roles if name):
        splits = split_names([f"k.{extension}" for extension in members])
    elif len(roles) == 1 and not roles <= {"", *KNOWN_ROLES}:
        splits = [(f"k.{role(name)}", name[len(role(name)) + 1 :]) for name in members]
    else:
        return {key: members}
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    for (longer, extension), value in zip(splits, members.values()):
        samples[key + longer[1:]][extension] = value
    return samples


def _row(key: str, members: dict[str, Any], reader: RowReader) -> dict[str, Any]:
    collected = reader.collected
    options = collected.options
    if wanted := options.image_column:
        image = next((name for name in members if is_named(name, (wanted,))), None)
    else:
        unpaired = [name for name in members if not is_named(name, options.paired.values())]
        image = image_among(unpaired, [name for name in members if ending(name) == "npy"])
    if image is None:
        raise Fault(f"there is no image, only {some(members, 8)}. Name its member with image_column")
    row = {wanted or "image": _image(image, members.pop(image)), "filename": f"{key}.{image}"}
    if role(image) and not collected.annotations:  # The first sample's further images are the pairs.
        own = [role(x) for x in members if role(x) and _is_pair(x, members[x], image)]
        unnamed = [
            name
            for name in own
            if not any(is_named(x, options.paired.values()) for x in members if role(x) == name)
        ]
        options = options._replace(
            pairs={free_name(name, ("text",)): name for name in unnamed} | options.paired
        )
    for where in options.paired.values():
        for extension in [x for x in members if is_named(x, (where,)) and ending(x) in (*IMAGES, "npy")][:1]:
            row[where] = _image(extension, members.pop(extension))
    members.pop("seek", None)
    if not isinstance(members.get(MASK, b""), bytes) and _DECODED_MASKS not in collected.notes:
        collected.note(_DECODED_MASKS)
    for extension, value in members.items():
        name, kind, value = _field(extension, value, members)
        row[name] = value
        if kind is not None and name not in options.stated_types and name != reader.label_key:
            options = options._replace(field_types={**options.stated_types, name: kind.value})
    collected.options = options
    if reader.label_key not in row and (label := label_in(row.get("json"), reader.label_key)) is not None:
        row[reader.label_key] = label
    if type(label := row.get(reader.label_key)) is int and label == -1:
        del row[reader.label_key]
    return row


def _image(extension: str, value: Any) -> Any:
    return (
        decoded(extension, Kind.ARRAY, value)
        if ending(extension) == "npy" and isinstance(value, bytes)
        else value
    )


def _is_pair(extension: str, value: Any, image: str) -> bool:
    if ending(extension) == "npy":
        return may_pair(extension) and ending(image) == "npy" and _image(extension, value).dtype == np.uint8
    has_palette = isinstance(value, bytes) and value[:4] == b"\x89PNG" and value[25:26] == b"\3"
    return may_pair(extension) and not has_palette


def _field(extension: str, value: Any, members: Mapping[str, Any]) -> tuple[str, Kind | None, Any]:
    """A member's name as a field, its kind unless its values must tell, and its value."""
    is_raw = isinstance(value, bytes)
    if extension == MASK and (not is_raw or is_class_map(value)):
        return (
            "mask",
            None,
            np.moveaxis(as_array(value), 0, -1) if is_tensor(value) and value.ndim == 3 else value,
        )
    if extension == "label" and is_raw:  # a .cls member that `rename` has been over
        extension = "cls"
    name = _NAMES.get(extension, extension)
    name = extension if name != extension and name in members and members[name] is not value else name
    kind = kind_of(extension, ExtensionStats(1), 1)
    if kind is Kind.INT:
        try:
            return name, None, decoded(extension, kind, value) if is_raw else value
        except DamageError:
            return free_name(extension, ()), Kind.TEXT, decoded(extension, Kind.TEXT, value)
    if is_raw:
        return free_name(name, ()), kind, decoded(extension, kind, value)
    if ending(extension) in IMAGES and is_image(value):
        return name, kind, as_array(value)
    by_extension = kind is not Kind.VALUE or ending(extension.removesuffix(".gz")) in _PARSED
    return name, kind if by_extension else None, value
