"""One run's settings, and the jobs that follow from them, with their data made ready."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tools.bench.datasets import cached, repeat, repeat_coco, small_crops
from tools.bench.measure import Row, race
from tools.bench.peers import PEERS
from tools.bench.recipes import RECIPES
from tools.bench.workloads import WORKLOADS, Job

_TUNING_SAMPLES = 1536  # 24 batches, which most worker counts share equally


@dataclass
class Run:
    photos: list[Path]
    frames: list[Path]
    coco: list[Path]  # the instances file and the images' folder, or nothing
    work: Path
    peers: list[str]
    photo_samples: int
    frame_samples: int
    cifar_samples: int
    coco_samples: int
    keep_shards: bool
    rounds: int
    seconds: float
    workers: int | None
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    _written: set[str] = field(default_factory=set)

    def job(self, peer: str, workload: str, samples: int | None = None) -> Job:
        """A job that loads the workload with one worker a core."""
        work = WORKLOADS[workload]
        samples = samples or (self.frame_samples if work.frames else self.photo_samples)
        source = repeat(self.frames if work.frames else self.photos, samples, self.work)
        data = source.with_name(peer + "-raw" * work.raw)
        job = Job(peer, "load", workload, str(source), str(data), samples, self.workers or self.cores)
        return self._packed(job)

    def recipe_job(self, peer: str, name: str) -> Job:
        """A job that runs the recipe. Every contender gets the same number of workers."""
        data = RECIPES[name].data
        if data == "photos":
            return replace(self.job(peer, "train"), task="recipe", workload=name)
        if data == "cifar":
            samples, source = self.cifar_samples, small_crops(self.photos, self.cifar_samples, self.work)
        else:
            samples, source = self.coco_samples, repeat_coco(*self.coco, self.coco_samples, self.work)
        packed = str(source.with_name(peer))
        return self._packed(
            Job(peer, "recipe", name, str(source), packed, samples, self.workers or self.cores)
        )

    def _packed(self, job: Job) -> Job:
        if job.peer == "shardkit":
            self.write_shards(job)
        elif PEERS[job.peer].packs:
            cached(Path(job.data), lambda folder: self._write(job))
        else:
            job = replace(job, data=job.source)
        return job

    def write_shards(self, job: Job, **options: Any) -> None:
        """Once a run, so that they are what today's code writes, unless those of an earlier run may serve."""
        again = not self.keep_shards and job.data not in self._written
        cached(Path(job.data), lambda folder: self._write(replace(job, options=options)), again=again)
        self._written.add(job.data)

    def tuned(self, peer: str, workload: str) -> Job:
        """The same job, with the number of workers that was fastest for this peer on `train`."""
        job = self.job(peer, workload)
        if self.workers or not PEERS[peer].has_workers:
            return job
        trial = self.job(peer, "train", min(_TUNING_SAMPLES, self.photo_samples))
        counts = {self.cores, (3 * self.cores + 1) // 2, 2 * self.cores}
        return replace(job, workers=self.best_workers(peer, trial, counts))

    def best_workers(self, name: str, job: Job, counts: set[int]) -> int:
        """Races the counts against each other, and keeps the answer for later runs."""
        path = self.work / "workers.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        key = f"{name}, {self.cores} cores, {job.samples} samples"
        if key not in known:
            rows = self.race({f"{name} with {n} workers": replace(job, workers=n) for n in sorted(counts)})
            known[key] = max(rows.values(), key=lambda row: row["rate"])["workers"]
            path.write_text(json.dumps(known, indent=1))
        return known[key]

    def race(self, jobs: dict[str, Job], **options: Any) -> dict[str, Row]:
        os.sync()  # Or the kernel writes the prepared data out on some contender's clock.
        return race(jobs, **{"rounds": self.rounds, "seconds": self.seconds, **options})

    def _write(self, job: Job) -> None:
        race({job.peer: replace(job, task="write", workers=self.cores)}, rounds=1, warm=False)
