"""Says which keys of `storage_options` each kind of place takes, and warns of keys that none takes."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardkit.errors import OptionError, some, warn
from shardkit.storage.urls import REMOTE_SCHEMES, scheme_of

_FOR_ALL = {"anonymous", "retry_seconds"}
_S3_ONLY = {"region", "profile", "access_key_id", "secret_access_key", "session_token"}


def options_for(scheme: str, options: object) -> dict[str, Any]:
    """The options that a place with this scheme takes. A bucket's client refuses those that it does not know."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise OptionError(f"storage_options must be a dict, not {type(options).__name__}.")
    if not all(isinstance(name, str) for name in options):
        raise OptionError('The keys of storage_options must be text, such as "endpoint".')
    if scheme in ("http", "https", "hf"):
        names = _FOR_ALL | {"token" if scheme == "hf" else "headers"}
    elif scheme in REMOTE_SCHEMES:
        names = options.keys() - {"headers"} - (set() if scheme in ("s3", "s3a") else _S3_ONLY)
    else:
        return {}
    if not isinstance(options.get("anonymous", False), bool):
        raise OptionError("storage_options: anonymous must be True or False.")
    return {
        name: one_line(f"storage_options' {name}", value) if isinstance(value, str) else value
        for name, value in options.items()
        if name in names
    }


def one_line(name: str, value: str) -> str:
    """A key or token that was read from a file comes with the file's last newline, which no header can hold."""
    value = value.removeprefix("\ufeff").strip()
    if not (value.isprintable() or "service_account" in name.lower()):  # That key is a JSON document.
        raise OptionError(f"{name} holds a line break or another odd character. Copy it again, on one line.")
    return value


def warn_of_unused(options: Mapping[str, Any] | None, places: Iterable[object]) -> None:
    """`places` are all that one call reads or writes: paths, URLs, lists of those, or anything else."""
    if options is None:
        return
    listed = (one for place in places for one in (place if isinstance(place, list | tuple) else [place]))
    taken = {scheme: options_for(scheme, options) for scheme in {"", *map(scheme_of, listed)}}
    if "hf" in taken and sum("token" in ours for ours in taken.values()) > 1:
        raise OptionError(
            "storage_options has a token, and the data lies both on the Hub and in a bucket. Set HF_TOKEN "
            "in its place, so that it goes to the Hub alone."
        )
    if unused := sorted(set(options).difference(*taken.values())):
        warn(
            f"storage_options has {some(map(repr, unused), 8)}, which no place in this call uses. A web server "
            "takes headers, the Hub takes token, and a local folder takes nothing."
        )
