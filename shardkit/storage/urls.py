"""Tells URLs from paths, and keeps the secrets in URLs and options out of messages and child processes."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from shardkit.errors import OptionError

REMOTE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "hf", "http", "https")
# The two exceptions choose how a file is encrypted, so a worker must not write without them.
_SECRET_OPTION = re.compile(
    r"(?!.*(kms_key_id|bucket_key_enabled)$).*(secret|token|key|password|sas|auth(?!ority)|connection)",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(
    r"(AWS|AZURE|GOOGLE)_\w*(SECRET|TOKEN|KEY|KEY_ID|KEY_BASE64)|HF_TOKEN|HUGGING_FACE_HUB_TOKEN"
)
# The Hub lets the slashes of these two kinds of revision stand unescaped.
_HUB_URL = re.compile(
    r"(hf://datasets/\w[\w.-]*/\w[\w.-]*(?:@(?:refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?)(?:/(.*))?",
    re.IGNORECASE | re.DOTALL,
)


def scheme_of(location: object) -> str:
    """In lower case, and "" for anything but a URL."""
    return str(location).partition("://")[0].lower() if is_url(location) else ""


def split_hub_url(url: str) -> tuple[str, str]:
    """The URL of a dataset on the Hugging Face Hub with its revision, and the path inside it."""
    if not (match := _HUB_URL.fullmatch(url)):
        raise OptionError(
            f"{redact(url)} does not name a dataset on the Hub. Give hf://datasets/OWNER/NAME/PATH, or "
            "hf://datasets/OWNER/NAME@REVISION/PATH. Only PATH may hold wildcards."
        )
    return match[1], (match[2] or "").strip("/")


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """The URL, and its query with the "?". In a bucket a "?" is part of the key."""
    head, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    return head, mark + query


def redact(url: str) -> str:
    """The URL with no login and no query."""
    if re.match(
        r"(az|abfss?)://[\w-]+@", url, re.IGNORECASE
    ):  # Here it is a container that stands before the @.
        return url
    # The second pattern is for a password with a slash in it, as AWS secrets have.
    return re.sub(r"(?<=://)(?:[^/]*@|[^/@:]*:(?!\d+/)[^@]*@)", "", split_query(url)[0], count=1)


def is_starting_a_child() -> bool:
    """Whether this thread pickles for a process that it is starting, such as a DataLoader's worker.

    Such a pickle goes only down a pipe. Any other may be saved or sent away, and must hold no secret.
    """
    from multiprocessing.context import get_spawning_popen

    return get_spawning_popen() is not None


def without_secrets(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The storage options that may enter a pickle. A dict or a function could hold anything, so neither does."""
    if is_starting_a_child():
        return dict(options or {})
    return {
        name: redact(str(value)) if is_url(value) else value
        for name, value in (options or {}).items()
        if isinstance(value, str | int | float | os.PathLike)
        and (isinstance(value, bool) or not (_SECRET_OPTION.match(name) or "private_key" in str(value)))
    }


def environment_without_secrets() -> dict[str, str]:
    """This process's variables, less the stores' keys and tokens, for a child that reads no storage."""
    return {name: value for name, value in os.environ.items() if not _SECRET_VARIABLE.fullmatch(name)}


def local_path(location: str | os.PathLike[str]) -> str | None:
    """The path of a location on this machine, file:// too. None for a remote one."""
    text = os.fspath(location)
    if text.lower().startswith("file://"):
        path = unquote(text[7:])
        path = path.removeprefix("localhost") if path.startswith("localhost/") else path
        return path[1:] if os.name == "nt" and path[2:3] == ":" else path
    scheme, found, rest = text.partition(":/")
    if found and scheme in REMOTE_SCHEMES and not rest.startswith("/"):
        raise OptionError(f"A URL needs two slashes, as in {scheme}://. Pass it as a string: Path drops one.")
    return None if is_url(text) else text


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location
