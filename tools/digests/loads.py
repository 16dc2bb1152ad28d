"""The load/ and stats/ cases: batches, their order, the loader's state, and statistics."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from generated import RECORDS, encoded, ids, pixels
from torchvision import transforms as classic
from torchvision.transforms import v2

import shardkit as sk

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC, NEAREST = v2.InterpolationMode.BICUBIC, v2.InterpolationMode.NEAREST
CROP = [v2.RandomResizedCrop(40), v2.RandomHorizontalFlip()]
TRANSFORMS = {
    "none": [],
    "crop": CROP,
    "train": [*CROP, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
    "half": [v2.Resize((31, 45), BICUBIC), v2.ToDtype(torch.bfloat16, scale=True)],
    "evaluate": [v2.Resize(50), v2.CenterCrop(41)],
    "tile": [v2.RandomCrop(32), v2.RandomHorizontalFlip()],
    "flip-first": [v2.RandomHorizontalFlip(1), v2.CenterCrop((33, 47)), v2.Resize((70, 70))],
    "pad": [v2.Resize(30, max_size=41), v2.CenterCrop((51, 36)), v2.RandomHorizontalFlip()],
    "small-pad": [v2.CenterCrop((37, 53))],
    "classic": [classic.RandomResizedCrop(40), classic.RandomHorizontalFlip(), classic.ToTensor(),
                classic.Normalize(MEAN, STD)],
    "worker": [*CROP, v2.ColorJitter(0.3, 0.3), v2.RandomRotation(20), v2.ToDtype(torch.float32, scale=True)],
    "nearest": [v2.Resize((30, 30), NEAREST), v2.RandomCrop(32, padding=3)],
    "sanitize": [*CROP, v2.RandomVerticalFlip(), v2.SanitizeBoundingBoxes(min_size=4)],
    "pillow": [v2.Resize((32, 32)), v2.ToPILImage(), classic.RandomRotation(20), classic.ToTensor()],
}  # fmt: skip
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": (0.5, 1.5), "grayscale": 0.3}
AUGMENTS = {
    "plain": {},
    "crop": {"crop": (24, 30), "flip": 0.5},
    "colour": JITTER,
    "all": {"crop": 32, "flip": 0.5, "mean": MEAN, "std": STD, "dtype": torch.float16} | JITTER,
}


def saved(loader: sk.WebLoader) -> Any:
    """The state as a JSON file holds it."""
    return json.loads(json.dumps(loader.state_dict()))


def with_sum(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"sum": int(sample["image"].sum()), "keys": ",".join(sample), "noise": torch.rand(2)}


def shard_folders(data: Path, scratch: Path) -> Callable[[str], Any]:
    """A function from a dataset's name to its place, which writes it on first use."""

    def objects(i: int) -> dict[str, Any]:
        masks = np.stack([ids(i) == 1, ids(i) == 2])
        fields = RECORDS["scalars"](i) | RECORDS["nested"](i) | RECORDS["boxes"](i % 4)
        return fields | {"image": encoded(pixels(i)), "masks": masks, "mask": ids(i), "a": np.ones(3) * i}

    many = ({"image": encoded(pixels(i)), "label": i % 7, "pad": bytes(30_000)} for i in range(301))
    sources = {
        "many": (many, {"shard_size": "2MB"}),
        "objects": (map(objects, range(8)), {}),
        "pets": (data / "photos/pets", {}),
        "raw": (data / "photos/pets", {"encoding": "raw", "resize": 70}),
        "png": (data / "photos/pets", {"encoding": "png", "resize": 70}),
        "awkward": (data / "awkward", {"on_error": "skip", "max_pixels": 1_000_000}),
        "large": (data / "large/frames", {}),
        "coco": (data / "annotated/coco", {"resize": 96}),
        "voc": (data / "annotated/voc-masks", {}),
    }

    @cache
    def place(name: str) -> Any:
        dest = scratch / "shards" / name
        if name == "damaged":
            tar = shutil.copytree(place("many"), dest) / "shard-000001.tar"
            content = bytearray(tar.read_bytes())
            content[content.index(b"\xff\xd8\xff", 100_000) + 900] ^= 0xFF
            tar.write_bytes(content)
        elif name in sources:
            sk.write(sources[name][0], dest, workers=0, **sources[name][1])
        else:
            return str(data / name)
        return dest

    return place


