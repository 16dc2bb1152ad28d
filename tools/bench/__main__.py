"""Runs shardkit beside the other loaders that are installed. Linux only."""

import argparse
import functools
import importlib.metadata
import json
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tools.bench import remote, report, sections
from tools.bench.datasets import find_jpegs
from tools.bench.measure import ContenderError
from tools.bench.peers import PEERS
from tools.bench.recipes import RECIPES
from tools.bench.run import Run
from tools.bench.workloads import BATCH, FRAME_SIZE, WORKLOADS

_SECTIONS: dict[str, Callable[[Run], sections.Section]] = {
    **{name: functools.partial(sections.recipe, name=name) for name in RECIPES},
    **{name: functools.partial(sections.loading, workload=name) for name in WORKLOADS},
    "stats": sections.stats,
    "write": sections.write,
    "memory": sections.memory,
    "boxes": sections.boxes,
    "cold": sections.cold,
    "s3": remote.s3,
}
_GROUPS = {"recipes": list(RECIPES), "crops": list(WORKLOADS)}
_NEED_FRAMES = {"frames", "tiles", "boxes"}
_NEED_COCO = {name for name, recipe in RECIPES.items() if recipe.data == "coco"}
_PACKAGES = re.compile(
    r"torch|torchvision|pillow|simplejpeg|webdataset|litdata|nvidia.dali.*|ffcv|turboloader"
    r"|albumentations|opencv.*|timm"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="class folders of JPEGs")
    add(
        "frames", type=Path, metavar="FRAMES", nargs="?", help="a folder with 1080x1920 JPEGs somewhere in it"
    )
    add("--coco", nargs=2, type=Path, default=[], metavar=("JSON", "IMAGES"), help="instances with masks")
    names = [*_GROUPS, *_SECTIONS]
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    add("--peers", nargs="*", choices=PEERS, metavar="NAME", help=f"some or none of: {', '.join(PEERS)}")
    add("--samples", type=_whole_batches, default=4096, help="photos an epoch (default: %(default)s)")
    add("--frame-samples", type=_whole_batches, default=768, help="frames an epoch (default: %(default)s)")
    cifar, coco = (functools.partial(_whole_batches, batch=RECIPES[name].batch) for name in ("cifar", "ssd"))
    add("--cifar-samples", type=cifar, default=204_800, help="32x32 images an epoch (default: %(default)s)")
    add("--coco-samples", type=coco, default=1024, help="COCO images an epoch (default: %(default)s)")
    add("--rounds", type=_positive, default=3, help="timed laps for each contender (default: %(default)s)")
    add("--seconds", type=float, default=2, help="the least length of a lap (default: %(default)s)")
    add(
        "--workers", type=_positive, help="for every loader (default: one a core; on crops, each peer's best)"
    )
    add(
        "--work", type=Path, default=Path.home() / ".cache/shardkit-benchmark", help="keeps the prepared data"
    )
    add("--keep-shards", action="store_true", help="reuse the shards that an earlier run wrote")
    add("--json", type=Path, metavar="FILE", help="also save the results")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _whole_batches(text: str, batch: int = BATCH) -> int:
    if _positive(text) % batch:
        raise argparse.ArgumentTypeError(f"must be a multiple of the batch size, {batch}")
    return int(text)


def _machine(run: Run) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    names = {package.name.lower() for package in importlib.metadata.distributions()}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": run.cores,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in sorted(filter(_PACKAGES.fullmatch, names))},
    }


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    photos = find_jpegs(args.photos)
    frames = find_jpegs(args.frames, FRAME_SIZE) if args.frames else []
    absent = [name for name, peer in PEERS.items() if not peer.installed]
    no_data = (set() if frames else _NEED_FRAMES) | (set() if args.coco else _NEED_COCO)
    asked = [name for word in args.only or () for name in _GROUPS.get(word, [word])]
    names = list(dict.fromkeys(asked)) or [name for name in _SECTIONS if name not in no_data]
    if not photos:
        parser.error(f"there are no JPEGs under {args.photos}")
    if not frames and (args.frames or _NEED_FRAMES.intersection(names)):
        parser.error("frames, tiles and boxes need FRAMES, a folder that holds JPEGs of 1080x1920")
    if (args.coco or _NEED_COCO.intersection(names)) and not (
        args.coco and args.coco[0].is_file() and args.coco[1].is_dir()
    ):
        parser.error(
            "masks and ssd need --coco JSON IMAGES: a file of COCO instances, and its images' folder"
        )
    if wanted := set(absent).intersection(args.peers or ()):
        parser.error(f"not installed: {', '.join(sorted(wanted))}. See tools/bench/install_peers.sh")
    if args.peers is None:
        args.peers = [name for name in PEERS if name not in absent]
        if absent:
            print(f"Not installed, so left out: {', '.join(absent)}.", file=sys.stderr)

    run = Run(
        photos=photos,
        frames=frames,
        coco=args.coco,
        work=args.work.resolve(),
        peers=args.peers,
        photo_samples=args.samples,
        frame_samples=args.frame_samples,
        cifar_samples=args.cifar_samples,
        coco_samples=args.coco_samples,
        keep_shards=args.keep_shards,
        rounds=args.rounds,
        seconds=args.seconds,
        workers=args.workers,
    )
    results: dict[str, Any] = {"machine": _machine(run), "sections": {}}
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()), end="\n\n")
    for name in names:
        start = time.monotonic()
        try:
            section = results["sections"][name] = asdict(_SECTIONS[name](run))
        except ContenderError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            continue
        print(f"  {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        print(report.table(name, section), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.summary(results["sections"]))
    failed = any("failed" in row for each in results["sections"].values() for row in each["rows"].values())
    return int(failed or len(results["sections"]) < len(names))


if __name__ == "__main__":
    sys.exit(main())
