"""Finds the other tars of a collection, so that a class name has one number whichever of them are opened."""

import contextlib
from collections.abc import Sequence

from shardkit.errors import DamageError, ShardkitError, some
from shardkit.shards.foreign.contents import Choices, Labels
from shardkit.shards.foreign.index import build, open_index, parse
from shardkit.shards.foreign.tar import Tar, concurrency_of
from shardkit.shards.splits import SPLITS, collection_of, other_splits, splits_in
from shardkit.storage.parallel import in_parallel


def labels_beside(tars: Sequence[Tar], member: str, choices: Choices) -> Labels:
    """The labels in this member of the tars that are named as these are, but for numbers and splits."""

    def labels(tar: Tar) -> Labels:
        with contextlib.suppress(DamageError):  # Nothing trains on it either.
            assert tar.entry is not None
            index = open_index(tar) if choices == Choices() else parse(tar, build(tar, tar.entry, choices))
            return index.contents.labels.get(member, Labels())
        return Labels()

    opened, collections = {tar.describe() for tar in tars}, {collection_of(tar.name) for tar in tars}
    folders = {tar.folder.describe(): tar.folder for tar in tars}
    try:
        folders |= {x.describe(): x for folder in folders.values() for _, x in other_splits(folder)}
        others = [Tar(folder, entry.name, entry) for folder in folders.values() for entry in folder.entries()]
    except ShardkitError:  # A web server cannot be listed, and nor can some buckets.
        named = {SPLITS[word] for tar in tars for word in splits_in("/".join(tar.describe().split("/")[-2:]))}
        if named and not named & {"train", "trainval"}:
            raise ShardkitError(
                f"The labels of {some(sorted(opened), 1)} are names, and its folder cannot be listed to number them "
                "as the training tars do. Repack it with `shardkit write --classes FILE`."
            ) from None
        return Labels()
    others = [
        tar for tar in others if collection_of(tar.name) in collections and tar.describe() not in opened
    ]
    return Labels.joined(in_parallel(labels, others, concurrency_of(others) or 1, "Finding classes"))