def loaded(
    data: Any, steps: list[Any], batch_size: int = 4, epochs: int = 1, stop: int = 0, **options: Any
) -> Any:
    """Batches and states. With `stop`, a second loader resumes after that many batches."""
    compose = classic.Compose if steps is TRANSFORMS["classic"] else v2.Compose
    options = {"num_workers": 0, "transform": compose(steps) if steps else None} | options
    torch.manual_seed(0)
    seen: list[Any] = []
    with sk.WebLoader(data, batch_size, **{"seed": 0} | options) as loader:
        if stop:
            with sk.WebLoader(data, batch_size, **{"seed": 0} | options) as first:
                first.set_epoch(3)
                seen += itertools.islice(first, stop)
                seen.append(saved(first))
            loader.load_state_dict(seen[-1])
        for _ in range(epochs):
            seen += [len(loader), *loader, saved(loader), loader.epoch]
        return [seen, loader.classes], str(loader)


def loader_options() -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """The dataset, the transform, a name for the other options, and those."""
    for dataset, transform in itertools.product(("pets", "raw", "objects", "coco"), TRANSFORMS):
        single = transform == "none" and dataset in ("pets", "raw")
        yield dataset, transform, "shuffle", {"shuffle": True, "batch_size": 1 if single else 4}
    foreign = ["clip-retrieval/image1.tar", "nemo-curator"]
    for dataset in ("png", "awkward", "large", "voc", *(f"foreign-shards/{name}" for name in foreign)):
        for transform in ("none", "crop", "tile", "pad"):
            yield dataset, transform, "single", {"batch_size": 1}
    yield "foreign-shards/webdataset/sample.tgz", "none", "refused", {}
    yield "awkward", "small-pad", "shuffle", {"shuffle": True}
    yield "awkward", "classic", "shuffle", {"shuffle": True}
    for dataset in ("awkward", "large", "raw", "objects"):
        for key, value in (("mode", "L"), ("mode", "I;16"), ("draft", True), ("decode", "device")):
            yield dataset, "crop", f"{key}={value}", {key: value, "seed": 4}
    order = {"batch_size": 16, "shuffle": True, "fields": ("filename", "label", "image")}
    for name, options in {
        "sequence": {"shuffle": False},
        "epochs": {"epochs": 2, "seed": 7},
        "window": {"window": 2},
        "drop-last": {"drop_last": True},
        "rank-0": {"rank": 0, "world_size": 3},
        "rank-2": {"rank": 2, "world_size": 3, "drop_last": True, "epochs": 2},
        "rank-sequence": {"rank": 1, "world_size": 2, "shuffle": False},
        "resume": {"stop": 5, "epochs": 2},
        "resume-rank": {"stop": 2, "rank": 1, "world_size": 2, "window": 2},
        "workers": {"num_workers": 2, "stop": 3, "epochs": 2},
        "contiguous": {"memory_format": torch.contiguous_format},
        "unknown-field": {"fields": ("image", "lable")},
    }.items():
        yield "many", "crop", name, order | options
    for on_error in ("raise", "skip"):
        yield "damaged", "crop", on_error, order | {"on_error": on_error}
    yield "damaged", "crop", "skip-workers", order | {"on_error": "skip", "num_workers": 2}
    yield "pets", "none", "mixed-sizes", {}
    yield "pets", "train", "device", {"decode": "device", "memory_format": torch.contiguous_format}
    yield "objects", "worker", "workers", {"num_workers": 2, "shuffle": True}
    yield "coco", "crop", "workers", {"num_workers": 2}
    for dataset, transform in itertools.product(("objects", "coco", "voc"), ("none", "crop", "sanitize")):
        yield dataset, transform, "target", {"fields": ("image", "target")}
        yield dataset, transform, "boxes", {"fields": ("boxes", "labels")}
        yield dataset, transform, "sample", {"sample_transform": with_sum}
    for dataset, (name, options) in itertools.product(("raw", "objects"), AUGMENTS.items()):
        yield dataset, "crop", f"augment-{name}", {"augment": sk.Augment(**options), "epochs": 2}


