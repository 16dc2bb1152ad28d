"""What a selection costs: a subset's bytes, a sampler, balanced classes, a column, and planning a very large epoch.

python -m tools.bench.choosing PHOTOS
"""

import argparse
import io
import os
import shutil
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from torch.utils.data import RandomSampler, Subset

import shardkit as sk
from shardkit.loader.order.batching import Batching
from shardkit.loader.order.selection import Selection
from shardkit.storage.local import LocalFolder
from tools.bench.datasets import find_jpegs
from tools.bench.loader import IMAGES_A_BLOCK, timed_epochs, train_loader
from tools.servers import s3_server
from tools.servers.fault_proxy import FaultProxy

_LATENCY = 0.03
_RATIO = 100


def bytes_read(shards: Path) -> None:
    """Bytes read for each image served, over enough epochs that reading ahead hardly counts."""
    data, read_into, read = sk.Dataset(shards), LocalFolder.read_into, []
    tenth = np.random.default_rng(0).permutation(len(data))[: len(data) // 10]
    lengths = np.concatenate([np.fromfile(x, "<u8")[1::3] for x in sorted(shards.glob("shard-*.index"))])

    def counted(folder: LocalFolder, name: str, offset: int, out: memoryview) -> None:
        read.append(len(out))
        read_into(folder, name, offset, out)

    cases = {
        "A random tenth": (Subset(data, tenth), {"shuffle": True}, lengths[tenth].sum()),
        "A random sampler": (data, {"sampler": RandomSampler(data)}, lengths.sum()),
    }
    for title, (source, options, own) in cases.items():
        read.clear()
        with (
            mock.patch.object(LocalFolder, "read_into", counted),
            sk.WebLoader(source, 32, fields=("label",), num_workers=0, **options) as loader,
        ):
            epochs = sum(bool(list(loader)) for _ in range(20))
        print(f"{title} reads {sum(read) / epochs / own:.2f}x its own bytes (aim: 1.5x or less).")


def against_plain(place: Any, title: str, aim: int, rounds: int, **choice: Any) -> None:
    plain, chosen = [], []
    for _ in range(rounds):
        for options, rates in ({}, plain), (choice, chosen):
            with train_loader(place, **options) as loader:
                rates.append(timed_epochs(loader, 1)[0])
    usual, rate = map(statistics.median, (plain, chosen))
    print(f"{title}: {rate:,.0f} images a second against {usual:,.0f}, {rate / usual:.0%} (aim: {aim}%).")


def balanced_remotely(shards: Path, scratch: Path, rounds: int) -> None:
    with s3_server.serve(str(scratch)) as server, FaultProxy(server.endpoint, latency=_LATENCY) as proxy:
        server.client().create_bucket(Bucket="benchmark")
        url = server.upload(shards, "s3://benchmark/shards")
        with mock.patch.dict(os.environ, s3_server.environment(proxy.endpoint)):
            name = "MinIO" if server.is_minio else "moto (there is no minio on the PATH)"
            title = f"Balanced, from {name} with {_LATENCY * 1000:.0f} ms added"
            against_plain(url, title, 70, rounds, weights="balanced")


def column(dest: Path, samples: int) -> None:
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    sk.write(({"image": image.getvalue(), "label": n % 1000} for n in range(samples)), dest, workers=0)
    start = time.perf_counter()
    labels = sk.Dataset(dest).column("label")
    print(
        f"column('label') of {len(labels):,}: {time.perf_counter() - start:.2f} s (aim: 2 s for a million)."
    )
    shutil.rmtree(dest)


def planning(samples: int) -> None:
    """From the weights to a rank's first batch. The memory includes the loader's own copy of them."""
    rng, counts = np.random.default_rng(0), np.full(samples // IMAGES_A_BLOCK, IMAGES_A_BLOCK)
    weights = rng.random(int(counts.sum()))
    rare = (weights < 1 / (_RATIO + 1)).view(np.uint8)
    cases: dict[str, Callable[[], Selection]] = {
        "random weights": lambda: Selection(counts, weights=weights.copy()),
        f"classes of {_RATIO} to 1": lambda: Selection(counts, None, 1 / np.bincount(rare), rare.copy()),
    }
    for name, select in cases.items():
        tracemalloc.start()
        start, selection = time.perf_counter(), select()
        next(selection.rounds(0, 0).schedule(0, 0, Batching(1, 256, 128, False), 0, 0).batches)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"Planning {selection.size:,}, {name}: {seconds:.1f} s and {peak / 1e9:.2f} GB (aim: 20 s and 2 GB)."
        )
        del selection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, which are repeated")
    parser.add_argument("--images", type=int, default=10_100)
    parser.add_argument("--column", type=int, default=1_000_000, help="the samples to read a column of")
    parser.add_argument("--plan", type=int, default=100_000_000, help="the samples to plan an epoch of")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    photos = find_jpegs(args.photos)
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder, "shards")
        rows = (
            {
                "image": str(photos[n % len(photos)]),
                "label": int(n % (_RATIO + 1) == 0),
                "filename": f"{n}.jpg",
            }
            for n in range(args.images)
        )
        sk.write(rows, shards)
        bytes_read(shards)
        against_plain(
            shards, "A random sampler, local", 85, args.rounds, sampler=RandomSampler(range(args.images))
        )
        against_plain(shards, "Balanced, local", 90, args.rounds, weights="balanced")
        (scratch := Path(folder, "s3")).mkdir()
        balanced_remotely(shards, scratch, args.rounds)
        column(Path(folder, "tiny"), args.column)
    planning(args.plan)


if __name__ == "__main__":
    main()
