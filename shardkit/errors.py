"""What shardkit raises and warns, and how it shows users' text."""

import functools
import warnings


class ShardkitError(Exception):
    """Base of every error that bad input or storage can cause."""


class OptionError(ShardkitError, ValueError):
    """An argument that cannot be right."""


class DamageError(ShardkitError):
    """Stored bytes are wrong or gone. `on_error="skip"` passes over these, and over nothing else."""


class MissingFileError(DamageError):
    """A file does not exist, in a place that could be reached."""


class ShardkitWarning(UserWarning):
    """Something works, but not as the user would assume."""


def warn(message: str) -> None:
    warnings.warn(message, ShardkitWarning, stacklevel=3)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, ShardkitWarning, stacklevel=3)


def printable(text: object) -> str:
    """Text with its control characters escaped, so that a file name cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