def batch_cases() -> Iterator[tuple[str, Any]]:
    def applied(function: Any, batch: Any) -> tuple[Any, str]:
        torch.manual_seed(0)
        return function(batch), ""

    def folded(batch: Any) -> Any:
        stats = sk.Stats()
        stats.update(batch)
        return figures(stats + stats)

    last = torch.from_numpy(np.stack([pixels(i) for i in range(5)])).permute(0, 3, 1, 2)
    batches = {
        "last": last,
        "first": last.contiguous(),
        "float": last / 255,
        "grey": last[:, :1],
        "one": last[0],
    }
    for kind, batch in batches.items():
        for name, options in AUGMENTS.items():
            yield f"load/augment/{kind}/{name}", partial(applied, sk.Augment(**options), batch)
        for size, stride, padding, include in ((3, 1, 0, True), (5, 2, 2, False), ((4, 7), 3, 1, True)):
            mean = partial(
                sk.box_mean, kernel_size=size, stride=stride, padding=padding, count_include_pad=include
            )
            yield f"load/box-mean/{kind}/{stride}", partial(applied, mean, batch)
        yield f"stats/update/{kind}", partial(applied, folded, batch)


def figures(stats: Any) -> list[Any]:
    return [
        getattr(stats, name) for name in ("count", "pixels", "mean", "std", "min", "max", "mean_image_std")
    ]


def load_cases(data: Path, scratch: Path) -> Iterator[tuple[str, Any]]:
    torch.set_num_threads(1)  # Float sums depend on how the work is divided.
    place = shard_folders(data, scratch)

    def load(dataset: str, transform: str, options: dict[str, Any]) -> tuple[Any, str]:
        return loaded(place(dataset), TRANSFORMS[transform], **options)

    def look(dataset: str) -> tuple[Any, str]:
        samples = sk.Dataset(place(dataset))
        return [samples.fields, samples.classes, list(samples)], repr(samples)

    def measure(dataset: str, options: dict[str, Any]) -> tuple[Any, str]:
        stats = sk.compute_stats(place(dataset), **{"num_workers": 0} | options)
        return figures(stats), str(stats)

    for dataset, transform, name, options in loader_options():
        yield f"load/{dataset}/{transform}/{name}", partial(load, dataset, transform, options)
    for dataset in ("objects", "raw", "awkward", "voc", "foreign-shards/nemo-curator"):
        yield f"load/dataset/{dataset}", partial(look, dataset)
    yield from batch_cases()
    for dataset in ("many", "raw", "damaged", "photos/pets", "awkward/png", "foreign-shards/nemo-curator"):
        for name, options in {
            "whole": {},
            "limit": {"limit": 3, "mode": "L"},
            "deep": {"mode": "I;16", "on_error": "skip"},
            "draft": {"transform": v2.Resize((24, 24)), "draft": True, "on_error": "skip"},
            "float": {"transform": v2.Compose(TRANSFORMS["train"]), "on_error": "skip"},
        }.items():
            yield f"stats/{dataset}/{name}", partial(measure, dataset, options)
    yield "stats/many/workers", partial(measure, "many", {"num_workers": 2})
    yield (
        "stats/awkward/orientation",
        partial(measure, "awkward/orientation", {"transform": v2.CenterCrop(64)}),
    )
