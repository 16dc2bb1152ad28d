"""Counts and lists, as they read in a message."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few of these."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
