"""Tars and datasets made for the tests of shards and storage, and the internals that those tests read with."""

import io
import tarfile

import numpy as np
from PIL import Image

import shardkit as sk
from shardkit.shards import catalog as catalogs

open_catalog, read_block = catalogs.open_catalog, catalogs.read_block


def picture(seed, form="JPEG", size=(24, 32), **options):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(
        file, form, **options
    )
    return file.getvalue()


def pack(path, members, form=tarfile.PAX_FORMAT, mode="w"):
    """`members` holds (name, bytes) pairs and ready TarInfos."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=form) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return path


def labelled(numbers):
    return [x for n in numbers for x in ((f"{n}.jpg", picture(n)), (f"{n}.cls", b"%d" % (n % 3)))]


def write(dest, numbers=range(40), classes=("a", "b", "c"), **extra):
    """A dataset of several shards."""
    samples = [
        {"image": picture(n), "filename": f"{n}.jpg", "label": n % len(classes), **extra} for n in numbers
    ]
    sk.write(samples, dest, classes=list(classes), shard_size=40_000, workers=0, overwrite=True)
    return dest


def everything(catalog):
    """Every sample's bytes, checked."""
    found = [
        x for part in catalog.parts for block in range(len(part.counts)) for x in read_block(part, block)
    ]
    for data, expected in found:
        catalogs.check_sample(data, expected)
    return [bytes(data) for data, _ in found]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x40
    path.write_bytes(data)
