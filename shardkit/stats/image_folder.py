"""Reads a plain folder of images as if it were shards."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import xxhash

from shardkit.draws import permutation
from shardkit.errors import DamageError, MissingFileError
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog
from shardkit.shards.format.index import SAMPLE_ROW, Rows
from shardkit.shards.format.manifest import ImageSummary
from shardkit.shards.format.part import Allocate, Members
from shardkit.shards.format.record import Layout, Record
from shardkit.sources.files.listing import find_images
from shardkit.storage.local import LocalFolder

_FILES_A_BLOCK = 16


class BareImage:
    upright = False

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        return Record(data, b"", {})

    def identify(self, data: memoryview) -> tuple[None, None]:
        return None, None


class ImageFolders(Catalog):
    def damage(self, sample: int, cause: object, data: memoryview | None = None) -> DamageError:
        fix = "Replace the file, or pass --on-error skip to leave it out."
        return DamageError(f"{self.describe(sample)}: {str(cause).rstrip('.')}. {fix}")


class ImageFolderPart:
    checksummed = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = LocalFolder(path)
        names = find_images(Path(self._folder.path))
        # Shuffled as `write` would, so that the first blocks are a fair sample of a folder sorted by class.
        self._names = [names[i] for i in permutation(0, 0, "files", len(names))]
        self.name = self._folder.describe()
        self.layout: Layout = BareImage()
        self.classes: list[str] = []
        self.fields: Mapping[str, Kind] = {"image": Kind.IMAGE}
        self.images = ImageSummary()
        self.fingerprint = xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(names)))
        self.counts = (
            np.diff(np.arange(0, len(names), _FILES_A_BLOCK), append=len(names))
            if names
            else np.zeros(0, int)
        )
        self.concurrency = self._folder.concurrency

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        names = [self._names[block * _FILES_A_BLOCK + member] for member in members.tolist()]
        rows = np.zeros(len(names), SAMPLE_ROW)
        for row, name in zip(rows, names):
            with contextlib.suppress(
                MissingFileError
            ):  # A broken link reads as empty, and spoils no other file.
                row["length"] = self._folder.stat(name).size
        rows["offset"] = np.cumsum(rows["length"]) - rows["length"]
        buffer = allocate(int(rows["length"].sum()))
        for name, (offset, length, _) in zip(names, rows.tolist()):
            if length:
                self._folder.read_into(name, offset=0, out=buffer[offset : offset + length])
        return rows

    def describe(self, block: int, member: int) -> str:
        return self._folder.describe(self._names[block * _FILES_A_BLOCK + member])
