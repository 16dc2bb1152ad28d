"""Show a dataset's samples, size, classes, fields and image sizes."""

import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from shardkit.cli.options import add_data, human_bytes, print_json, storage_options
from shardkit.errors import printable

if TYPE_CHECKING:
    from shardkit.shards.catalog import Catalog
    from shardkit.shards.format.manifest import Manifest

_CLASSES_SHOWN = 30


def configure(parser: argparse.ArgumentParser) -> None:
    add_data(parser)


def run(args: argparse.Namespace) -> None:
    from shardkit.shards.catalog import Catalog, open_parts
    from shardkit.shards.locate import open_splits

    found = open_splits(args.data if len(args.data) > 1 else args.data[0], storage_options(args))
    splits = {name: _facts(Catalog(open_parts(split))) for name, split in found.items()}
    document = splits.get("") or _together(splits)
    if args.json:
        print_json(document)
    else:
        print("\n\n".join("\n".join(map(printable, _lines(facts))) for facts in splits.values()))


def _facts(catalog: "Catalog") -> dict[str, Any]:
    """Other people's tars have no manifest, so what only a manifest tells is None for them."""
    import numpy as np

    from shardkit.shards.foreign.part import ForeignPart
    from shardkit.shards.format.part import NativePart

    manifests = [part.manifest for part in catalog.parts if isinstance(part, NativePart)]
    tar_sizes = [shard.filesize for manifest in manifests for shard in manifest.shards]
    tar_sizes += [
        i.entry.size for part in catalog.parts if isinstance(part, ForeignPart) for i in part.indexes
    ]
    facts: dict[str, Any] = {
        "name": catalog.name,
        "samples": catalog.samples,
        "shards": len(tar_sizes),
        "bytes": sum(tar_sizes),
        "fingerprint": catalog.fingerprint,
        "fields": catalog.fields,
        "classes": catalog.classes,
        "class_counts": None,
        "images": None,
    }
    if len(manifests) == len(catalog.parts):
        images = [manifest.images for manifest in manifests]
        counts = np.zeros(len(catalog.classes), np.int64)
        for layout, own in zip(catalog.layouts, (manifest.class_counts for manifest in manifests)):
            counts[getattr(layout, "numbers", slice(len(own)))] += np.array(own, np.int64)
        facts["class_counts"] = counts.tolist()
        facts["images"] = {
            "smallest": list(map(min, zip(*(summary.smallest for summary in images)))),
            "largest": list(map(max, zip(*(summary.largest for summary in images)))),
            "common": _common_sizes(manifests),
            "encodings": dict(sum((Counter(summary.encodings) for summary in images), Counter())),
            "sixteen_bit": sum(summary.sixteen_bit for summary in images),
            "indexed": sum(summary.indexed for summary in images),
        }
    return facts


def _common_sizes(manifests: list["Manifest"]) -> list[list[int]]:
    """A manifest counts only a few sizes, so those whose total cannot be known are left out."""
    listed = [Counter({(h, w): count for h, w, count in manifest.images.common}) for manifest in manifests]
    partial = [sizes for sizes, manifest in zip(listed, manifests) if sizes.total() < manifest.samples]
    totals = sum(listed, Counter()).most_common()
    return [[*size, count] for size, count in totals if all(size in sizes for sizes in partial)][:5]


def _together(splits: dict[str, dict[str, Any]]) -> dict[str, Any]:
    totals = {key: sum(facts[key] for facts in splits.values()) for key in ("samples", "shards", "bytes")}
    fields = {name: kind for facts in splits.values() for name, kind in facts["fields"].items()}
    return {**totals, "fields": fields, "classes": next(iter(splits.values()))["classes"], "splits": splits}


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = [
        facts["name"],
        f"  samples    {facts['samples']:,}",
        f"  shards     {facts['shards']:,} ({human_bytes(facts['bytes'])})",
        f"  fields     {', '.join(f'{name} ({kind})' for name, kind in facts['fields'].items())}",
    ]
    if images := facts["images"]:
        (low_h, low_w), (high_h, high_w) = images["smallest"], images["largest"]
        if images["smallest"] == images["largest"]:
            lines.append(f"  sizes      all {low_h}x{low_w} (height x width)")
        else:
            common = ", ".join(f"{height}x{width} ({count:,})" for height, width, count in images["common"])
            lines.append(f"  sizes      height {low_h} to {high_h}, width {low_w} to {high_w}")
            if common:
                lines.append(f"  commonest  {common}")
        kinds = [f"{name} {count:,}" for name, count in images["encodings"].items()]
        remarks = {"with a seek index": images["indexed"], "in 16 bits": images["sixteen_bit"]}
        extras = "".join(f"; {count:,} {what}" for what, count in remarks.items() if count)
        lines.append(f"  encodings  {', '.join(kinds)}{extras}")
    if classes := facts["classes"]:
        counts = facts["class_counts"] if {"label", "labels"} & facts["fields"].keys() else None
        unit = "images" if "label" in facts["fields"] else "objects"
        lines.append(f"  classes    {len(classes):,}" + (f", with their {unit}" if counts else ""))
        width = max(len(printable(name)) for name in classes[:_CLASSES_SHOWN])
        for number, name in enumerate(classes[:_CLASSES_SHOWN]):
            count = f"{counts[number]:>9,}" if counts else ""
            lines.append(f"    {number:>3}  {printable(name):<{width}}{count}".rstrip())
        if len(classes) > _CLASSES_SHOWN:
            spread = f"; all have from {min(counts):,} to {max(counts):,} {unit}" if counts else ""
            lines.append(f"    ... and {len(classes) - _CLASSES_SHOWN:,} more, which --json lists{spread}")
    return lines
