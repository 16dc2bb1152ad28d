"""Plain USTAR members with nothing in them that differs from run to run."""

from collections.abc import Mapping

BLOCK = 512
TRAILER = bytes(2 * BLOCK)
MAX_MEMBER = 8**11 - 1

_OWNER = b"0000644\0" + b"0000000\0" * 2  # mode, user and group
_TIME = b"00000000000\0"
_REST = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")  # a regular file
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)


def pack(key: str, members: Mapping[str, bytes]) -> bytes:
    """One sample, headers and padding included. `tarfile` is too slow for the one thread that packs."""
    parts: list[bytes] = []
    for extension, body in members.items():
        name, size = f"{key}.{extension}".encode(), b"%011o\0" % len(body)
        check = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(size))
        parts += (name.ljust(100, b"\0"), _OWNER, size, _TIME, check, _REST, body, bytes(-len(body) % BLOCK))
    return b"".join(parts)


def packed_length(members: Mapping[str, bytes]) -> int:
    return sum(BLOCK + len(body) + -len(body) % BLOCK for body in members.values())
