"""Splitting and showing URLs, whose logins, queries and options may be secret."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_OPTION = re.compile("secret|token|key|password|sas", re.IGNORECASE)


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """The URL, and its query with the "?". In a bucket a "?" is part of the key."""
    head, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    return head, mark + query


def redact(url: str) -> str:
    """The URL with no login and no query."""
    # The second pattern is for a password with a slash in it, as AWS secrets have.
    return re.sub(r"(?<=://)(?:[^/]*@|[^/@:]*:(?!\d+/)[^@]*@)", "", split_query(url)[0], count=1)


def without_secrets(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The storage options that may be sent to another process, which finds its own credentials."""
    return {name: value for name, value in (options or {}).items() if not _SECRET_OPTION.search(name)}
