"""Times Augment, Stats and box_mean: `python -m tools.bench.device [--gpu]`.

OpenCV and triton-augment are compared where they are installed.
"""

import argparse
import contextlib
import functools
from pathlib import Path

import torch

from shardkit.cores import usable_cores
from tools.bench.device import cpu, gpu, training


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.device", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="measure on CUDA, and train a ResNet-18 there")
    parser.add_argument("--only", nargs="+", choices=["augment", "stats", "box_mean", "decode", "resnet"])
    parser.add_argument("--images", type=Path, help="JPEGs to decode and train on; by default it makes some")
    args = parser.parse_args()
    if args.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")
    card = f"{torch.cuda.get_device_name()}, " if args.gpu else ""
    print(f"{card}{usable_cores()} cores, {torch.get_num_threads()} torch threads, torch {torch.__version__}")
    side = gpu if args.gpu else cpu
    sections = {"augment": side.augment, "stats": side.stats, "box_mean": side.box_mean}
    with contextlib.ExitStack() as stack:
        if args.gpu:
            shards = functools.cache(lambda: stack.enter_context(training.make_shards(args.images)))
            sections |= {
                "decode": lambda: training.decode(*shards()),
                "resnet": lambda: training.resnet(*shards()),
            }
        for name, section in sections.items():
            if name in (args.only or sections):
                print(f"\n{name}", flush=True)
                for line in section():
                    print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
