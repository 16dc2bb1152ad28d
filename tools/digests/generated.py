"""Small seeded sources, as files and as Python objects, with the options to write each."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

COUNT = 6
NAMES = ["cat", "dog", "émeu"]
POLYGON = [4, 4, 30, 6, 20, 28]
RLE = {"size": [48, 64], "counts": [100, 20, 28, 20, 2904]}
# The value of each key in record i. Each set is written as JSON Lines, sidecars and Python dicts.
RECORDS = {
    "scalars": lambda i: {"label": NAMES[i % 3], "n": i, "x": i / 3, "ok": i > 2, "note": f"n{i}", "big": 2**40 + i},
    "nested": lambda i: {"label": i % 3, "meta": {"a": [i, None], "b": {"c": "d"}}, "tags": NAMES[:i], "v": [i, 0.5]},
    "gaps": lambda i: {"x": None if i == 2 else i / 2, "note": None if i == 1 else "a"},
    "ragged": lambda i: {"note": "a"} | ({"extra": "b"} if i % 2 else {}),
    "mixed": lambda i: {"x": "a" if i == 3 else i, "label": str(i % 2)},
    "reserved": lambda i: {"target": i, "mask": i % 2 == 0, "labels": NAMES[:2], "caption": "a cat"},
    "boxes": lambda i: {"boxes": [[30, 20, 60, 44 + i], [i, 2, 9, 9]], "labels": NAMES[i % 2 :][:2], "score": [0.5, i]},
    "bboxes": lambda i: {"bboxes": [[30, 20, 60, 44]] * (i % 3), "label": NAMES[i % 2], "width": 64, "height": 48},
    "fractions": lambda i: {"bbox": [0.5, 0.5, 0.9, 0.8], "keypoints": [[i, 2]]},
    "no-area": lambda i: {"boxes": [[30, 20, 60, 44], [5, 5, 5, 9]], "labels": [2, 0], "hard": [True, False]},
    "objects": lambda i: {"objects": [{"bbox": [2, 3, 50, 40], "category": i % 3, "area": 1.5}] * (i % 3)},
    "columns": lambda i: {"objects": {"bbox": [[2, 3, 50, 40]], "category": [NAMES[i % 3]], "id": [i]}},
    "polygons": lambda i: {"boxes": [[4, 4, 60, 44]], "labels": ["cat"], "segmentation": [[POLYGON]]},
    "rle": lambda i: {"boxes": [[4, 4, 60, 44]], "labels": ["cat"], "masks": [RLE]},
    "mask-rle": lambda i: {"mask": RLE},
    "mask-list": lambda i: {"mask": ids(i).tolist()},
    "short-labels": lambda i: {"boxes": [[4, 4, 60, 44]] * 2, "labels": ["cat"] * (1 if i == 2 else 2)},
    "wrong-size": lambda i: {"boxes": [[4, 4, 60, 44]], "imageWidth": 64 + (i == 1) * 30, "imageHeight": 48},
}  # fmt: skip
TABLES = {
    "kinds.csv": ("file,label,n,x,code,ok,note,big", "{i}.jpg,{name},{i},{i}.5,00{i},true,a b,1700000000{i}"),
    "tabs.tsv": ("image\tlabel\ttarget", "{i}\t{i}\t-{i}e-2"),
    "commas.csv": ("\ufeffA title\n\n# note\nfile;x;label", "C:\\data\\{i}.jpg; {i},25 ;{name}"),
    "bars.csv": ("file|gap|label", "{i}.jpg|{gap}|{name}"),
    "headless.csv": ("", "{i}.jpg,{name},{i}"),
    "ambiguous.csv": ("file,x", '{i}.jpg,"1,23{i}"'),
    "corners.csv": ("file,xmin,ymin,xmax,ymax,class,s", "{i}.jpg,1,2,30,40,{name},1\n{i}.jpg,9,9,66,20,cat,2"),
    "bbox.csv": ("file,bbox,category", '{i}.jpg,"[30, 20, 60, 44]",{name}'),
    "repeated.csv": ("file,caption", "{i}.jpg,one\n{i}.jpg,two"),
    "missing.csv": ("file,label", "{i}.jpg,{name}\nx{gap}.jpg,cat"),
}  # fmt: skip
Sources = Iterator[tuple[str, Any, dict[str, Any]]]


def pixels(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)


def ids(seed: int) -> np.ndarray:
    return (pixels(seed)[::8, ::8, 0] % 3).repeat(8, 0).repeat(8, 1)


def encoded(array: np.ndarray, kind: str = "JPEG", **options: Any) -> bytes:
    Image.fromarray(array).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def folder(root: Path, files: dict[str, bytes | str]) -> Path:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def file_sources(root: Path) -> Sources:
    jpegs = [encoded(pixels(i)) for i in range(COUNT)]

    def source(name: str, files: dict[str, Any], place: str = "") -> Path:
        return folder(root / name, {f"{place}{i}.jpg": data for i, data in enumerate(jpegs)} | files)

    for name, (header, row) in TABLES.items():
        rows = [row.format(i=i, name=NAMES[i % 3], gap="NA" if i == 2 else i) for i in range(COUNT)]
        path = source(name, {name: "\n".join([header, *rows])})
        yield f"table/{name}", path, {}
        yield f"table/{name}/skip", path, {"on_error": "skip", "resize": 24}
    yield "table/typed", root / "kinds.csv", {"field_types": {"n": "int", "code": "float", "x": "text"}}
    yield "table/label-column", root / "kinds.csv", {"label_column": "n", "image_column": "file"}
    yield "table/split-by", root / "kinds.csv", {"split_by": "label"}
    yield "table/split-by-share", root / "kinds.csv", {"split_by": "n", "split": {"val": 0.4}}
    yield "table/classes", root / "kinds.csv", {"classes": ["owl", *NAMES[::-1]]}
    yield "table/few-classes", root / "kinds.csv", {"classes": ["cat"]}
    yield "table/gap", root / "bars.csv", {"field_types": {"gap": "float?"}}
    for name, record in RECORDS.items():
        rows = [json.dumps({"filename": f"{i}.jpg"} | record(i)) for i in range(COUNT)]
        for kind, files in {
            "jsonl": {"metadata.jsonl": "\n".join(rows)},
            "json": {"all.json": f"[{','.join(rows)}]"},
            "sidecars": {f"{i}.json": row for i, row in enumerate(rows)},
        }.items():
            path = source(f"{kind}-{name}", files)
            yield f"{kind}/{name}", path, {}
            yield f"{kind}/{name}/xyxy", path, {"box_format": "xyxy", "resize": 24, "on_error": "skip"}
    for box_format in ("xywh", "cxcywh"):
        yield f"jsonl/boxes/{box_format}", root / "jsonl-boxes", {"box_format": box_format}
    for name, convert in {
        "grey": lambda mask: mask,
        "bits": lambda mask: mask > 0,
        "deep": lambda mask: mask.astype(np.uint16) * 300,
        "colour": lambda mask: np.uint8([[0, 0, 0], [200, 0, 0], [0, 90, 9]])[mask],
        "small": lambda mask: mask[::2, ::2],
    }.items():
        masks = {f"masks/{i}_mask.png": encoded(convert(ids(i)), "PNG") for i in range(COUNT - 1)}
        yield f"masks/{name}", source(f"masks-{name}", masks, "images/"), {"resize": (20, 30)}
    for turn in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = turn
        record = {"boxes": [[3, 4, 40, 20]], "masks": [RLE], "width": 64, "height": 48}
        files = {"a.jpg": encoded(pixels(turn), exif=exif), "a.json": json.dumps(record)}
        yield f"turned/{turn}", folder(root / f"turned-{turn}", files), {"box_format": "xyxy"}
    for name, pattern in {
        "splits": "{0}/{1}/{2}.jpg",
        "inner": "{1}/{0}/{2}.jpg",
        "bare": "{0}/{2}.jpg",
    }.items():
        files = {pattern.format("val" if i > 3 else "train", NAMES[i % 3], i): jpegs[i] for i in range(COUNT)}
        yield f"folders/{name}", folder(root / name, files), {}
    yield "folders/flat", source("flat", {".hidden.jpg": "", "notes.md": "a"}), {"shard_size": 12_000}
    yield "folders/broken", source("broken", {"cut.jpg": jpegs[0][:900]}), {}
    yield "folders/empty", folder(root / "empty", {"notes.md": "a"}), {}


def python_sources(root: Path) -> Sources:
    import pandas as pd
    import torch
    from torchvision import datasets, tv_tensors

    def rows(record: Any) -> Iterator[dict[str, Any]]:
        return ({"image": pixels(i)} | record(i) for i in range(COUNT))

    def corners(i: int) -> Any:
        return tv_tensors.BoundingBoxes([[20, 20, 9 + i, 9]], format="CXCYWH", canvas_size=(48, 64))

    records = RECORDS | {
        "arrays": lambda i: {"a": np.arange(4.0) * i, "t": torch.ones(i + 1), "b": b"\xff", "s": np.int16(i)},
        "mask": lambda i: {"mask": ids(i), "filename": f"a/{i}.png"},
        "annotation": lambda i: {"annotation": Image.fromarray(ids(i))},
        "masks": lambda i: {"masks": np.stack([ids(i) == 1, ids(i) == 2]), "labels": np.array([0, 3])},
        "tv-boxes": lambda i: {"boxes": corners(i), "labels": torch.tensor([i])},
        "nan": lambda i: {"x": float("nan") if i == 1 else 1.0},
        "set": lambda i: {"x": {i}},
        "bytes": lambda i: {"image": encoded(pixels(i), ["JPEG", "PNG", "WEBP", "BMP"][i % 4])},
        "tensor": lambda i: {"image": torch.from_numpy(pixels(i)).permute(2, 0, 1) / 255},
        "deep": lambda i: {"image": pixels(i)[..., 0].astype(np.uint16) * 257},
    }
    for name, record in records.items():
        yield f"python/{name}", rows(record), {}
        yield f"python/{name}/xywh", rows(record), {"box_format": "xywh", "resize": 24, "on_error": "skip"}
    yield "python/gaps/typed", rows(RECORDS["gaps"]), {"field_types": {"x": "float?"}, "encoding": "raw"}
    yield "python/nested/classes", rows(RECORDS["nested"]), {"classes": NAMES, "split": {"val": 0.5}}
    for name, target in {
        "int": int,
        "float": float,
        "text": str,
        "dict": RECORDS["boxes"],
        "ids": ids,
    }.items():
        yield f"python/pairs/{name}", [(Image.fromarray(pixels(i)), target(i)) for i in range(COUNT)], {}
    yield "python/imagefolder", datasets.ImageFolder(root / "splits/train"), {}
    frame = pd.DataFrame([{"file": f"{i}.jpg"} | RECORDS["scalars"](i) for i in range(COUNT)])
    yield "python/frame", root / "flat", {"annotations": frame}
