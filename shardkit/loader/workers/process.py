"""The loop that a worker runs. Unless it was forked, it imports only what its `WorkerSpec` needs."""

import contextlib
import gc
import pickle
import sys
import traceback
from typing import Any

import cloudpickle

from shardkit.images.settings import load_plugins
from shardkit.loader.workers.decode import BatchDecoder
from shardkit.loader.workers.messages import TASK_ROW, BatchFailure, Job, Result, Slot, Task
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.processes.shared_memory import Bytes, Mapping


def serve(connection: Any, read_buffer: int, batches: int, spec: WorkerSpec | int) -> None:
    """The numbers are descriptors: of the two arenas, and of a file with the pickled spec."""
    reads, made = Mapping(read_buffer), Mapping(batches)
    with contextlib.suppress(EOFError, OSError):
        decoder = _started(spec, *pickle.loads(connection.recv_bytes()))
        while True:
            task = Task(*pickle.loads(connection.recv_bytes()))
            if isinstance(decoder, Result):
                connection.send_bytes(pickle.dumps(decoder))
                continue
            try:
                if decoder.has_user_steps:  # They may open images themselves.
                    load_plugins()
                slot = (reads if task.job == Job.PORTION else made).array(task.offset, task.size)
                result = run_task(decoder, reads, slot, task)
                if task.job != Job.PORTION:  # The coordinator passes it on unread, and so needs no torch.
                    result.batch = _pickled(result.batch)
            except Exception:
                result = _failure("make or send a batch")
            with contextlib.suppress(AttributeError, OSError, ValueError):  # A worker's end flushes nothing.
                sys.stdout.flush()
            connection.send_bytes(pickle.dumps(result))


def _started(spec: WorkerSpec | int, number: int, workers: int, seed: int) -> BatchDecoder | Result:
    """A decoder, or the answer to every task."""
    doing = "load your transform and functions"
    try:
        loaded: WorkerSpec = pickle.loads(Mapping(spec).covering(1)) if isinstance(spec, int) else spec
        decoder = BatchDecoder(loaded)
        if loaded.init:
            doing = "run worker_init_fn"
            loaded.init.run(number, workers, seed)
    except Exception:
        return _failure(doing)
    gc.freeze()  # Each full collection would otherwise walk all that torch's import made.
    return decoder


def _failure(doing: str) -> Result:
    return Result(
        failure=BatchFailure(None, f"A worker could not {doing}:\n\n{traceback.format_exc().rstrip()}")
    )


def _pickled(batch: Any) -> bytes:
    """cloudpickle alone would give the script a copy of a class of its own."""
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    return bytes(cloudpickle.dumps(batch))


def run_task(decoder: BatchDecoder, read_buffer: Mapping, slot: Bytes, task: Task) -> Result:
    head = task.samples * TASK_ROW.size
    rows = slot[:head].view("<u8").reshape(task.samples, TASK_ROW.size // 8)
    reach = int((rows[:, 0] + rows[:, 1]).max(initial=0))
    memory = memoryview(read_buffer.covering(reach) if reach else b"")
    if task.job == Job.JOIN:
        return decoder.join(rows, task, memory, Slot(slot, head))
    return decoder.make(rows, task, memory, Slot(slot, head))
