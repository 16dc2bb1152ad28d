"""The train workload from an S3 server on loopback, behind a proxy that delays each request."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tools.bench.peers import PEERS
from tools.bench.run import Run
from tools.bench.sections import Section, against_peers
from tools.bench.workloads import Job
from tools.servers import s3_server
from tools.servers.fault_proxy import FaultProxy

_LATENCY = 0.03
_BUCKET = "benchmark"


def s3(run: Run) -> Section:
    local = run.job("shardkit", "train")
    with (
        tempfile.TemporaryDirectory(dir=run.work) as scratch,
        s3_server.serve(scratch) as server,
        FaultProxy(server.endpoint, latency=_LATENCY) as proxy,
    ):
        server.client().create_bucket(Bucket=_BUCKET)
        slow = replace(server, endpoint=proxy.endpoint)

        def served(job: Job) -> Job:
            url = server.upload(job.data, f"s3://{_BUCKET}/{job.peer}")
            moved = replace(job, data=url, environment=s3_server.environment(slow.endpoint))
            if job.peer == "webdataset":  # It has no S3 client, and reads http with curl.
                keys = sorted(f"{job.peer}/{tar.name}" for tar in Path(job.data).iterdir())
                sign = slow.client().generate_presigned_url
                return replace(moved, data=[sign("get_object", {"Bucket": _BUCKET, "Key": k}) for k in keys])
            if job.peer == "litdata":
                return replace(moved, options={"cache_dir": f"{scratch}/litdata"})
            return moved

        def traffic() -> dict[str, float]:
            requests = list(proxy.requests)
            return {"reads": len(requests), "read_mb": sum(request.sent for request in requests) / 1e6}

        jobs = {"shardkit, local": local, "shardkit": served(local)}
        for peer in (name for name in ("webdataset", "litdata") if name in run.peers):
            job = served(run.job(peer, "train"))
            counts = {run.cores, 2 * run.cores, 3 * run.cores}
            workers = run.workers or run.best_workers(f"{peer} on S3", job, counts)
            jobs[PEERS[peer].title] = replace(job, workers=workers)
        rows = run.race(jobs, counters=traffic)
        inline = run.race({"no workers": replace(jobs["shardkit"], workers=0)}, rounds=0)["no workers"]

    name = "MinIO" if server.is_minio else "moto's server (there is no minio on the PATH)"
    section = against_peers(f"train, from {name} with {_LATENCY * 1000:.0f} ms added to each request", rows)
    section.figures = {
        "images a CPU second over local, %": 100
        * rows["shardkit, local"]["cpu_us"]
        / rows["shardkit"]["cpu_us"],
        "seconds to the first batch, with no workers to start": inline["first_batch"],
    }
    return section
