"""The data that the workloads and recipes start from, made from the user's images and kept between runs."""

import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from tools.bench.workloads import FRAME_SIZE

_CIFAR_SIDE = 32


def find_jpegs(folder: Path, size: tuple[int, int] | None = None) -> list[Path]:
    """The JPEGs under a folder, or those of one (width, height)."""
    found = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith("."):
            with Image.open(path) as image:
                if image.format == "JPEG" and size in (None, image.size):
                    found.append(path)
    return found


def cached(folder: Path, make: Callable[[Path], object], *, again: bool = False) -> Path:
    """A folder that `make` fills on first use, or `again`. One that was left half made is made again."""
    done = folder.with_name(f"{folder.name}.done")
    if again or not (done.exists() and folder.exists()):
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

    return cached(_home(work, chosen, count) / "images", make)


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


def _home(work: Path, originals: list[Path], count: int) -> Path:
    """The folder for one dataset and each peer's copy of it."""
    identity = repr([(path.parent.name, path.name, path.stat().st_size) for path in originals])
    return work / f"{xxhash.xxh32_hexdigest(identity.encode())}-{count}"


def small_crops(photos: list[Path], count: int, work: Path) -> Path:
    """A stand-in for CIFAR: `count` crops of 32x32 from small copies of the photos, in ten classes."""
    chosen = photos[:count]

    def make(folder: Path) -> None:
        draw = random.Random(0).randrange
        images = np.empty((count, _CIFAR_SIDE, _CIFAR_SIDE, 3), np.uint8)
        for first, path in enumerate(chosen):
            with Image.open(path) as photo:
                pixels = np.asarray(photo.convert("RGB").resize((4 * _CIFAR_SIDE, 4 * _CIFAR_SIDE)))
            for image in images[first :: len(chosen)]:
                top, left = draw(3 * _CIFAR_SIDE), draw(3 * _CIFAR_SIDE)
                image[:] = pixels[top : top + _CIFAR_SIDE, left : left + _CIFAR_SIDE]
        np.save(folder / "images.npy", images)

    return cached(_home(work / "cifar", chosen, count) / "crops", make)


class SmallCrops:
    """Those crops in memory, served as torchvision serves CIFAR: a Pillow image and a label."""

    classes = tuple("0123456789")

    def __init__(self, folder: str, transform: Callable[[Image.Image], Any] | None = None) -> None:
        self.images = np.load(f"{folder}/images.npy")
        self.labels = np.arange(len(self.images)) % len(self.classes)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = Image.fromarray(self.images[index])
        return self.transform(image) if self.transform else image, int(self.labels[index])


def repeat_coco(annotations: Path, images: Path, count: int, work: Path) -> Path:
    """`images/` and `instances.json` for `count` images, without those that have no object.

    torchvision's reference scripts leave those out too, since `RandomIoUCrop` needs a box.
    """

    def make(folder: Path) -> None:
        coco = json.loads(annotations.read_text())
        objects: dict[int, list[dict[str, Any]]] = {}
        for annotation in coco["annotations"]:
            # torchvision keeps boxes of whole numbers as integers.
            annotation["bbox"] = [float(value) for value in annotation["bbox"]]
            objects.setdefault(annotation["image_id"], []).append(annotation)
        originals = [image for image in coco["images"] if image["id"] in objects]
        copy: dict[str, Any] = {"info": {}, "categories": coco["categories"], "images": [], "annotations": []}
        (folder / "images").mkdir()
        for number in range(count):
            original, name = originals[number % len(originals)], f"{number:07d}.jpg"
            shutil.copyfile(images / original["file_name"], folder / "images" / name)
            copy["images"].append(original | {"id": number, "file_name": name})
            for annotation in objects[original["id"]]:
                copy["annotations"].append(annotation | {"id": len(copy["annotations"]), "image_id": number})
        (folder / "instances.json").write_text(json.dumps(copy))

    return cached(_home(work / "coco", [annotations], count) / "source", make)
