"""Walks the headers of a tar that someone else wrote, trusting none of them.

The standard library's reader takes a tar that is cut at or inside a header for a whole one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardkit.errors import DamageError
from shardkit.storage.folder import Entry, Folder

Read = Callable[[int, int], memoryview]  # offset and length, which lie inside the file

_ZEROS = bytes(512)
_LONGEST_EXTENSION = 1 << 20  # of a PAX header or a GNU long name
_NO_DATA = b"123456"  # links, devices, folders and pipes, whatever their size says
_COMPRESSED = "it is compressed with {}, so it cannot be read by range. {}"
_REPACK = "Repack it with `shardkit write`, or unpack it with "
_OTHER_FORMATS = {
    b"\x1f\x8b": _COMPRESSED.format("gzip", _REPACK + "gunzip"),
    b"BZh": _COMPRESSED.format("bzip2", _REPACK + "bunzip2"),
    b"\xfd7zXZ": _COMPRESSED.format("xz", _REPACK + "unxz"),
    b"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd", "Unpack it with unzstd"),
    b"PK\x03\x04": "it is a zip file, not a tar. Unpack it, and give the folder to `shardkit write`",
    b"version https://git-lfs": "it is a Git LFS pointer, not the tar itself. Run `git lfs pull`",
}


class BrokenTarError(DamageError):
    """A tar is cut short or has a damaged header, as one is whose writing or download did not finish."""


class Tar(NamedTuple):
    folder: Folder
    name: str
    entry: Entry | None = None  # where a listing gave it

    def describe(self) -> str:
        return self.folder.describe(self.name)


def concurrency_of(tars: Sequence[Tar]) -> int:
    """Reads worth having in flight. Tars in several folders may lie on several disks."""
    return min(32, sum({tar.folder.describe(): tar.folder.concurrency for tar in tars}.values()))


class Member(NamedTuple):
    name: str
    start: int  # of its first header
    offset: int  # of its data
    size: int

    @property
    def end(self) -> int:
        return self.offset + _padded(self.size)

    def body(self, data: memoryview) -> memoryview:
        return data[self.offset : self.offset + self.size]


def walk(read: Read, size: int, *, whole: bool = True) -> Iterator[Member]:
    """The regular files. Raises `DamageError` with the cause alone. A `whole` tar ends in zeros."""
    at = start = 0
    ended = False
    extended: dict[bytes, bytes] = {}
    while at < size:
        header = bytes(read(at, min(512, size - at)))
        if header == _ZEROS[: len(header)] and at == start:
            # Go on, since `cat a.tar b.tar` has more after the first end.
            ended |= len(header) == 512
            at = start = at + 512
            continue
        ended = False
        if not is_header(header):
            raise _no_header(header, at)
        kind, length = header[156:157], _number(header[124:136], at)
        if kind in b"xXgLK":
            if length > min(_LONGEST_EXTENSION, size - at - 512):
                raise BrokenTarError(f"the extended header at byte {at:,} is cut short or too long")
            body = bytes(read(at + 512, length))
            if kind == b"L":
                extended[b"path"] = body.partition(b"\0")[0]
            elif kind in b"xX":
                extended |= _pax(body, at)
            at += 512 + _padded(length)
            start = at if kind == b"g" and not extended else start
            continue
        name = _name(header, extended)
        if b"size" in extended:
            length = _decimal(extended[b"size"], at)
        member = Member(name, start, at + 512, 0 if kind in _NO_DATA else length)
        if member.end > size:
            raise BrokenTarError(f"it is truncated inside {name!r}. Copy it again")
        if kind in b"12":
            raise DamageError(
                f"{name!r} is a link and holds no data. Pack it with tar --dereference --hard-dereference"
            )
        if kind in b"SM" or any(key.startswith(b"GNU.sparse") for key in extended):
            raise DamageError(f"{name!r} is sparse or spans volumes. Pack it again as a plain file")
        if kind in b"0\x007" and not name.endswith("/"):  # Old tars mark a folder by its name alone.
            yield member
        elif kind in b"0\x007" and member.size:
            raise _bad_header(start)
        at = start = member.end
        extended = {}
    if at != start or (whole and not ended):
        raise BrokenTarError(f"it is truncated: it stops at byte {size:,} with no end mark. Copy it again")


def members_in(sample: memoryview) -> Iterator[Member]:
    """The regular files in a piece of a tar that is in memory."""
    return walk(lambda at, length: sample[at : at + length], len(sample), whole=False)


def is_header(block: bytes) -> bool:
    try:
        stated = int(block[148:156].partition(b"\0")[0], 8)
    except ValueError:
        return False
    # The checksum counts its own field as spaces. Some old writers summed signed bytes.
    total = sum(block) - sum(block[148:156]) + 8 * 32
    return len(block) == 512 and (stated == total or stated == total - 256 * sum(b > 127 for b in block))


def _no_header(block: bytes, at: int) -> DamageError:
    if at == 0:
        known = (DamageError(cause) for magic, cause in _OTHER_FORMATS.items() if block.startswith(magic))
        return next(known, BrokenTarError("it is not a tar file, or its first header is damaged"))
    if len(block) < 512:
        return BrokenTarError(f"it is truncated inside the header at byte {at:,}. Copy it again")
    return _bad_header(at)


def _bad_header(at: int) -> DamageError:
    return BrokenTarError(f"the header at byte {at:,} is damaged. Copy the tar again")


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU's headers keep times in that place.
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return (extended.get(b"path") or name).decode(errors="backslashreplace").removeprefix("./")


def _number(field: bytes, at: int) -> int:
    if field[0] == 0x80:  # GNU's base 256, for 8 GiB and more
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise _bad_header(at)
    return int(digits or b"0", 8)


def _decimal(digits: bytes, at: int) -> int:
    if not digits.isdigit() or len(digits) > 20:
        raise _bad_header(at)
    return int(digits)


def _pax(body: bytes, at: int) -> dict[bytes, bytes]:
    """Records of the form "LENGTH key=value\\n"."""
    records, done = {}, 0
    while done < len(body) and body[done]:
        digits = body[done : done + 21].partition(b" ")[0]
        stop = done + _decimal(digits, at)
        key, equals, value = body[done + len(digits) + 1 : stop].partition(b"=")
        if not equals or stop > len(body) or not value.endswith(b"\n"):
            raise _bad_header(at)
        records[key], done = value[:-1], stop
    return records


def _padded(size: int) -> int:
    return (size + 511) & -512
