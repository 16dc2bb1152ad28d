"""The members of a repacked tar that stay in its samples, for other readers to ask for by name."""

import re
from collections.abc import Container, Mapping

from shardkit.fields.kinds import Kind
from shardkit.shards.format.record import own_members, pair_members

_OWN = re.compile(r"txt|mp|seek|pair\d+\.\w+")
_LONGEST_EXTENSION = 88


def with_kept(
    own: Mapping[str, bytes],
    kept: Mapping[str, bytes],
    names: Mapping[str, str],
    fields: Mapping[str, Kind],
    changed: Container[str],
) -> dict[str, bytes]:
    """A sample's members in their order. The `changed` fields are no longer what the tar held.

    `names` has the extensions that the image, the mask and the pairs had in the tar.
    """
    (image, pixels), *rest = own.items()
    free = {x: body for x, body in kept.items() if _is_free(x, own)}
    # The fast path for raw samples knows them by the name "npy".
    first = names.get("image", "")
    is_named = image != "npy" and first.endswith(f".{image}") and _is_free(first, own)
    members = {first if is_named else image: pixels}
    members |= {x: body for x, body in free.items() if x not in names.values()}
    holders = _holders(fields)
    for extension, body in rest:
        members[extension] = body
        start, _, ending = extension.partition(".")
        if ending != "seek" and (copy := names.get(name := holders.get(start, ""), "")) in free:
            if name not in changed:
                members[copy] = free[copy]
            elif (copy := re.sub(r"[^.]+$", ending, copy)) not in own:
                members.setdefault(copy, body)
    return members


def kept_in(data: memoryview, fields: Mapping[str, Kind]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The `kept` and `names` of `with_kept`. A member that follows the mask or a pair is a copy of that."""
    (image, _), *rest = ((extension.decode(), body) for extension, body in own_members(data).items())
    kept, names, holders, name = {}, {"image": image}, _holders(fields), None
    for extension, body in rest:
        if _OWN.fullmatch(extension) or (extension == "mask.png" and "mask" in fields):
            name = holders.get(extension.partition(".")[0])
        elif extension != "cls" or "label" not in fields:
            kept[extension] = bytes(body)
            names |= {name: extension} if name else {}
    return kept, names


def _is_free(extension: str, own: Container[str]) -> bool:
    fits = len(extension.encode()) <= _LONGEST_EXTENSION
    return fits and extension not in own and not _OWN.fullmatch(extension)


def _holders(fields: Mapping[str, Kind]) -> dict[str, str]:
    """The mask and the pairs, by what the extensions of their members start with."""
    return {"mask": "mask"} | {start: name for name, start in pair_members(fields).items()}
