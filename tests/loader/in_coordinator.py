"""A coordinator that first applies a test's patches. It is a fresh process, so this must not import torch."""

import json
import os
import time
from pathlib import Path

from shardkit.loader import tasks
from shardkit.loader.coordinator import serve as real_serve

VARIABLE = "SHARDKIT_TEST_PATCHES"


def serve(*arguments):
    for name, *values in json.loads(os.environ[VARIABLE]):
        globals()[name](setattr, *values)
    real_serve(*arguments)


def note(log, entry):
    with open(log, "a") as file:
        file.write(f"{json.dumps(entry)}\n")


def notes(log):
    return [json.loads(line) for line in Path(log).read_text().split("\n")[:-1]]


def constant(patch, module, name, value):
    patch(__import__(module, fromlist=[name]), name, value)


def record_batches(patch, log):
    start, collect = tasks.Stream.__init__, tasks.Stream.collect

    def started(*given, **options):
        note(log, "stream")
        start(*given, **options)

    def collected(stream, decoding):
        note(log, [decoding.request.epoch, decoding.portions])
        return collect(stream, decoding)

    patch(tasks.Stream, "__init__", started)
    patch(tasks.Stream, "collect", collected)


def portions(patch, size):
    constant(patch, "shardkit.loader.read_ahead", "PORTION_BYTES", size)
    patch(tasks.Sizes, "most_whole", lambda *_: 0)


def slow_storage(patch, word, seconds):
    from shardkit.shards.format.part import NativePart
    from shardkit.storage import cancel

    fetch = NativePart.fetch

    def slow(part, *arguments):
        cancel.sleep(seconds if word in part.name else 0)
        return fetch(part, *arguments)

    patch(NativePart, "fetch", slow)


def few_threads(patch, allowed):
    import threading

    start, left = threading.Thread.start, [1] * allowed

    def refusing(thread):
        if not left:
            raise RuntimeError("can't start new thread")
        left.pop()
        start(thread)

    patch(threading.Thread, "start", refusing)


def ending(patch, code):
    os._exit(code)


def stuck(patch):
    time.sleep(1000)
