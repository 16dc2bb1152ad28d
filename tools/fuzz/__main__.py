"""Feed damaged input to shardkit's own parsers. A case is a function of the seed, the target and its number.

python -m tools.fuzz --seconds 600 --sanitize    # the C under AddressSanitizer and UBSan
python -m tools.fuzz --target splice --first 1234 --cases 1    # one case again
"""

import argparse
import importlib.util
import itertools
import os
import random
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NATIVE = "shardkit.native._native"


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tools.fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="run for this long, shared evenly between the targets")
    parser.add_argument("--cases", type=int, default=300, help="for each target, without --seconds")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--target", action="append", help="only this one; may be repeated")
    parser.add_argument("--images", type=Path, help="a folder of JPEGs to mutate, beside generated ones")
    parser.add_argument(
        "--sanitize", action="store_true", help="build the C with sanitizers, and run on that"
    )
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.scratch:
        return fuzz(args)
    # The cases run in a child, so that a crash can still be given its number.
    with tempfile.TemporaryDirectory(prefix="shardkit-fuzz-") as scratch:
        environment = os.environ | {"XDG_CACHE_HOME": scratch}
        if args.sanitize:
            environment |= build_sanitized(Path(scratch))
        command = [sys.executable, "-m", "tools.fuzz", *sys.argv[1:], "--scratch", scratch]
        status = subprocess.run(command, env=environment).returncode
        if status and (case := Path(scratch, "case")).exists():
            print(f"FAILED. To repeat it: --seed {args.seed} {case.read_text().strip()} --cases 1")
        return 1 if status else 0


def build_sanitized(scratch):
    """Returns the variables that a Python needs in order to load the build."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = "-shared -fPIC -O1 -g -ffp-contract=off -fno-omit-frame-pointer -fno-sanitize-recover=all"
    flags += " -fsanitize=address,undefined,float-cast-overflow -DPy_LIMITED_API=0x030B0000"
    sources = sorted((ROOT / "shardkit/native").rglob("*.c"))
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run([*compiler, *flags.split(), include, *sources, "-o", scratch / "native.so"], check=True)
    # Without libstdc++ loaded first, the runtime cannot intercept the exceptions that NumPy's C++ throws.
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=2048",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",
    }


def fuzz(args):
    if (built := args.scratch / "native.so").exists():
        sys.modules[NATIVE] = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location(NATIVE, built)
        )
        sys.modules[NATIVE].__spec__.loader.exec_module(sys.modules[NATIVE])
    from tools.fuzz import decode, formats, gather, native, steps  # only now, to get the sanitized build

    warnings.simplefilter("ignore")
    targets = native.targets(args.images) | steps.targets() | gather.targets() | formats.targets(args.scratch)
    targets |= decode.targets()
    if unknown := set(args.target or ()) - set(targets):
        sys.exit(f"There is no target {', '.join(unknown)}. There are: {', '.join(targets)}.")
    chosen = args.target or list(targets)
    with open(args.scratch / "case", "wb", buffering=0) as current:
        for name in chosen:
            outcomes, stop = Counter(), time.monotonic() + (args.seconds or 0) / len(chosen)
            for case in itertools.count(args.first):
                if time.monotonic() > stop if args.seconds else case == args.first + args.cases:
                    break
                current.seek(0)
                current.write(f"--target {name} --first {case}".ljust(60).encode())
                try:
                    outcomes[targets[name](random.Random(f"{args.seed} {name} {case}"))] += 1
                except Exception:
                    traceback.print_exc()
                    return 1
            print(f"{name:12} {outcomes[True]:9,} accepted {outcomes[False]:9,} refused", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
