"""Fuzz the host's checks and the kernels together, under AddressSanitizer and UBSan.

python -m tools.kernels.fuzz --seconds 600
python -m tools.kernels.fuzz --first 1234 --cases 1    # one case again
"""

import argparse
import faulthandler
import importlib.util
import itertools
import math
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import native
from shardkit.device.jpeg.cases import on_cpu
from shardkit.device.jpeg.launch import Call, calls
from shardkit.device.jpeg.pack import Photo, UncoveredError, join, pack_jpeg, pack_pixels
from shardkit.images.program import Op
from shardkit.images.run import TORCH_RESIZE, variants
from tools.fuzz.mutate import integer, mutate
from tools.kernels.build import COMPILER, HERE, launcher, serial_library
from tools.kernels.samples import random_jpeg, random_pixels, random_program

Launch = Callable[[Iterable[Call]], None]
_FLAGS = ("-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
_FLOATS = (0.0, -1.0, 1e-30, 0.5, 33.0, 31999.0, 1e9, -1e9, 1e300, math.inf, math.nan)
_LARGEST_RUN = 8 << 20  # of scratch memory. A larger case would take the time of a thousand others.
_LONGEST_CASE = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="run for this long")
    parser.add_argument("--cases", type=int, default=2000, help="without --seconds")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.scratch:
        return _fuzz(args)
    # The cases run in a child, which can load the sanitizer first, and whose crash can be given its number.
    with tempfile.TemporaryDirectory(prefix="shardkit-fuzz-") as scratch:
        command = [sys.executable, "-m", "tools.kernels.fuzz", *sys.argv[1:], "--scratch", scratch]
        status = subprocess.run(command, env=os.environ | _build(Path(scratch))).returncode
        if status and (case := Path(scratch, "case")).exists():
            print(f"FAILED. To repeat it: --seed {args.seed} --first {case.read_text()} --cases 1")
    return 1 if status else 0


def _build(scratch: Path) -> dict[str, str]:
    """Returns the variables that a Python needs in order to load the builds."""
    serial_library(*_FLAGS)
    root = Path(native.__file__).parent
    shared = ("jpeg/header", "jpeg/huffman", "jpeg/seek", "steps/parse", "steps/parameters")
    sources = [HERE / "packer.c", *(root / f"{name}.c" for name in shared), *root.glob("pack/*.c")]
    options = [
        "-shared",
        "-fPIC",
        "-ffp-contract=off",
        "-DHAVE_AVX2=0",
        f"-I{root}",
        f"-I{sysconfig.get_path('include')}",
    ]
    subprocess.run(
        [os.environ.get("CC", "cc"), *_FLAGS, "-O0", *options, *sources, "-o", scratch / "packer.so"],
        check=True,
    )
    # Without libstdc++ loaded first, the runtime cannot intercept the exceptions that NumPy's C++ throws.
    names = ("libasan.so", "libstdc++.so.6")
    runtimes = [
        subprocess.check_output([COMPILER, f"-print-file-name={x}"], text=True).strip() for x in names
    ]
    return {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}


def _fuzz(args: argparse.Namespace) -> int:
    spec: Any = importlib.util.spec_from_file_location("packer", args.scratch / "packer.so")
    spec.loader.exec_module(packer := importlib.util.module_from_spec(spec))
    for name in ("pack_jpeg", "pack_pixels", "join_photos"):
        setattr(native, name, getattr(packer, name))
    variants[TORCH_RESIZE] = False  # The kernels are compared with the C here, and torch is slow to load.
    launch, outcomes = launcher(serial_library(*_FLAGS)), Counter[str]()
    stop = time.monotonic() + (args.seconds or 0)
    for case in itertools.count(args.first):
        if time.monotonic() > stop if args.seconds else case == args.first + args.cases:
            break
        (args.scratch / "case").write_text(str(case))
        faulthandler.dump_traceback_later(_LONGEST_CASE, exit=True)
        rng = Random(f"{args.seed} {case}")
        try:
            outcomes[rng.choice((_damaged_file, _damaged_file, _damaged_program))(rng, launch)] += 1
        except UncoveredError as error:
            outcomes[f"refused: {error}"] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:9,} {outcome}")
    return 0


