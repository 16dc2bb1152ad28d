"""The kernels have no race and make no stray access, whatever the input."""

import subprocess
import sys
from random import Random

import numpy as np
import pytest

from shardkit import native
from shardkit.device.jpeg import cases
from shardkit.device.jpeg.pack import pack_jpeg
from shardkit.images.jpeg import decode_jpeg, encode_jpeg
from shardkit.images.view import View
from tests.device.jpeg.batches import joined
from tools.kernels.build import HERE
from tools.kernels.samples import random_program
from tools.kernels.threads import SANITIZERS, run_on_threads, threaded_program

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are set up for Linux"),
    pytest.mark.usefixtures("compiler"),
]


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_on_real_threads(sanitizer):
    _, rows, wanted = map(list, zip(*cases.built_in()))
    # This has enough entries in its index for several blocks to decode it.
    jpeg = encode_jpeg(np.random.default_rng(0).integers(0, 256, (150, 170, 3), np.uint8), 100)
    programs = [random_program(Random(seed), 150, 170) for seed in range(40)]
    programs = [ops for ops in programs if not any(isinstance(op, View) and op.as_torch for op in ops)]
    photo = pack_jpeg(jpeg, native.build_index(jpeg, 1), programs)
    rows += [(photo, view) for view in range(len(programs))]
    wanted += [cases.on_cpu(decode_jpeg(jpeg), ops) for ops in programs]
    plan, buffer = joined([[row] for row in rows])
    assert plan.launches[0][1] > 7
    planar = sanitizer == "thread"
    for ours, pixels in zip(
        run_on_threads(threaded_program(sanitizer), plan, buffer.numpy(), planar), wanted
    ):
        assert np.array_equal(ours, (pixels.transpose(2, 0, 1) if planar else pixels).ravel())


def test_the_fuzzer_finds_nothing():
    command = [sys.executable, "-m", "tools.kernels.fuzz", "--cases", "600"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(
        x in done.stdout for x in ("ran a damaged file", "ran a damaged program", "refused: a damaged seek")
    )
