"""Fuzz targets for the Python parsers. Bad input may raise ShardkitError, and nothing else.

Where a checksum guards a parser, some cases put it right after the damage, so as to reach what lies behind.
"""

import contextlib
import functools
import gzip
import io
import json
import shutil
import struct
import tarfile

import msgpack
import numpy as np
from PIL import Image

import shardkit
from shardkit.errors import DamageError, ShardkitError
from shardkit.shards.catalog import check_sample, open_catalog, read_block
from shardkit.shards.foreign import index as foreign_index
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.tar import Tar, walk
from shardkit.shards.format.index import BLOCK_ROW, checksum
from shardkit.shards.format.manifest import fingerprint, parse_manifest
from shardkit.storage.local import LocalFolder
from tools.fuzz.mutate import mutate

_ODD_VALUES = (None, -1, 0, 1, 2**62, 2**63, 1.5, "", "../x.tar", "/x.tar", [], {}, [[]], True, "image")


def targets(scratch):
    tars = [_tar(form) for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    (scratch / "foreign.tar").write_bytes(tars[-1])
    samples = [
        {
            "image": Image.new("RGB", (8, 8), (n, 0, 0)),
            "label": n % 2,
            "mask": np.full((8, 8), n, np.uint8),
            "vector": np.arange(3.0),
            "text": "x" * n,
        }
        for n in range(6)
    ]
    shardkit.write(samples, scratch / "own", shard_size=20_000, workers=0)
    shutil.copytree(scratch / "own", scratch / "damaged")
    files = {path.name: path.read_bytes() for path in sorted((scratch / "own").iterdir())}
    own, foreign = (open_catalog(scratch / name).parts[0] for name in ("own", "foreign.tar"))
    tar = Tar(LocalFolder(scratch), "foreign.tar")
    return {
        "tar_scan": functools.partial(tar_scan, scratch, tars),
        "tar_index": functools.partial(tar_index, tar, foreign_index.build(tar, tar.folder.stat(tar.name))),
        "record": functools.partial(record, [(part, _read(part)) for part in (own, foreign)]),
        "dataset": functools.partial(dataset, scratch / "damaged", files, _read(own)),
    }


def tar_scan(scratch, tars, rng):
    """What we accept, the standard library reads alike."""
    data = _damaged_tar(rng, rng.choice(tars))
    (scratch / "scanned.tar").write_bytes(data)
    tar = Tar(LocalFolder(scratch), "scanned.tar")
    try:
        part = ForeignPart([foreign_index.parse(tar, foreign_index.build(tar, tar.folder.stat(tar.name)))])
    except ShardkitError:
        return False
    for sample in _read(part):
        with contextlib.suppress(DamageError):
            part.layout.parse(memoryview(sample), part.fields)
    ours = {(x.offset, x.size) for x in walk(lambda at, n: memoryview(data)[at : at + n], len(data))}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            theirs = {(x.offset_data, x.size) for x in archive if x.isfile() and not x.name.endswith("/")}
    except (tarfile.TarError, ValueError):
        return True
    assert {start for start, _ in theirs} <= {start for start, _ in ours}, "a member was lost"
    return True


def tar_index(tar, data, rng):
    """The rows that an index gives lie inside its tar."""
    length = struct.unpack_from("<Q", data, 16)[0]
    head, rows = data[32 : 32 + length], data[32 + length :]
    document = msgpack.unpackb(head)
    match rng.randrange(5):
        case 0:
            head = mutate(rng, head)
        case 1:
            head = msgpack.packb(_with_odd_value(rng, document))
        case 2:
            head = msgpack.packb(document | {"blocks": mutate(rng, document["blocks"])})
        case 3:
            rows, blocks = (
                mutate(rng, rows, resize=False),
                np.frombuffer(document["blocks"], BLOCK_ROW).copy(),
            )
            blocks["checksum"] = checksum(rows)
            head = msgpack.packb(document | {"blocks": blocks.tobytes()})
    data = data[:16] + struct.pack("<QQ", len(head), checksum(head)) + head + rows
    try:
        index = foreign_index.parse(tar, mutate(rng, data) if rng.random() < 0.2 else data)
        ForeignPart([index])
        found = [row for block in range(len(index.blocks)) for row in index.rows(block).tolist()]
    except ShardkitError:
        return False
    assert all(offset + length <= index.entry.size for offset, length, _ in found)
    return True


def record(parts, rng):
    part, samples = rng.choice(parts)
    data = memoryview(_damaged_tar(rng, rng.choice(samples)))
    part.layout.identify(data)
    try:
        part.layout.parse(data, part.fields)
    except DamageError:
        return False
    return True


def dataset(folder, files, samples, rng):
    """Whatever passes the checksums is what was written."""
    name = rng.choice(
        [name for name in files if name.startswith(("shard", "blocks"))] + ["shardkit.json"] * 3
    )
    changed, manifest = {name: mutate(rng, files[name])}, json.loads(files["shardkit.json"])
    forged = name == "blocks.index" and rng.random() < 0.8
    if forged:
        parsed = parse_manifest(files["shardkit.json"], "")
        manifest["fingerprint"] = fingerprint(changed[name], parsed.classes, parsed.fields, parsed.legend)
        changed["shardkit.json"] = json.dumps(manifest).encode()
    elif name == "shardkit.json" and rng.random() < 0.7:
        changed[name] = json.dumps(_with_odd_value(rng, manifest)).encode()
    try:
        for name, data in changed.items():
            (folder / name).write_bytes(data)
        found = _read(open_catalog(folder).parts[0])
    except ShardkitError:
        return False
    finally:
        for name in changed:
            (folder / name).write_bytes(files[name])
    assert found == samples, "other samples were read"
    return True


def _read(part):
    found = [sample for block in range(len(part.counts)) for sample in read_block(part, block)]
    for data, expected in found:
        check_sample(data, expected)
    return [bytes(data) for data, _ in found]


def _tar(form):
    png, npy, file = io.BytesIO(), io.BytesIO(), io.BytesIO()
    Image.new("L", (8, 8)).save(png, "PNG")
    np.save(npy, np.arange(4))
    members = {"png": png.getvalue(), "cls": b"1", "json": b'{"a": [1]}', "npy": npy.getvalue()}
    members |= {"mask.png": png.getvalue(), "txt.gz": gzip.compress(b"text", mtime=0), "mp": b"\x91\x01"}
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        folder = tarfile.TarInfo("folder")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for key in ("a", "folder/" + "b" * 90 + "/é"):
            for extension, body in members.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(body)
                archive.addfile(info, io.BytesIO(body))
    return file.getvalue()


def _damaged_tar(rng, data):
    at = rng.randrange(0, len(data), 512)
    if data[at + 257 : at + 262] != b"ustar":
        return mutate(rng, data, start=at, stop=at + 140, resize=rng.random() < 0.2)
    start, stop = rng.choice(((0, 20), (124, 136), (156, 157), (0, 512)))
    header = bytearray(mutate(rng, data[at : at + 512], start=start, stop=stop, resize=False))
    if start == 156:
        header[156] = rng.choice(b"0125xgLKS7\0")
    if rng.random() < 0.9:
        header[148:156] = b" " * 8
        header[148:155] = b"%06o\0" % sum(header)
    return data[:at] + header + data[at + 512 :]


def _with_odd_value(rng, document):
    if not isinstance(document, dict | list) or not document or rng.random() < 0.1:
        return rng.choice(_ODD_VALUES)
    key, copy = (
        rng.choice(list(document if isinstance(document, dict) else range(len(document)))),
        document.copy(),
    )
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = _with_odd_value(rng, copy[key])
    return copy