def _damaged_file(rng: Random, launch: Launch) -> str:
    jpeg = random_jpeg(rng)
    seek, size, scan = (
        native.build_index(jpeg, rng.choice((0, 1, 2, 5))),
        native.jpeg_size(jpeg),
        jpeg.find(b"\xff\xda"),
    )
    for _ in range(rng.choice((1, 1, 2))):
        match rng.randrange(5):
            case 0:
                seek = mutate(rng, seek, stop=rng.choice((None, 17)), resize=rng.random() < 0.2)
            case 1:
                jpeg = mutate(rng, jpeg, stop=scan + 14, resize=rng.random() < 0.2)
            case 2:  # The frame header decides every size.
                frame = max(jpeg.find(b"\xff\xc0"), 0)
                jpeg = mutate(rng, jpeg, start=frame + 4, stop=frame + 19, resize=False)
            case 3:
                jpeg = mutate(rng, jpeg, start=scan + 10, resize=rng.random() < 0.2)
            case 4:
                at = rng.randint(min(scan + 14, len(jpeg)), len(jpeg))
                jpeg = (
                    jpeg[:at]
                    + rng.choice((rng.randbytes(len(jpeg)), b"\xff\0" * at, b"\xff" * at))[: len(jpeg) - at]
                )
    seek = seek[:1] + len(jpeg).to_bytes(4) + seek[5:]  # Otherwise any change of length is refused at once.
    programs = [random_program(rng, *size)[:2] for _ in range(rng.choice((1, 1, 3)))]
    # Unlike bytes, an array has nothing after its end that would hide a read there.
    exact: Any = [np.frombuffer(data, np.uint8).copy() for data in (jpeg, seek)]
    _run(rng, launch, pack_jpeg(*exact, programs), len(programs))
    return "ran a damaged file"


def _damaged_program(rng: Random, launch: Launch) -> str:
    pixels = random_pixels(rng, rng.choice((1, 3, 3)))
    ops: list[Any] = list(random_program(rng, *pixels.shape))
    at = rng.randrange(len(ops))
    ops[at] = _disturbed(rng, ops[at])
    results = _run(rng, launch, pack_pixels(pixels, [tuple(ops)]), 1)
    # After damage to a move, the sizes that the program states are no longer the ones that it has.
    if results and all(type(op) is tuple for op in ops[at:]) and ops[at][0] is not Op.TRANSPOSE:
        assert np.array_equal(results[0][0], on_cpu(pixels, tuple(ops))), (
            "the result differs from the CPU path's"
        )
    return "ran a damaged program"


def _disturbed(rng: Random, value: Any) -> Any:
    if isinstance(value, tuple):
        items = [_disturbed(rng, item) for item in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    if isinstance(value, Op | bool | str) or rng.random() < 0.7:
        return value
    if isinstance(value, bytes):
        return mutate(rng, value)
    return (
        rng.choice(_FLOATS)
        if isinstance(value, float)
        else rng.choice((integer(rng, value, odds=1), value + 1))
    )


def _run(rng: Random, launch: Launch, photo: Photo, views: int) -> list[NDArray[np.uint8]]:
    """One photo alone fills each buffer, so a stray access is likely to leave it. One that stays inside the scratch
    memory shows if the result depends on what that held before."""
    taken: list[NDArray[np.uint8]] = []
    plan = join(
        [[(photo, i)] for i in range(views)], lambda size: taken.append(np.empty(size, np.uint8)) or taken[0]
    )
    runs = []
    for filler in rng.sample(range(256), 2) if plan.scratch <= _LARGEST_RUN else ():
        scratch, outs = (
            np.full(plan.scratch, filler, np.uint8),
            [np.full(x, filler, np.uint8) for x in plan.shapes],
        )
        launch(
            calls(
                plan, taken[0].ctypes.data, scratch.ctypes.data, [(x.ctypes.data, 0, 1, False) for x in outs]
            )
        )
        runs.append(outs)
    assert not runs or all(map(np.array_equal, *runs)), "the result depends on memory that was never written"
    return runs[0] if runs else []


if __name__ == "__main__":
    sys.exit(main())
