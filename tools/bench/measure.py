"""Times contenders in turn, each in a process tree of its own that is frozen between its laps.

A tree runs only while its clock does, so work that it prefetches is paid for on that clock, and what is
queued when one lap stops is exactly what is queued when the next starts.
"""

import contextlib
import json
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from tools.bench.workloads import Job

Row = dict[str, Any]
Counters = Callable[[], dict[str, float]]

_PATIENCE = 600  # seconds, after which a contender is taken to hang
_RECIPE_PATIENCE = 120  # Its laps are a few batches, however large the dataset.
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_HUB_OFFLINE": "1",
}


class ContenderError(Exception):
    """A contender died, hung, or gave the wrong number or shape of images."""


class Contender:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.laps: list[dict[str, float]] = []
        self.memory = 0
        self.first_batch: float | None = None
        self._tree: list[psutil.Process] = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115, as `close` closes it
        self._process = psutil.Popen(
            [sys.executable, "-m", "tools.bench.contender", json.dumps(asdict(self.job))],
            cwd=Path(__file__).parents[2],
            env=inherited | _OFFLINE | self.job.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            process_group=0,  # If this process is killed, the kernel hangs up on the frozen group.
        )

    def wait_until_ready(self) -> None:
        self._answer()

    def close(self) -> None:
        if self._log.closed:
            return
        self._find_tree()
        self._signal(signal.SIGCONT)
        self._process.stdin.close()
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(5)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        self._log.close()

    def warm_up(self) -> None:
        """The shortest lap, off the clock, which is where memory can be watched at no cost to the timings."""
        self.first_batch = self._run(0, watch=self._note_memory)["first_batch"]
        self._note_memory()

    def lap(self, seconds: float, counters: Counters) -> None:
        self._find_tree()
        before = {**counters(), "cpu": self._cpu(), "seconds": time.perf_counter()}
        epochs = self._run(seconds)["epochs"]
        after = {"seconds": time.perf_counter(), "cpu": self._cpu(), **counters()}
        self.laps.append({"epochs": epochs, **{key: after[key] - before[key] for key in before}})
        self._note_memory()

    def row(self) -> Row:
        """The medians over the laps. Extra counters are given for one epoch."""
        row: Row = {"peer": self.job.peer, "workers": self.job.workers, "samples": self.job.samples}
        if self.first_batch:
            row |= {"memory_mb": self.memory / 1e6, "first_batch": self.first_batch}
        if self.laps:
            each = {k: statistics.median(lap[k] / lap["epochs"] for lap in self.laps) for k in self.laps[0]}
            del each["epochs"]
            row["rate"] = self.job.samples / each.pop("seconds")
            row["cpu_us"] = 1e6 * each.pop("cpu") / self.job.samples
            row["rates"] = [self.job.samples * lap["epochs"] / lap["seconds"] for lap in self.laps]
            row |= each
        return row

    def _run(self, seconds: float, watch: Callable[[], None] | None = None) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # It has died, which `_answer` reports.
            self._process.stdin.write(f"{seconds}\n".encode())
        self._signal(signal.SIGCONT)
        answer = self._answer(watch)
        self._signal(signal.SIGSTOP)  # at once, for those already known: the search takes milliseconds
        self._find_tree()
        self._signal(signal.SIGSTOP)
        return answer

    def _answer(self, watch: Callable[[], None] | None = None) -> dict[str, Any]:
        deadline = time.monotonic() + (_RECIPE_PATIENCE if self.job.task == "recipe" else _PATIENCE)
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([self._process.stdout], [], [], 0.5)[0]:
                if line := self._process.stdout.readline():
                    return json.loads(line)
                break
            if watch:
                watch()
        self._log.seek(0)
        raise ContenderError(f"{self.job.peer} did not finish `{self.job.task}`:\n{self._log.read()[-3000:]}")

    def _find_tree(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._tree = [self._process, *self._process.children(recursive=True)]

    def _signal(self, number: int) -> None:
        for process in self._tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _cpu(self) -> float:
        seconds = 0.0
        for process in self._tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])  # its own, and that of children that have ended
        return seconds

    def _note_memory(self) -> None:
        """PSS without file pages, which would charge loaders that map their data for the page cache."""
        self._find_tree()
        total = 0
        for process in self._tree:
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(int(s.split()[1]) for s in lines if s.startswith(("Pss_Anon", "Pss_Shmem")))
        self.memory = max(self.memory, total * 1024)


def failure(peer: str, error: ContenderError) -> Row:
    """The row of a contender that failed. The whole message goes to stderr."""
    print(error, file=sys.stderr)
    raised = re.findall(r"^[\w.]*(?:Error|Exception): .*", str(error), re.MULTILINE)
    return {"peer": peer, "failed": raised[-1] if raised else "it died or hung"}


def race(
    jobs: dict[str, Job],
    rounds: int,
    seconds: float = 0,
    *,
    warm: bool = True,
    keep_going: bool = False,
    before_lap: Callable[[Job], None] = lambda job: None,
    counters: Counters = dict,
) -> dict[str, Row]:
    """Gives each job a warm-up, then one lap a round of at least `seconds`.

    With `keep_going`, a contender that fails gets a row that says so, and the others race on.
    """
    rows: dict[str, Row] = {}

    def each(stage: str, step: Callable[[Contender], None]) -> None:
        for name, contender in contenders.items():
            if name in rows:
                continue
            if stage:
                print(f"  {contender.job.task}, {contender.job.workload}, {stage}: {name}", file=sys.stderr)
            try:
                step(contender)
            except ContenderError as error:
                if not keep_going:
                    raise
                contender.close()
                rows[name] = failure(contender.job.peer, error)

    def lap(contender: Contender) -> None:
        before_lap(contender.job)
        contender.lap(seconds, counters)

    with contextlib.ExitStack() as stack:
        # They import torch side by side, and no clock starts until all have.
        contenders = {name: stack.enter_context(contextlib.closing(Contender(jobs[name]))) for name in jobs}
        each("", Contender.wait_until_ready)
        if warm:
            each("warm-up", Contender.warm_up)
        for number in range(rounds):
            each(f"lap {number + 1}", lap)
        return {name: rows.get(name) or contender.row() for name, contender in contenders.items()}
