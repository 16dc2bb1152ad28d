"""One module a loader, which only that contender's own process imports.

`write(job)` packs `job.source` into the empty folder `job.data`. `load(job)` returns a function that
gives one epoch of a workload's (images, targets), with images shaped (N, 3, H, W). `recipe(job)` does
the same for a recipe, whose `check` says what a batch holds.
"""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tools.bench.recipes import RECIPES

Epoch = Callable[[], Iterable[Any]]

_FROM_JPEG = ("train", "eval", "frames", "tiles")
_PHOTO_RECIPES = ("jitter", "randaug", "timm", "simclr", "dino")
_TORCHVISION_TITLES = {
    ("torchvision", "cifar"): "torchvision, from memory",
    ("torchvision", "coco"): "CocoDetection",
}


@dataclass(frozen=True)
class Peer:
    title: str
    package: str
    workloads: tuple[str, ...]
    packs: bool = True  # False where it reads the image folder itself
    has_workers: bool = True
    note: str = ""  # how its work differs from the others'
    jpeg_note: str = ""  # and how, on JPEGs alone
    recipes: dict[str, str] = field(default_factory=dict)  # those that it runs, and how its work differs

    def title_in(self, recipe: str) -> str:
        return _TORCHVISION_TITLES.get((self.package, RECIPES[recipe].data), self.title)

    @property
    def installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.package) is not None
        except ModuleNotFoundError:
            return False


PEERS = {
    "imagefolder": Peer(
        "ImageFolder", "torchvision", _FROM_JPEG, packs=False, recipes=dict.fromkeys(RECIPES, "")
    ),
    "albumentations": Peer(
        "Albumentations + simplejpeg",
        "albumentations",
        (),
        packs=False,
        recipes={
            "jitter": "no antialiasing; hue in 8 bits",
            "randaug": "no antialiasing; its nearest operations, under SomeOf",
            "timm": "no antialiasing; its nearest operations, under SomeOf",
            "simclr": "no antialiasing; hue in 8 bits; a shorter blur",
            "dino": "no antialiasing; hue in 8 bits",
            "cifar": "",
            "masks": "",
        },
    ),
    "webdataset": Peer(
        "webdataset + simplejpeg", "webdataset", _FROM_JPEG, recipes=dict.fromkeys(_PHOTO_RECIPES, "")
    ),
    "litdata": Peer("litdata", "litdata", _FROM_JPEG, recipes=dict.fromkeys(_PHOTO_RECIPES, "")),
    "dali": Peer(
        "DALI",
        "nvidia.dali",
        _FROM_JPEG,
        packs=False,
        recipes={
            "jitter": "jitter is one matrix",
            "randaug": "its own RandAugment",
            "timm": "its own RandAugment, with bilinear warps; erases with a constant",
            "simclr": "jitter is one matrix; a shorter blur",
            "dino": "jitter is one matrix",
            "cifar": "padded beforehand",
            "ssd": "jitter is one matrix; no channel swap; keeps tiny boxes",
        },
    ),
    "ffcv": Peer(
        "FFCV",
        "ffcv",
        ("train", "eval", "frames", "raw"),
        note="resizes with OpenCV's area filter",
        jpeg_note="encodes each JPEG again (quality 90, 4:2:0)",
        recipes={"jitter": "no hue; its own 4:2:0 JPEGs", "cifar": ""},
    ),
    "turboloader": Peer(
        "turboloader",
        "turboloader",
        ("train", "frames", "raw"),
        has_workers=False,
        note="yields float32, and does not antialias",
        jpeg_note="decodes large JPEGs at reduced scale",
    ),
}
