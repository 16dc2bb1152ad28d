"""The comparisons on local data. Each gives a title, rows by name, and the figures drawn from them."""

import os
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from tools.bench.datasets import with_boxes
from tools.bench.measure import ContenderError, Row, failure
from tools.bench.peers import PEERS
from tools.bench.recipes import RECIPES
from tools.bench.run import Run
from tools.bench.workloads import WORKLOADS, Job


@dataclass
class Section:
    title: str
    rows: dict[str, Row]
    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def against_peers(title: str, rows: dict[str, Row]) -> Section:
    """Adds each row's ratio to the fastest peer that finished."""
    finished = [row for row in rows.values() if "failed" not in row]
    rates = [row["rate"] for row in finished if row["peer"] != "shardkit"]
    if rates:
        for row in finished:
            row["ratio"] = row["rate"] / max(rates)
    return Section(title, rows)


def _compare(run: Run, title: str, makers: dict[str, tuple[str, Callable[[str], Job]]]) -> Section:
    """Races contenders, each given as a peer and what makes its job. One that fails leaves the rest to run."""
    jobs, rows = {}, {}
    for name, (peer, make) in makers.items():
        try:
            jobs[name] = make(peer)
        except ContenderError as error:
            rows[name] = failure(peer, error)
    rows |= run.race(jobs, keep_going=True)
    section = against_peers(title, {name: rows[name] for name in makers})
    for name, row in rows.items():
        if row["peer"] == "imagefolder" and "rate" in row and "rate" in rows["shardkit"]:
            section.figures[f"times {name}"] = rows["shardkit"]["rate"] / row["rate"]
    return section


def recipe(run: Run, name: str) -> Section:
    peers = {PEERS[peer].title_in(name): peer for peer in run.peers if name in PEERS[peer].recipes}
    make = partial(run.recipe_job, name=name)
    makers = {title: (peer, make) for title, peer in {"shardkit": "shardkit", **peers}.items()}
    section = _compare(run, RECIPES[name].title, makers)
    for title, peer in peers.items():
        if differs := PEERS[peer].recipes[name]:
            section.rows[title]["differs"] = differs
    return section


def loading(run: Run, workload: str) -> Section:
    peers = [peer for peer in run.peers if workload in PEERS[peer].workloads]
    ours = partial(run.job, workload=workload)
    makers = {"shardkit": ("shardkit", ours)}
    if workload == "frames":
        makers["shardkit, draft"] = ("shardkit", lambda peer: replace(ours(peer), options={"draft": True}))
    makers |= {PEERS[peer].title: (peer, partial(run.tuned, workload=workload)) for peer in peers}
    section = _compare(run, WORKLOADS[workload].title, makers)
    for peer in map(PEERS.__getitem__, peers):
        notes = [peer.note] if WORKLOADS[workload].raw else [peer.note, peer.jpeg_note]
        section.notes += [f"{peer.title} {note}." for note in notes if note]
    return section


def stats(run: Run) -> Section:
    ours = replace(run.job("shardkit", "train"), task="stats")
    jobs = {"shardkit": ours, "shardkit, plain folder": replace(ours, data=ours.source)}
    if "imagefolder" in run.peers:
        jobs["the usual loop"] = replace(ours, peer="imagefolder", workers=0)
    section = against_peers("mean and std at 224x224, start-up included", run.race(jobs, warm=False))
    fold = run.race({"fold": replace(ours, task="fold")})["fold"]["cpu_us"]
    section.figures["the fold's share of the CPU time, %"] = 100 * fold / section.rows["shardkit"]["cpu_us"]
    return section


def write(run: Run) -> Section:
    loads = run.job("shardkit", "train")
    ours = replace(loads, task="write", data=str(run.work / "written"))
    jobs = {"shardkit": ours}
    if "ffcv" in run.peers:
        jobs["FFCV"] = replace(ours, peer="ffcv")

    def clear(job: Job) -> None:
        for file in Path(job.data).glob("*"):
            file.unlink()
        os.sync()

    rows = run.race(jobs, seconds=0, warm=False, before_lap=clear)
    section = against_peers("class folders to each one's own format, start-up included", rows)
    section.figures["seek index over JPEG bytes, photos, %"] = _index_share(loads)
    if run.frames:
        section.figures["seek index over JPEG bytes, frames, %"] = _index_share(run.job("shardkit", "frames"))
    return section


def _index_share(job: Job) -> float:
    sizes = {".seek": 0, ".jpg": 0}
    for shard in Path(job.data).glob("*.tar"):
        with tarfile.open(shard) as tar:
            for member in tar:
                if (suffix := Path(member.name).suffix) in sizes:
                    sizes[suffix] += member.size
    return 100 * sizes[".seek"] / sizes[".jpg"]


def memory(run: Run) -> Section:
    jobs = [run.job("shardkit", "train", run.photo_samples * times) for times in (1, 2, 4)]
    named = {f"{job.samples:,} samples, {_megabytes(job):,.0f} MB": job for job in jobs}
    return Section("peak over one epoch of train, as the dataset grows", run.race(named, rounds=0))


def _megabytes(job: Job) -> float:
    return sum(file.stat().st_size for file in _files(job)) / 1e6


def _files(job: Job) -> list[Path]:
    return [path for path in Path(job.data).rglob("*") if path.is_file()]


def boxes(run: Run) -> Section:
    alone = run.job("shardkit", "frames")
    source = with_boxes(Path(alone.source))
    boxed = replace(alone, source=str(source), data=f"{source}-shardkit")
    run.write_shards(boxed, box_format="xyxy")
    boxed = replace(boxed, options={"fields": ("image", "boxes")})
    rows = run.race({"images alone": alone, "with boxes": boxed})
    share = 100 * rows["with boxes"]["rate"] / rows["images alone"]["rate"]
    return Section("frames, with twenty boxes each", rows, {"speed with boxes over without, %": share})


def cold(run: Run) -> Section:
    jobs = {"shardkit": run.job("shardkit", "train")}
    if "imagefolder" in run.peers:
        jobs["ImageFolder"] = run.tuned("imagefolder", "train")

    def evict(job: Job) -> None:
        for path in _files(job):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def disk() -> dict[str, float]:
        total = psutil.disk_io_counters()
        return {"reads": total.read_count, "read_mb": total.read_bytes / 1e6} if total else {}

    rows = run.race(jobs, seconds=0, before_lap=evict, counters=disk)
    section = against_peers("train, with the files dropped from the page cache before each epoch", rows)
    section.notes = [f"{name}'s files hold {_megabytes(job):,.0f} MB." for name, job in jobs.items()]
    return section
