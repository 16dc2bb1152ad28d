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
from tools.bench.measure import ContenderError
from tools.bench.peers import PEERS
from tools.bench.run import Run
from tools.bench.workloads import BATCH, FRAME_SIZE, WORKLOADS, find_jpegs

_SECTIONS: dict[str, Callable[[Run], sections.Section]] = {
    **{name: functools.partial(sections.loading, workload=name) for name in WORKLOADS},
    "stats": sections.stats,
    "write": sections.write,
    "memory": sections.memory,
    "boxes": sections.boxes,
    "cold": sections.cold,
    "s3": remote.s3,
}
_NEED_FRAMES = {"frames", "tiles", "boxes"}
_PACKAGES = re.compile(
    r"torch|torchvision|pillow|simplejpeg|webdataset|litdata|nvidia.dali.*|ffcv|turboloader"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="class folders of JPEGs")
    add(
        "frames", type=Path, metavar="FRAMES", nargs="?", help="a folder with 1080x1920 JPEGs somewhere in it"
    )
    add("--only", nargs="+", choices=_SECTIONS, metavar="NAME", help=f"some of: {', '.join(_SECTIONS)}")
    add("--peers", nargs="*", choices=PEERS, metavar="NAME", help=f"some or none of: {', '.join(PEERS)}")
    add("--samples", type=_whole_batches, default=4096, help="photos an epoch (default: %(default)s)")
    add("--frame-samples", type=_whole_batches, default=768, help="frames an epoch (default: %(default)s)")
    add("--rounds", type=_positive, default=3, help="timed laps for each contender (default: %(default)s)")
    add("--seconds", type=float, default=2, help="the least length of a lap (default: %(default)s)")
    add("--workers", type=_positive, help="for every loader (default: each peer's best, ours one a core)")
    add(
        "--work", type=Path, default=Path.home() / ".cache/shardkit-benchmark", help="keeps the prepared data"
    )
    add("--json", type=Path, metavar="FILE", help="also save the results")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _whole_batches(text: str) -> int:
    if _positive(text) % BATCH:
        raise argparse.ArgumentTypeError(f"must be a multiple of the batch size, {BATCH}")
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
    names = args.only or [name for name in _SECTIONS if frames or name not in _NEED_FRAMES]
    if not photos:
        parser.error(f"there are no JPEGs under {args.photos}")
    if not frames and (args.frames or _NEED_FRAMES.intersection(names)):
        parser.error("frames, tiles and boxes need FRAMES, a folder that holds JPEGs of 1080x1920")
    if wanted := set(absent).intersection(args.peers or ()):
        parser.error(f"not installed: {', '.join(sorted(wanted))}. See tools/bench/install_peers.sh")
    if args.peers is None:
        args.peers = [name for name in PEERS if name not in absent]
        if absent:
            print(f"Not installed, so left out: {', '.join(absent)}.", file=sys.stderr)

    run = Run(
        photos=photos,
        frames=frames,
        work=args.work.resolve(),
        peers=args.peers,
        photo_samples=args.samples,
        frame_samples=args.frame_samples,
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
    return int(any(name not in results["sections"] for name in names))


if __name__ == "__main__":
    sys.exit(main())
