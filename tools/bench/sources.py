"""Time and peak memory of reading large annotations: COCO of train2017's size, and a million-row table.

    python -m tools.bench.sources [--scale 0.1] [--only coco|table] [--json]

The data are generated, in a temporary folder. Each is read at full size and at a tenth of it, each time in a
new process. What is measured is all that `shardkit write` does before it opens the first image: listing the
folder, detecting the format, and reading and checking every annotation. So the image files are empty.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COCO_IMAGES, COCO_OBJECTS, TABLE_ROWS = 118_000, 860_000, 1_000_000
HEIGHT, WIDTH = 480, 640


def make_images(folder: Path, count: int) -> list[str]:
    folder.mkdir(parents=True)
    names = [f"{number:012d}.jpg" for number in range(count)]
    for number, name in enumerate(names):  # links are quicker to make than files, up to a limit for each
        if number % 1000:
            os.link(f"{folder}/{names[number - number % 1000]}", f"{folder}/{name}")
        else:
            (folder / name).touch()
    return names


def make_shapes(rng: np.random.Generator) -> list[str]:
    """Objects as JSON without their ids: polygons of about 24 points, and one crowd in a hundred."""
    shapes = []
    for number in range(1000):
        points = rng.uniform(0, (WIDTH, HEIGHT), (rng.integers(6, 43), 2)).round(2)
        low, size = points.min(axis=0), np.ptp(points, axis=0).round(2)
        crowd = number % 100 == 0
        cuts = np.sort(rng.choice(HEIGHT * WIDTH, 600, replace=False))
        runs = {"counts": np.diff(cuts, prepend=0, append=HEIGHT * WIDTH).tolist(), "size": [HEIGHT, WIDTH]}
        shape = {
            "segmentation": runs if crowd else [points.ravel().tolist()],
            "area": float(size.prod()),
            "iscrowd": int(crowd),
            "bbox": [*low.tolist(), *size.tolist()],
            "category_id": int(rng.integers(1, 81)),
        }
        shapes.append(json.dumps(shape)[:-1])
    return shapes


def make_coco(root: Path, scale: float) -> tuple[Path, int]:
    rng = np.random.default_rng(0)
    names = make_images(root / "train2017", round(COCO_IMAGES * scale))
    images = [
        {"license": 1, "file_name": name, "height": HEIGHT, "width": WIDTH, "id": number}
        | {"date_captured": "2013-11-14 16:28:13", "coco_url": f"http://example.org/train2017/{name}"}
        for number, name in enumerate(names)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    shapes = make_shapes(rng)
    path = root / "instances_train2017.json"
    with path.open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for number, image in enumerate(rng.integers(len(names), size=round(COCO_OBJECTS * scale)).tolist()):
            file.write(
                f'{"," if number else ""}{shapes[number % 1000]}, "image_id": {image}, "id": {number}}}'
            )
        file.write(f'], "categories": {json.dumps(categories)}}}')
    return path, len(names)


def make_table(root: Path, scale: float) -> tuple[Path, int]:
    names = make_images(root / "images", round(TABLE_ROWS * scale))
    extents = np.random.default_rng(0).uniform(0, 100, len(names)).tolist()
    path = root / "train.csv"
    with path.open("w") as file:
        file.write("filename,extent,label,plot,fold\n")
        for number, (name, extent) in enumerate(zip(names, extents)):
            file.write(f"{name},{extent:.3f},class {number % 1000},{number % 5000:05d},{number % 5}\n")
    return path, len(names)


def measure(root: str) -> None:
    from shardkit.sources.open import open_source
    from shardkit.sources.options import SourceOptions

    wall, cpu = time.perf_counter(), time.process_time()
    source = open_source(root, SourceOptions(), Path(root), "")
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    samples = sum(map(len, source.splits.values()))
    print(json.dumps({"samples": samples, "seconds": wall, "cpu_seconds": cpu, "peak_gb": peak / 1e9}))


def run(name: str, scale: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path, expected = {"coco": make_coco, "table": make_table}[name](Path(folder), scale)
        result = json.loads(
            subprocess.check_output([sys.executable, "-m", "tools.bench.sources", "--measure", folder])
        )
        if result["samples"] != expected:
            sys.exit(f"{name}: read {result['samples']:,} samples of {expected:,}")
        return {"source": name, "file_mb": path.stat().st_size / 1e6, **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="a share of the full size (default: 1)")
    parser.add_argument("--only", choices=("coco", "table"))
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    results = []
    for name in [args.only] if args.only else ["coco", "table"]:
        tenth, full = run(name, args.scale / 10), run(name, args.scale)
        results += [tenth, full | {"cpu_against_a_tenth": full["cpu_seconds"] / tenth["cpu_seconds"]}]
    if args.json:
        return print(json.dumps(results))
    print(
        f"{'source':8}{'samples':>11}{'file MB':>9}{'seconds':>9}{'CPU s':>8}{'peak GB':>9}{'CPU ratio':>11}"
    )
    for row in results:
        ratio = f"{row['cpu_against_a_tenth']:.1f}" if "cpu_against_a_tenth" in row else ""
        print(
            f"{row['source']:8}{row['samples']:11,}{row['file_mb']:9.0f}{row['seconds']:9.1f}"
            f"{row['cpu_seconds']:8.1f}{row['peak_gb']:9.2f}{ratio:>11}"
        )


if __name__ == "__main__":
    main()
