"""Starts a worker process, and holds the loop that it runs.

It is a fresh interpreter that imports only what its `WorkerSpec` needs, never the user's script. So no `__main__`
guard is needed, CUDA is never forked, and with no steps of the user's it starts in a fraction of a second.
"""

import contextlib
import ctypes
import functools
import gc
import json
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from typing import Any

import cloudpickle

from shardkit.images.settings import load_plugins
from shardkit.loader.workers.decode import BatchDecoder
from shardkit.loader.workers.limits import explained
from shardkit.loader.workers.messages import TASK_ROW, BatchFailure, Job, Result, Slot, Task
from shardkit.loader.workers.shared_memory import Bytes, Mapping
from shardkit.storage.urls import environment_without_secrets

_BOOT = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv.pop()); "
    "from shardkit.loader.workers.process import serve; serve(*rest)"
)
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Otherwise glibc returns each image's buffers to the system, and the next image faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_PR_SET_PDEATHSIG = 1
_FORK_WAIT_SECONDS = 30

# Popen waits until its child's end of a pipe is closed. A fork in another thread, such as a DataLoader's, would
# inherit that end and keep it open, so forks wait while a worker starts.
_starting = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=functools.partial(_starting.acquire, timeout=_FORK_WAIT_SECONDS),
        after_in_parent=_starting.release,
        after_in_child=_starting.release,
    )


def start_worker(
    read_buffer: int, batches: int, spec: tuple[int, int]
) -> tuple[subprocess.Popen[bytes], Any]:
    """Takes the arenas' descriptors and the pickled spec's offset and size. Call it from a thread that outlives it."""
    with contextlib.ExitStack() as stack, explained("start a worker process"):
        if _starting.acquire(timeout=_FORK_WAIT_SECONDS):
            stack.callback(_starting.release)
        ours, theirs = multiprocessing.connection.Pipe()
        stack.enter_context(theirs)
        try:
            return _spawn([theirs.fileno(), read_buffer, batches], spec), ours
        except BaseException:
            ours.close()
            raise


def _spawn(handles: list[int], spec: tuple[int, int]) -> subprocess.Popen[bytes]:
    # In a process group of its own, a worker leaves Ctrl-C to the training process.
    options: dict[str, Any] = {"pass_fds": handles, "process_group": 0}
    if sys.platform == "win32":
        import msvcrt

        handles[1:] = map(msvcrt.get_osfhandle, handles[1:])
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        options = {"startupinfo": inherited, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    arguments = json.dumps([[str(entry) for entry in sys.path], handles, spec])
    environment = environment_without_secrets() | _ENVIRONMENT
    command = [sys.executable, "-u", "-c", _BOOT, arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)


def serve(handles: list[int], spec: tuple[int, int]) -> None:
    if sys.platform == "linux":  # The end of the connection ends an idle worker; this ends a stuck one too.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform == "win32":
        import msvcrt

        connection = multiprocessing.connection.PipeConnection(handles[0])
        read_buffer, batches = (Mapping(msvcrt.open_osfhandle(handle, os.O_RDWR)) for handle in handles[1:])
    else:
        for descriptor in handles:
            os.set_inheritable(descriptor, False)
        connection = multiprocessing.connection.Connection(handles[0])
        read_buffer, batches = Mapping(handles[1]), Mapping(handles[2])
    decoder = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            task = Task(*pickle.loads(connection.recv_bytes()))
            try:
                if decoder is None:
                    decoder = BatchDecoder(pickle.loads(batches.array(*spec).data))
                    gc.freeze()  # Each full collection would otherwise walk all that torch's import made.
                if decoder.has_user_steps:  # They may open images themselves.
                    load_plugins()
                arena = read_buffer if task.job == Job.PORTION else batches
                result = run_task(decoder, read_buffer, arena.array(task.offset, task.size), task)
                reply = (cloudpickle if decoder.has_user_steps else pickle).dumps(result)
            except Exception:
                doing = "make or send a batch" if decoder else "load transform or sample_transform"
                message = f"A worker could not {doing}:\n\n{traceback.format_exc().rstrip()}"
                reply = pickle.dumps(Result(failure=BatchFailure(None, message)))
            connection.send_bytes(reply)


def run_task(decoder: BatchDecoder, read_buffer: Mapping, slot: Bytes, task: Task) -> Result:
    head = task.samples * TASK_ROW.size
    rows = slot[:head].view("<u8").reshape(task.samples, TASK_ROW.size // 8)
    reach = int((rows[:, 0] + rows[:, 1]).max(initial=0))
    memory = memoryview(read_buffer.covering(reach) if reach else b"")
    if task.job == Job.JOIN:
        return decoder.join(rows, memory, Slot(slot, head))
    return decoder.make(rows, task.epoch, memory, Slot(slot, head), task.job == Job.PORTION)
