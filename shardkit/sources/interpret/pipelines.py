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
from shardkit.images.codecs import image_size
from shardkit.shards.foreign import keys
from shardkit.shards.foreign.keys import IMAGES, ending, is_named, role
from shardkit.shards.foreign.members import ExtensionStats, cls_value, decoded, kind_of, label_in
from shardkit.sources.collected import Collected
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.rows import MEMBERS, RowReader
from shardkit.sources.values.arrays import as_array, is_image, is_tensor

_PARSED = ("json", "jsn", "mp", "msg", "msgpack")
_DECODED_MASKS = "decode() changes the ids of palette and 16-bit masks; to keep those, leave it out"
_LABELS = ("cls", "label")  # `rename` may have been over a .cls member.
_NAMES = {"txt": "text", "txt.gz": "text"}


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
    if not all(keys.is_word(name) for name in roles if name):
        splits = keys.split_names([f"k.{extension}" for extension in members])
    elif len(roles) == 1 and not roles <= {"", *keys.KNOWN_ROLES}:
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
        image = keys.image_among(unpaired, [name for name in members if ending(name) == "npy"])
    if image is None:
        raise Fault(f"there is no image, only {some(members, 8)}. Name its member with image_column")
    main = members.pop(image)
    row = {wanted or "image": _image(image, main), "filename": f"{key}.{image}"}
    pictures = [
        x for x in members if ending(x) in (*IMAGES, "npy") and not is_named(x, options.paired.values())
    ]
    if mask := next((x for x in pictures if keys.holds_ids(x) or _has_palette(members[x])), None):
        row["mask"] = _mask(mask, members.pop(mask), collected)
    if not collected.annotations:  # The first sample's further images are the pairs.
        found = [x for x in pictures if x != mask and _is_pair(x, members[x], image, main)]
        names = [role(x) or x for x in found] if role(image) else found
        options = options._replace(pairs={free_name(x, ("text",)): x for x in names} | options.paired)
    for where in options.paired.values():
        for extension in [x for x in members if is_named(x, (where,)) and ending(x) in (*IMAGES, "npy")][:1]:
            row[where] = _image(extension, members.pop(extension))
    members.pop("seek", None)
    row[MEMBERS] = {x: body for x, body in members.items() if isinstance(body, bytes) and x not in _LABELS}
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
    is_array = ending(extension) == "npy" and isinstance(value, bytes)
    return decoded(extension, Kind.ARRAY, value) if is_array else value


def _has_palette(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(b"\x89PNG") and value[25:26] == b"\3"


def _mask(extension: str, value: Any, collected: Collected) -> Any:
    if isinstance(value, bytes):
        return decoded(extension, Kind.ARRAY, value)
    if _DECODED_MASKS not in collected.notes:
        collected.note(_DECODED_MASKS)
    return np.moveaxis(as_array(value), 0, -1) if is_tensor(value) and value.ndim == 3 else value


def _is_pair(extension: str, value: Any, image: str, main: Any) -> bool:
    """Beside an image with a role any picture is a pair, and beside KEY.jpg one of its size."""
    if ending(extension) == "npy":
        return ending(image) == "npy" and bool(role(image)) and _image(extension, value).dtype == np.uint8
    sizes = [image_size(x, upright=False) if isinstance(x, bytes) else np.shape(x) for x in (value, main)]
    return not keys.holds_ids(extension) and (bool(role(image)) or sizes[0] == sizes[1])


def _field(extension: str, value: Any, members: Mapping[str, Any]) -> tuple[str, Kind | None, Any]:
    """A member's name as a field, its kind unless its values must tell, and its value."""
    is_raw, kind = isinstance(value, bytes), kind_of(extension, ExtensionStats(1), 1)
    if extension in _LABELS or kind is Kind.INT:
        name = "label" if extension == "cls" and "label" not in members else extension
        return name, None, cls_value(value) if is_raw else value
    name = extension if _NAMES.get(extension) in members else _NAMES.get(extension, extension)
    if is_raw:
        return free_name(name, ()), kind, decoded(extension, kind, value)
    if ending(extension) in IMAGES and is_image(value):
        return name, kind, as_array(value)
    by_extension = kind is not Kind.VALUE or ending(extension.removesuffix(".gz")) in _PARSED
    return name, kind if by_extension else None, value
