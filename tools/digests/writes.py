"""The write/ cases: every file that a write leaves, and what it says."""

import dataclasses
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from generated import Sources, file_sources, python_sources

import shardkit as sk

IMAGE_OPTIONS = {
    "keep": {},
    "resize": {"resize": 64},
    "draft": {"resize": (40, 56), "draft": True, "encoding": "raw"},
    "jpeg": {"encoding": "jpeg", "quality": 70, "resize": 96, "draft": True},
    "png": {"encoding": "png", "resize": 48, "page": -1, "max_pixels": 400_000},
}


def contents(root: Path) -> dict[str, bytes]:
    """All but the columns, which repeat what the shards hold, and which release 0.1.0 did not write."""
    files = sorted(path for path in root.rglob("*") if path.is_file() and path.name != "columns.index")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def written(source: Any, options: dict[str, Any], dest: Path) -> tuple[Any, str]:
    shutil.rmtree(dest, ignore_errors=True)
    summary = sk.write(source, dest, **{"workers": 0} | options)
    facts = dataclasses.asdict(summary)
    # The text shows these. Leaving them out keeps digests comparable with those of 0.1.0, which lacks them.
    counts = {
        key: n
        for key, n in facts["counts"].items()
        if key not in ("transparent", "extra_bands", "hidden_keypoints")
    }
    return [contents(dest), counts, facts["classes"], facts["splits"]], str(summary)


def commanded(source: Path, flags: str, dest: Path) -> tuple[Any, str]:
    shutil.rmtree(dest, ignore_errors=True)
    output = []
    for arguments in (["write", source, dest, *flags.split()], ["info", dest], ["info", dest, "--json"]):
        # -P keeps the current folder's shardkit from hiding the one on PYTHONPATH.
        command = [sys.executable, "-P", "-m", "shardkit", *arguments]
        output.append(subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout)
    return contents(dest), "".join(output)


def real_sources(data: Path) -> Sources:
    yield "photos", data / "photos", {"workers": 2, "shard_size": "3MB", "seed": 5}
    yield "photos/split", data / "photos", {"split": {"val": 0.2}, "resize": 32, "draft": True}
    yield "awkward/strict", data / "awkward", {}
    for name in ("awkward", "large", "photos/pets"):
        for label, options in IMAGE_OPTIONS.items():
            yield f"{name}/{label}", data / name, options | {"on_error": "skip"}
    annotated = data / "annotated"
    exports = [*annotated.glob("*/"), *annotated.glob("labelme/*/")]
    for path in sorted([*exports, *data.glob("foreign-shards/*/"), *data.glob("foreign-shards/*/*")]):
        name = path.relative_to(data).as_posix()
        yield name, path, {}
        yield f"{name}/resize", path, {"resize": 80, "on_error": "skip", "seed": 1}
        yield f"{name}/split", path, {"split": {"val": 0.3}}
    for name, options in {
        "yolo/seg": {"annotations": annotated / "yolo/labels-seg"},
        "coco/captions": {"annotations": annotated / "coco/annotations/captions_train2017.json"},
        "coco-dali/masks": {"masks": annotated / "coco-dali/pixelwise_masks"},
        "coco-keypoints/file": {
            "annotations": annotated / "coco-keypoints/annotations/person_keypoints_train2017.json"
        },
        "voc-bccd/classes": {"classes": ["WBC", "RBC", "Platelets", "other"]},
        "voc-bccd/flat": {"format": "flat"},
        "voc-bccd/not-coco": {"format": "coco"},
        "roboflow-csv/xyxy": {"box_format": "xyxy"},
        "hf-imagefolder/xywh": {"box_format": "xywh"},
    }.items():
        yield f"annotated/{name}", annotated / name.partition("/")[0], options


def write_cases(data: Path, scratch: Path) -> Iterator[tuple[str, Any]]:
    root, dest = scratch / "sources", scratch / "written"
    for group, sources in {"generated": file_sources(root), "real": real_sources(data)}.items():
        for name, source, options in sources:
            yield f"write/{group}/{name}", partial(written, source, options, dest)
    for name, source, options in python_sources(root):
        yield f"write/{name}", partial(written, source, options, dest)

    def rewritten(source: Path, **options: Any) -> tuple[Any, str]:
        written(source, {"box_format": "xyxy"} if "polygons" in source.name else {}, scratch / "first")
        return written(scratch / "first", options, dest)

    for name in ("jsonl-polygons", "jsonl-nested", "masks-deep", "splits"):
        yield f"write/again/{name}", partial(rewritten, root / name, resize=20)
    flags = "--resize 20x30 --encoding png --field n:int --split val=0.3 --seed 2 --json"
    yield "write/cli/table", partial(commanded, root / "kinds.csv", flags, dest)
    yield "write/cli/boxes", partial(commanded, root / "jsonl-polygons", "--box-format xyxy", dest)
