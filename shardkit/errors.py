"""The errors and warnings that shardkit raises, and the phrases that their messages share."""

import functools
import warnings
from collections.abc import Iterable


class ShardkitError(Exception):
    """The base of every error that bad input, a bad option or storage can cause.

    Its message names the file or option, the cause and the fix. An error in an option is also a `ValueError`.
    """


class OptionError(ShardkitError, ValueError):
    """An argument that cannot be right."""


class DamageError(ShardkitError):
    """Stored bytes are wrong or gone. `on_error="skip"` passes over these, and over nothing else.

    Code that does not know the file gives only the cause ("it is truncated"), and its caller adds the name.
    """


class MissingFileError(DamageError):
    """A file does not exist, in a place that could be reached."""


class ShardkitWarning(UserWarning):
    """Something works, but not as the user would assume."""


class SkippedWarning(ShardkitWarning):
    """Bad samples or tars were left out. A write's summary lists them."""


def warn(message: str, category: type[ShardkitWarning] = ShardkitWarning) -> None:
    warnings.warn(message, category, stacklevel=3)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, ShardkitWarning, stacklevel=3)


def printable(text: object) -> str:
    """Text with its control characters escaped, so that a file name cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, as in "a, b, c and 9 more"."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
