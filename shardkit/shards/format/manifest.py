"""shardkit.json: what a dataset holds. It is written last, so its presence means that the rest is whole."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

from shardkit.errors import DamageError, ShardkitError
from shardkit.fields.kinds import RESERVED, Kind
from shardkit.fields.legend import Legend, is_flip

MANIFEST_NAME = "shardkit.json"
FORMAT_VERSION = 2  # the highest that is read. A dataset says the lowest that has its kinds.
_PLAIN_NAME = re.compile(r"\w[\w.-]*\.tar")


@dataclass(frozen=True)
class Shard:
    """Its keys are those of a wids shard list, which makes the manifest a wids index."""

    url: str
    nsamples: int
    filesize: int


@dataclass(frozen=True)
class ImageSummary:
    """The stored images at a glance. Sizes are (height, width)."""

    smallest: tuple[int, int] = (0, 0)  # the least height and the least width
    largest: tuple[int, int] = (0, 0)
    common: list[tuple[int, int, int]] = field(default_factory=list)  # a few of (height, width, images)
    encodings: dict[str, int] = field(default_factory=dict)  # images by member extension
    sixteen_bit: int = 0
    indexed: int = 0  # JPEGs that have a seek index
    white: int = 0  # the 16-bit value that becomes 255, or 0 if that is not recorded


@dataclass(frozen=True)
class Manifest:
    classes: list[str]
    class_counts: list[int]  # images of each class, or objects where there are no image labels
    fields: dict[str, Kind]
    shards: list[Shard]
    images: ImageSummary
    fingerprint: str
    legend: Legend = Legend()  # noqa: RUF009

    @property
    def samples(self) -> int:
        return sum(shard.nsamples for shard in self.shards)

    def to_json(self) -> bytes:
        document = {
            "format_version": max(kind.since for kind in self.fields.values()),
            "fingerprint": self.fingerprint,
            "samples": self.samples,
            "fields": self.fields,
            "classes": self.classes,
            "class_counts": self.class_counts,
            "images": {key: value for key, value in asdict(self.images).items() if value or key != "white"},
            "wids_version": 1,
            "shardlist": [asdict(shard) for shard in self.shards],
        }
        if self.legend.keypoint_names:
            document["keypoints"] = {"names": self.legend.keypoint_names, "flip": self.legend.flip}
        if self.legend.category_ids:
            document["category_ids"] = self.legend.category_ids
        if self.legend.unmoved:
            document["unmoved"] = self.legend.unmoved
        return json.dumps(document, indent=1).encode() + b"\n"


def fingerprint(
    blocks_index: bytes, classes: list[str], fields: dict[str, Kind], legend: Legend | None = None
) -> str:
    digest = xxhash.xxh3_128(json.dumps([classes, sorted(fields.items())]).encode())
    digest.update(blocks_index)
    if legend and legend.keypoint_names:
        digest.update(json.dumps([legend.keypoint_names, legend.flip]).encode())
    return digest.hexdigest()


def parse_manifest(data: bytes, where: str) -> Manifest:
    try:
        document = json.loads(data)
        version = _whole(document["format_version"])
        if version > FORMAT_VERSION:
            raise ShardkitError(
                f"{where} has format version {version}, and this shardkit reads up to {FORMAT_VERSION}. "
                "Upgrade shardkit."
            )
        return _checked(document)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DamageError(f"{where} is not a valid manifest: {cause}. Copy or write it again.") from None


def _checked(document: dict[str, Any]) -> Manifest:
    images = document["images"]
    (low_h, low_w), (high_h, high_w) = images["smallest"], images["largest"]
    manifest = Manifest(
        classes=list(document["classes"]),
        class_counts=[_whole(count) for count in document["class_counts"]],
        fields={name: Kind(kind) for name, kind in document["fields"].items()},
        shards=[Shard(s["url"], _whole(s["nsamples"]), _whole(s["filesize"])) for s in document["shardlist"]],
        images=ImageSummary(
            smallest=(_whole(low_h), _whole(low_w)),
            largest=(_whole(high_h), _whole(high_w)),
            common=[(_whole(h), _whole(w), _whole(count)) for h, w, count in images["common"]],
            encodings={name: _whole(count) for name, count in images["encodings"].items()},
            sixteen_bit=_whole(images["sixteen_bit"]),
            indexed=_whole(images["indexed"]),
            white=min(_whole(images.get("white", 0)), 65535),
        ),
        fingerprint=str(document["fingerprint"]),
        legend=_legend(document),
    )
    for shard in manifest.shards:
        if not _PLAIN_NAME.fullmatch(shard.url):
            raise ValueError(f"the shard name {shard.url!r} is not that of a tar file in the same folder")
    if not all(isinstance(name, str) for name in manifest.classes):
        raise ValueError("a class name is not text")
    if len(manifest.class_counts) != len(manifest.classes):
        raise ValueError("its class counts do not match its classes")
    if "image" not in manifest.fields or any(RESERVED.get(n, k) != k for n, k in manifest.fields.items()):
        raise ValueError("its fields lack the image, or give a standard field another kind")
    if document["samples"] != manifest.samples:
        raise ValueError(f"it counts {document['samples']!r} samples and its shards hold {manifest.samples}")
    return manifest


def _legend(document: dict[str, Any]) -> Legend:
    ids = tuple(document.get("category_ids", ()))
    if len(ids) not in (0, len(document["classes"])) or not all(isinstance(i, int | str | None) for i in ids):
        raise ValueError("its category ids do not match its classes")
    unmoved = tuple(map(str, document.get("unmoved", ())))
    if Kind.KEYPOINTS not in document["fields"].values():
        return Legend(category_ids=ids, unmoved=unmoved)
    if document["fields"].get("keypoints") != Kind.KEYPOINTS or "boxes" not in document["fields"]:
        raise ValueError("its keypoints have another name, or no boxes")
    names, flip = tuple(map(str, document["keypoints"]["names"])), document["keypoints"]["flip"]
    if flip is not None and not is_flip(flip, len(names)):
        raise ValueError("its keypoints' flip does not match their names")
    return Legend(names, flip and tuple(flip), ids, unmoved)


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return value
