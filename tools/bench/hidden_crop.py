"""What a crop of a 1080p frame costs inside a closure, against the same crop as a transform's first step.

python -m tools.bench.hidden_crop FRAMES
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from torchvision import transforms as T

import shardkit as sk
from tools.bench.datasets import find_jpegs, repeat
from tools.bench.workloads import FRAME_SIZE

ROUNDS = 7


def microseconds(loader: Any) -> float:
    start = time.process_time()
    images = sum(len(images) for (images,) in loader)
    return 1e6 * (time.process_time() - start) / images


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.hidden_crop", description=__doc__)
    parser.add_argument(
        "frames", type=Path, metavar="FRAMES", help="a folder with 1080x1920 JPEGs somewhere in it"
    )
    crop = T.RandomCrop(384)
    with tempfile.TemporaryDirectory() as scratch:
        frames = repeat(find_jpegs(parser.parse_args().frames, FRAME_SIZE), 256, Path(scratch))
        sk.write(frames, shards := Path(scratch, "shards"))
        loaders = [
            sk.WebLoader(shards, 32, fields=("image",), transform=step, num_workers=0)
            for step in (crop, lambda image: crop(image))
        ]
        first, hidden = map(statistics.median, zip(*([*map(microseconds, loaders)] for _ in range(ROUNDS))))
    print(
        f"{first:,.0f} µs of CPU an image as the first step, and {hidden:,.0f} in a closure: {hidden / first:.2f}x."
    )


if __name__ == "__main__":
    main()
