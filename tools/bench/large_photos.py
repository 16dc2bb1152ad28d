"""The peak of shared memory while 16 workers crop photos of 3 MB: `python -m tools.bench.large_photos`."""

import io
import itertools
import os
import shutil
import tempfile
import threading
import time
import warnings
from typing import Any

import numpy as np
import psutil
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk

_COPIES = 200  # Hard links, so that a small folder makes a long epoch.


def _photo(side: int) -> bytes:
    noise, file = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", quality=90)
    return file.getvalue()


def _watch(loader: Any, done: threading.Event, seen: list[tuple[int, int]]) -> None:
    """Notes the bytes of shared memory, and the workers that have work."""
    maker = loader._prefetcher._maker
    files = maker._read_buffer.fileno(), loader._prefetcher._batches.descriptor
    workers = [psutil.Process(pid) for pid in maker._crew.workers]
    while not done.wait(0.05):
        held = sum(os.fstat(file).st_blocks * 512 for file in files)
        seen.append((held, sum(worker.status() == psutil.STATUS_RUNNING for worker in workers)))


def main() -> None:
    warnings.filterwarnings("ignore", ".*are copies of one dataset")
    photos, done = [_photo(side) for side in (1700, 1800, 1850, 1950)], threading.Event()
    seen: list[tuple[int, int]] = []
    with tempfile.TemporaryDirectory() as folder:
        sk.write(({"image": photo} for photo in photos * 8), f"{folder}/shards")
        data = [
            shutil.copytree(f"{folder}/shards", f"{folder}/{n}", copy_function=os.link)
            for n in range(_COPIES)
        ]
        crop = v2.RandomResizedCrop(224, (0.08, 0.2))
        with sk.WebLoader(data, 256, shuffle=True, num_workers=16, transform=crop) as loader:
            next(batches := iter(loader))  # Memory that was once used is kept, so its peak is not missed.
            (watcher := threading.Thread(target=_watch, args=(loader, done, seen))).start()
            for _ in itertools.islice(batches, 7):
                pass
            time.sleep(4)  # With the loop stopped, the loader reads as far ahead as it ever does.
            done.set()
            watcher.join()
    peak, busy = np.max(seen, 0)
    print(f"{peak / 1e9:.2f} GB at the peak (aim: under 2), with up to {busy} workers busy.")


if __name__ == "__main__":
    main()
