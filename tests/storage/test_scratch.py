"""A write that a signal stops leaves no temporary copy, and still ends by that signal."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardkit.storage.scratch import scratch_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no such signals")
START = """
import faulthandler, os, resource, shutil, signal, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for name in ("TERM", "HUP", "QUIT"):
    signal.signal(getattr(signal, "SIG" + name), signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
from shardkit.storage.scratch import scratch_folder
"""


def run(tmp_path, code):
    """The script's exit status and its output. It must leave nothing in its temporary folder."""
    (tmp_path / "temp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    done = subprocess.run(
        [sys.executable, "-uc", START + code], env=environment, capture_output=True, text=True
    )
    assert not list((tmp_path / "temp").iterdir())
    return done.returncode, done.stdout.split()


@pytest.mark.parametrize("moment", ["reading", "packing"])
def test_a_stopped_write_leaves_nothing(tmp_path, dest, moment):
    code = f"""
import numpy as np, shardkit as sk
from shardkit.writer.destination import Destination
def stop(*args):
    print(len(os.listdir(os.environ["TMPDIR"])))
    os.kill(os.getpid(), signal.SIGTERM)
    raise OSError  # A thread that is not the main one must not go on writing.
def rows():
    yield from [{{"image": np.zeros((8, 8, 3), np.uint8)}}] * 9
    if {moment == "reading"}:
        stop()
Destination.check_still_ours = stop
sk.write(rows(), {str(dest)!r})"""
    assert run(tmp_path, code) == (-signal.SIGTERM, ["1"])
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "ABRT"])
@pytest.mark.parametrize(
    "first", ["signal.raise_signal(number)", "pass"], ids=["twice", "during the removal"]
)
def test_no_signal_keeps_the_folder(tmp_path, name, first):
    code = f"""
number, remove = signal.SIG{name}, shutil.rmtree
shutil.rmtree = lambda *args, **options: signal.raise_signal(number) or remove(*args, **options)
with scratch_folder("a") as folder:
    (folder / "copy").touch()
    {first}
print("went on")"""
    assert run(tmp_path, code) == (-getattr(signal, f"SIG{name}"), [])


def test_a_block_that_hangs_while_it_unwinds_does_not_outlive_the_signal(tmp_path):
    code = """
import time, shardkit.storage.scratch
shardkit.storage.scratch.UNWIND_SECONDS = 0.1
with scratch_folder("a") as folder:
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        print(folder.exists())
        time.sleep(1000)"""
    assert run(tmp_path, code) == (-signal.SIGTERM, ["False"])


@pytest.mark.skipif(sys.platform != "linux", reason="handlers in C are seen only on Linux")
def test_the_programs_own_handlers_and_its_children_are_left_alone(tmp_path):
    code = """
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *details: print("handled"))
faulthandler.register(signal.SIGUSR2)
with scratch_folder("a") as folder:
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.raise_signal(number)
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.wait()[1]), folder.exists())
print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)"""
    assert run(tmp_path, code) == (0, ["handled", "-15", "True", "True"])


def test_another_thread_gets_a_folder_too():
    def use():
        with scratch_folder("shardkit-") as folder:
            return folder, folder.exists()

    with ThreadPoolExecutor(1) as pool:
        folder, existed = pool.submit(use).result()
    assert existed and not folder.exists()
