"""One module a loader, which only that contender's own process imports.

`write(job)` packs `job.source` into the empty folder `job.data`. `load(job)` returns a function that
gives one epoch of (images, targets), with images shaped (N, 3, H, W).
"""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Epoch = Callable[[], Iterable[Any]]

_FROM_JPEG = ("train", "eval", "frames", "tiles")


@dataclass(frozen=True)
class Peer:
    title: str
    package: str
    workloads: tuple[str, ...]
    packs: bool = True  # False where it reads the image folder itself
    has_workers: bool = True
    note: str = ""  # how its work differs from the others'
    jpeg_note: str = ""  # and how, on JPEGs alone

    @property
    def installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.package) is not None
        except ModuleNotFoundError:
            return False


PEERS = {
    "imagefolder": Peer("ImageFolder", "torchvision", _FROM_JPEG, packs=False),
    "webdataset": Peer("webdataset + simplejpeg", "webdataset", _FROM_JPEG),
    "litdata": Peer("litdata", "litdata", _FROM_JPEG),
    "dali": Peer("DALI", "nvidia.dali", _FROM_JPEG, packs=False),
    "ffcv": Peer(
        "FFCV",
        "ffcv",
        ("train", "eval", "frames", "raw"),
        note="resizes with OpenCV's area filter",
        jpeg_note="encodes each JPEG again (quality 90, 4:2:0)",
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
