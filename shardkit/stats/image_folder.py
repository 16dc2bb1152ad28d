"""Reads a plain folder of images as if it were shards."""

import contextlib
import os
from collections.abc import Collection, Mapping

import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, OptionError
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog
from shardkit.shards.format.index import SAMPLE_ROW, Rows
from shardkit.shards.format.manifest import ImageSummary
from shardkit.shards.format.part import Allocate, Members
from shardkit.shards.format.record import Layout, Record
from shardkit.sources.files.listing import find_images
from shardkit.sources.files.naming import folder_of, in_mask_folder
from shardkit.storage.local import LocalFolder

_FILES_A_BLOCK = 16
_JPEG = (".jpg", ".jpeg")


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
        self._names = names = find_images(self._folder.path)
        _refuse_masks(self._folder, names)
        self.name = self._folder.describe()
        self.layout: Layout = BareImage()
        self.classes: list[str] = []
        self.fields: Mapping[str, Kind] = {"image": Kind.IMAGE}
        self.images = ImageSummary()
        self.fingerprint = xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(names)))
        self.counts = np.bincount(np.arange(len(names)) // _FILES_A_BLOCK)
        self.concurrency = self._folder.concurrency

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        names = [self._names[block * _FILES_A_BLOCK + member] for member in members.tolist()]
        rows = np.zeros(len(names), SAMPLE_ROW)
        for row, name in zip(rows, names):
            with contextlib.suppress(MissingFileError):  # A broken link reads as empty, and spoils no other.
                row["length"] = self._folder.stat(name).size
        rows["offset"] = np.cumsum(rows["length"]) - rows["length"]
        buffer = allocate(int(rows["length"].sum()))
        for name, (offset, length, _) in zip(names, rows.tolist()):
            if length:
                self._folder.read_into(name, offset=0, out=buffer[offset : offset + length])
        return rows

    def describe(self, block: int, member: int) -> str:
        return self._folder.describe(self._names[block * _FILES_A_BLOCK + member])


def _refuse_masks(folder: LocalFolder, names: list[str]) -> None:
    """Masks would darken the mean. A JPEG is no mask, so a class of photos may have any name."""
    masks = {name for name in names if in_mask_folder(folder_of(name)) and not name.lower().endswith(_JPEG)}
    if masks and (photo := next((name for name in names if name not in masks), None)):
        raise OptionError(
            f"{folder.describe()} seems to hold masks beside its images, such as {min(masks)}. Give the folder "
            f"of images, such as {folder.describe(folder_of(photo))}, or several folders."
        )
