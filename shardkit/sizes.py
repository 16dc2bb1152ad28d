"""Numbers of bytes, as people write them."""

import re
from numbers import Real

from shardkit.errors import OptionError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(name: str, value: object) -> int:
    """A positive number, or text such as "256MB" or "1.5 GiB"."""
    count = 0
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < 1e30:
        count = int(float(value))
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        count = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise OptionError(f'{name} must be a number of bytes or a size such as "256MB", not {value!r}.')
    return count
