"""Made-up sources, and shards read back with nothing but tarfile, msgpack and Pillow."""

import io
import json
import tarfile
from pathlib import Path

import msgpack
import numpy as np
from PIL import Image


def picture(seed, height=48, width=64):
    """Smooth enough to survive JPEG, and different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def make_photos(root, count=24, classes=("cat", "dog", "émeu")):
    for number in range(count):
        folder = root / classes[number % len(classes)]
        folder.mkdir(parents=True, exist_ok=True)
        picture(number, 48 + number % 5, 64).save(folder / f"{number:03d}.jpg")
    return root


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def manifest(folder):
    return json.loads((folder / "shardkit.json").read_bytes())


def stored(folder):
    """Each sample's members by extension, with the msgpack member's values spread among them."""
    samples = {}
    for shard in manifest(folder)["shardlist"]:
        with tarfile.open(folder / shard["url"]) as tar:
            for member in tar:
                key, extension = member.name.split(".", 1)
                sample, data = samples.setdefault(key, {"key": key}), tar.extractfile(member).read()
                sample[extension] = data
                if extension == "mp":
                    sample.update(msgpack.unpackb(data))
    return list(samples.values())


def by_name(folder):
    return {sample["filename"]: sample for sample in stored(folder)}


def opened(sample):
    return Image.open(io.BytesIO(next(sample[e] for e in ("jpg", "png", "webp") if e in sample)))


def pixels(sample):
    return np.load(io.BytesIO(sample["npy"])) if "npy" in sample else np.asarray(opened(sample))


def class_map(sample):
    return np.asarray(Image.open(io.BytesIO(sample["mask.png"])))


def psnr(a, b):
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf
