"""Check the native steps for Arm on an x86 machine: that their loops vectorise, and that their bytes are x86's.

python -m tools.arm

It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
NATIVE = HERE.parents[1] / "shardkit/native"
SOURCES = [path for path in sorted(NATIVE.glob("steps/*.c")) if path.stem not in ("bindings", "parse")]
SOURCES.append(NATIVE / "pixels/gather.c")
FLAGS = ["-O3", "-fwrapv", "-ffp-contract=off", "-fno-trapping-math"]  # those of Python and of setup.py
BUILDS = {  # the compiler, the emulator, and the bytes in a vector
    "x86, AVX2": (["gcc"], [], 32),
    "x86, portable": (["gcc", "-DHAVE_AVX2=0"], [], None),
    "Arm": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"], 16),
}


def main():
    if missing := [
        name for name in ("gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64") if not shutil.which(name)
    ]:
        return f"{', '.join(missing)} not found. {__doc__.splitlines()[-1]}"
    loops, arm_loops = _marked("/* vectorised */"), _marked("/* vectorised on Arm */")
    faults, wanted = [], None
    with tempfile.TemporaryDirectory() as scratch:
        for name, (compiler, emulator, width) in BUILDS.items():
            program = Path(scratch, "digests")
            command = [
                *compiler,
                *FLAGS,
                "-fopt-info-vec",
                HERE / "digests.c",
                *SOURCES,
                "-lm",
                "-o",
                program,
            ]
            built = subprocess.run(command, capture_output=True, text=True)
            if built.returncode:
                return built.stderr
            if width:
                done = "\n".join(line for line in built.stderr.splitlines() if f"using {width} byte" in line)
                marked = loops + arm_loops if name == "Arm" else loops
                faults += [f"{name}: {loop} is not vectorised" for loop in marked if loop not in done]
            digests = subprocess.check_output([*emulator, program], text=True).splitlines()
            wanted = wanted or digests
            faults += [f"{name}: {a}, not {b}" for a, b in zip(digests, wanted, strict=True) if a != b]
    print(
        "\n".join(faults)
        or f"{len(loops + arm_loops)} loops vectorise, and {len(wanted)} steps give the same bytes."
    )
    return 1 if faults else 0


def _marked(mark):
    return [
        f"{path}:{number}:"
        for path in SOURCES
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if mark in line
    ]


if __name__ == "__main__":
    sys.exit(main())
