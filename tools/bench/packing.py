"""What an image costs a worker when the GPU decodes it, beside decoding it there. It needs no GPU.

python -m tools.bench.packing PHOTOS

The kernels' CPU build stands in for the GPU. It runs in this process, so its time is not the worker's.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from torchvision.transforms import v2

import shardkit as sk
from tools.bench.datasets import find_jpegs, repeat
from tools.bench.loader import timed_epochs
from tools.bench.transforms import TRANSFORMS
from tools.bench.workloads import WORKLOADS
from tools.check_kernels import kernels_on_the_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    recipes = {
        "crop and flip": (v2.Compose(WORKLOADS["train"].steps(v2)), 200),
        "timm": (TRANSFORMS["timm"](), 300),
    }
    options = {"shuffle": True, "fields": ("image", "label"), "num_workers": 1}
    with tempfile.TemporaryDirectory() as scratch, kernels_on_the_cpu():
        sk.write(repeat(find_jpegs(args.photos), 1024, Path(scratch)), shards := Path(scratch, "shards"))
        for name, (transform, most) in recipes.items():
            costs = []
            for decode in "device", "cpu":
                with sk.WebLoader(shards, 64, transform=transform, decode=decode, **options) as loader:
                    laps = [timed_epochs(loader, 1)[1]["workers"] for _ in range(args.rounds)]
                costs.append(statistics.median(laps))
            print(f"{name}: {costs[0]:.0f} µs to pack (at most {most}), and {costs[1]:.0f} µs to decode")


if __name__ == "__main__":
    main()
