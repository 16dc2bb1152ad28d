"""What is measured: the workloads that only crop, and the jobs that run a workload or a recipe."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tools.bench.recipes import RECIPES

BATCH = 64
RAW_SIDE = 256
FRAME_SIZE = (1920, 1080)


@dataclass(frozen=True)
class Workload:
    title: str
    crop: Literal["resized", "centre", "plain"]
    side: int = 224
    frames: bool = False
    raw: bool = False

    @property
    def shuffle(self) -> bool:
        return self.crop != "centre"

    def steps(self, transforms: Any) -> list[Any]:
        """The work in torchvision's terms; `transforms` is its classic module or its v2."""
        if self.crop == "resized":
            return [transforms.RandomResizedCrop(self.side), transforms.RandomHorizontalFlip()]
        if self.crop == "centre":
            return [transforms.Resize(256), transforms.CenterCrop(self.side)]
        return [transforms.RandomCrop(self.side)]


WORKLOADS = {
    "train": Workload("photos, RandomResizedCrop(224) and flip", "resized"),
    "eval": Workload("photos, Resize(256) and CenterCrop(224)", "centre"),
    "frames": Workload("1080x1920, RandomResizedCrop(224) and flip", "resized", frames=True),
    "tiles": Workload("1080x1920, RandomCrop(512)", "plain", side=512, frames=True),
    "raw": Workload("decoded at 256x256, RandomResizedCrop(224) and flip", "resized", raw=True),
}


@dataclass(frozen=True)
class Job:
    """What one contender's process is to do. It travels as JSON."""

    peer: str  # a module of peers/
    task: str  # a function of that module
    workload: str  # a key of WORKLOADS or RECIPES
    source: str  # the folder that datasets.py made
    data: Any  # the same images in the peer's own format: a path, or URLs
    samples: int
    workers: int
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def raw(self) -> bool:
        """Whether its images are stored decoded."""
        return (RECIPES.get(self.workload) or self.work).raw

    def labelled_files(self) -> list[tuple[Path, int]]:
        """The source's images in a fixed random order, as anyone would pack them."""
        classes = sorted(Path(self.source).iterdir())
        files = [(file, label) for label, folder in enumerate(classes) for file in sorted(folder.iterdir())]
        random.Random(0).shuffle(files)
        return files
