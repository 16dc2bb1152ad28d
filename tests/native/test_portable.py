import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from shardkit import native

# MSVC's default mode is C99 without `restrict` and without arrays whose length is a variable.
LIKE_MSVC = ["-std=c99", "-pedantic-errors", "-Werror=vla", "-Drestrict=@", "-DHAVE_AVX2=0"]


def compiles(*sources):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("it needs Linux and a compiler")
    command = ["cc", "-fsyntax-only", *LIKE_MSVC, "-isystem", sysconfig.get_path("include"), *sources]
    return subprocess.run(command).returncode == 0


def test_the_c_keeps_to_what_msvc_takes_by_default():
    assert compiles(*Path(native.__file__).parent.rglob("*.c"))


@pytest.mark.parametrize(
    ("code", "taken"),
    [
        ("void f(int *__restrict p) { *p = 0; }", True),
        ("void f(int *restrict p) { *p = 0; }", False),
        ("int f(int n) { int a[n]; return a[0] = 0; }", False),
        ("void *f(void *p) { return p + 1; }", False),
    ],
)
def test_the_check_refuses_what_msvc_refuses(tmp_path, code, taken):
    (tmp_path / "one.c").write_text(code + "\n")
    assert compiles(tmp_path / "one.c") is taken
