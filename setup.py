"""Declares the C extension; everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "shardkit.native._native",
            sorted(glob("shardkit/native/**/*.c", recursive=True)),
            depends=glob("shardkit/native/**/*.h", recursive=True),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # A fused multiply-add would round the resize weights differently from torch.
            # GCC vectorises no choice between floats while it must keep their traps.
            extra_compile_args=[]
            if sys.platform == "win32"
            else ["-O3", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"],
            optional=True,  # With no compiler the install goes on, and every image is decoded whole.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
