"""Write shards, stream them and compute their statistics: on your images, or on pictures made here."""

import argparse
import random
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw
from torchvision.transforms import v2

import shardkit as sk


def draw_pictures(folder: Path, count: int) -> Path:
    """Class folders of JPEGs in many sizes, each of one shape on a shaded ground."""
    draw = random.Random(0).randrange
    for number in range(count):
        name, sides = [("triangle", 3), ("square", 4), ("hexagon", 6)][number % 3]
        size = draw(400, 640), draw(300, 480)
        shades = [Image.linear_gradient("L").rotate(90 * draw(4)).resize(size) for _ in range(3)]
        picture = Image.merge("RGB", shades)
        circle, colour = (draw(150, 250), draw(120, 180), draw(50, 120)), (draw(256), draw(256), draw(256))
        ImageDraw.Draw(picture).regular_polygon(circle, sides, rotation=draw(360), fill=colour)
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture.save(folder / name / f"{number:05d}.jpg", quality=90)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?", help="class folders, or a folder of images")
    parser.add_argument("--output", type=Path, required=True, help="where the pictures and the shards go")
    parser.add_argument("--count", type=int, default=600, help="how many pictures to make")
    args = parser.parse_args()
    images = args.images.expanduser() if args.images else draw_pictures(args.output / "pictures", args.count)
    shards = args.output / "shards"

    print(f"1. Write {images} to {shards}")
    sk.write(images, shards, overwrite=True)
    # A source with train/ and val/ gives a dataset for each.
    data = sorted(manifest.parent for manifest in shards.rglob("shardkit.json"))

    print("\n2. Load")
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    loader = sk.WebLoader(data, 64, shuffle=True, transform=transform)
    print(loader)
    for epoch in range(3):
        start = time.perf_counter()
        count = sum(len(batch["image"]) for batch in loader)
        note = " (the workers start in this one)" if epoch == 0 else ""
        print(f"epoch {epoch}: {count} images in {time.perf_counter() - start:.2f} s{note}")
    loader.close()

    print("\n3. Statistics")
    stats = sk.compute_stats(data, transform=v2.Resize((224, 224)))
    mean, std = ([round(float(value), 4) for value in values] for values in (stats.mean, stats.std))
    print(f"Normalize(mean={mean}, std={std})")


if __name__ == "__main__":
    try:
        main()
    except sk.ShardkitError as error:
        sys.exit(f"error: {error}")
