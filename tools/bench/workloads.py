"""What is measured: the workloads, the jobs that run them, and the image folders that they start from."""

import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import xxhash
from PIL import Image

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
    workload: str
    source: str  # the image folder
    data: Any  # the same images in the peer's own format: a path, or URLs
    samples: int
    workers: int
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.workload]

    def labelled_files(self) -> list[tuple[Path, int]]:
        """The source's images in a fixed random order, as anyone would pack them."""
        classes = sorted(Path(self.source).iterdir())
        files = [(file, label) for label, folder in enumerate(classes) for file in sorted(folder.iterdir())]
        random.Random(0).shuffle(files)
        return files


def find_jpegs(folder: Path, size: tuple[int, int] | None = None) -> list[Path]:
    """The JPEGs under a folder, or those of one (width, height)."""
    found = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith("."):
            with Image.open(path) as image:
                if image.format == "JPEG" and size in (None, image.size):
                    found.append(path)
    return found


def cached(folder: Path, make: Callable[[Path], object]) -> Path:
    """A folder that `make` fills on first use. One that was left half made is made again."""
    done = folder.with_name(f"{folder.name}.done")
    if not (done.exists() and folder.exists()):
        done.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        done.touch()
    return folder


def repeat(originals: list[Path], count: int, work: Path) -> Path:
    """Class folders of `count` images. They are copies, since links would share their cached pages."""
    chosen = random.Random(0).sample(originals, min(count, len(originals)))

    def make(folder: Path) -> None:
        for number in range(count):
            original = chosen[number % len(chosen)]
            (folder / original.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(original, folder / original.parent.name / f"{number:07d}.jpg")

    identity = repr([(path.parent.name, path.name, path.stat().st_size) for path in chosen])
    return cached(work / f"{xxhash.xxh32_hexdigest(identity.encode())}-{count}" / "images", make)


def with_boxes(frames: Path) -> Path:
    """The same frames in one folder, each with a JSON file of twenty random boxes."""

    def make(folder: Path) -> None:
        draw = random.Random(0).randrange
        width, height = FRAME_SIZE
        for frame in sorted(frames.glob("*/*.jpg")):
            corners = [(draw(width - 300), draw(height - 300)) for _ in range(20)]
            boxes = [[x, y, x + draw(20, 300), y + draw(20, 300)] for x, y in corners]
            (folder / frame.name).hardlink_to(frame)
            (folder / f"{frame.stem}.json").write_text(json.dumps({"bboxes": boxes}))

    return cached(frames.with_name("boxes"), make)
