"""Runs the six recipes through the GPU's kernels on a folder of photos, and compares each tensor with the CPU path's.

python -m tools.check_kernels FOLDER

With no GPU, the same source is built for the CPU. The last line is JSON, and the exit status is 1 if a tensor differs.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

import shardkit as sk
from shardkit.device import decode
from shardkit.nested import leaves
from shardkit.sources.files.listing import find_images
from tools.bench.transforms import TRANSFORMS
from tools.kernels.cpu import cpu_kernels

RECIPES = ("jitter", "randaug", "timm", "simclr", "dino", "cifar")
_BATCH = 16


@contextlib.contextmanager
def kernels_on_the_cpu() -> Iterator[None]:
    """Inside this, a loader on the CPU takes the GPU's path, with the kernels' CPU build."""
    with (
        mock.patch.object(decode, "has_kernels", lambda device: True),
        mock.patch.object(decode, "kernels_of", lambda device: cpu_kernels()),
    ):
        yield


def check(shards: Path, recipe: str, device: str) -> Counter[str]:
    options = {
        "transform": TRANSFORMS[recipe](),
        "fields": ("image",),
        "num_workers": 0,
        "world_size": 1,
        "seed": 0,
    }
    counts: Counter[str] = Counter()
    with (
        sk.WebLoader(shards, _BATCH, decode="cpu", **options) as usual,
        sk.WebLoader(shards, _BATCH, decode="device", device=device, **options) as kernels,
    ):
        for wanted, got in zip(usual, kernels, strict=True):
            views = [_equal_rows(a, b.cpu()) for a, b in zip(leaves(wanted), leaves(got), strict=True)]
            counts.update(samples=len(views[0]), equal=int(torch.stack(views).all(0).sum()))
        report = kernels.report()
    counts["in_kernels"] = round(report.on_gpu * counts["samples"])
    reasons = "".join(f"; {share:.1%} on the CPU: {reason}" for reason, share in report.off_gpu.items())
    print(
        f"{recipe}: {counts['equal']} of {counts['samples']} equal, {counts['in_kernels']} in kernels{reasons}"
    )
    return counts


def _equal_rows(wanted: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return torch.zeros(len(wanted), dtype=torch.bool)
    return (wanted == got).flatten(1).all(1)


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m tools.check_kernels", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="photos, at any depth")
    folder, device = parser.parse_args().folder, "cuda" if torch.cuda.is_available() else "cpu"
    total: Counter[str] = Counter(samples=0, equal=0, in_kernels=0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(kernels_on_the_cpu())
        try:
            if not (names := find_images(folder) if folder.is_dir() else []):
                return f"There are no images in {folder}."
            sk.write(
                ({"image": folder / name} for name in names),
                shards := Path(scratch, "shards"),
                on_error="skip",
            )
            for recipe in RECIPES:
                total.update(check(shards, recipe, device))
        except sk.ShardkitError as error:
            return str(error)
    print(json.dumps({"device": device, **total}))
    return int(total["equal"] != total["samples"])


if __name__ == "__main__":
    sys.exit(main())
