"""Finds which steps look at the pixels before any batch has been made, for `print(loader)`.

It transforms a few samples in a forked child, so the steps' counters, caches and generators stay as they are here, and
one that hangs or crashes does no harm.
"""

import contextlib
import multiprocessing.connection
import os
import signal
import sys
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardkit.images.codecs import MODES
from shardkit.images.jpeg import build_index, encode_jpeg
from shardkit.images.render import Renderer
from shardkit.images.source import JpegSource, Source
from shardkit.loader.report import look_costs
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.shards.catalog import Catalog
from shardkit.transforms import crops
from shardkit.transforms.annotations import Annotations
from shardkit.transforms.prefix import Plan
from shardkit.transforms.run import UserSteps

_IMAGES, _SECONDS = 8, 10
_USUAL_SIZE = (375, 500)


def preview_looks(catalog: Catalog, plan: Plan, spec: WorkerSpec) -> dict[str, dict[str, float]] | None:
    """As `Report.looks`, for made-up images of the dataset's commonest size. None if that cannot be found out."""
    if sys.platform != "linux":
        return None
    size = next((tuple(common[:2]) for part in catalog.parts for common in part.images.common), _USUAL_SIZE)
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError):
        ours, theirs = map(stack.enter_context, multiprocessing.connection.Pipe(duplex=False))
        with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads.
            child = os.fork()
        if not child:
            try:
                for output in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), output)
                torch.set_num_threads(1)
                theirs.send(_looks(plan, spec, size))
            finally:
                os._exit(0)
        stack.callback(os.waitpid, child, 0)
        stack.callback(os.kill, child, signal.SIGKILL)
        theirs.close()
        return ours.recv() if ours.poll(_SECONDS) else None
    return None


def _looks(plan: Plan, spec: WorkerSpec, size: Any) -> dict[str, dict[str, float]]:
    random, (channels, dtype) = np.random.default_rng(0), MODES[spec.mode]
    pixels = random.integers(64, 192, (*size, channels), np.uint8)
    renderer = Renderer(spec.mode, draft=spec.draft, seconds=defaultdict(float))
    jpeg, steps = encode_jpeg(pixels, 75), UserSteps(plan, None, Annotations({}))
    seek = build_index(jpeg)
    with steps.batch():
        for seed in range(_IMAGES):
            source = (
                JpegSource(jpeg, seek, size, renderer) if dtype is np.uint8 else Source(pixels.astype(dtype))
            )
            moves = crops.fold(
                plan.decoder,
                size[0],
                size[1],
                random.random(sum(step.draws for step in plan.decoder)).tolist(),
            )
            steps.record({"image": source.program(moves)}, 0, seed)
    return look_costs(steps.account.looks, _IMAGES)
