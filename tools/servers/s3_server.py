"""An S3 server on loopback for tests and benchmarks: MinIO where it is installed, else moto's."""

import contextlib
import functools
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

KEY, SECRET = "loopback-key", "loopback-secret-0123456789"


@dataclass(frozen=True)
class Server:
    endpoint: str
    is_minio: bool  # moto checks no signature

    @functools.cache  # noqa: B019
    def client(self):
        import boto3

        return boto3.Session(KEY, SECRET, region_name="us-east-1").client("s3", endpoint_url=self.endpoint)

    def upload(self, folder, url):
        """Copy a local folder to s3://bucket/prefix. The bucket must exist."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        client = self.client()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(folder).as_posix()}".lstrip("/")
                client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return url


def environment(endpoint):
    """The variables that point every AWS client at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve(folder):
    """Run a server that keeps its data and its log in `folder`."""
    folder, port, minio = Path(folder), free_port(), shutil.which("minio")
    (folder / "data").mkdir(parents=True, exist_ok=True)
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", folder / "certs", folder / "data"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _ready(port, "/minio/health/cluster" if minio else "/"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The S3 server did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.1)
        yield Server(f"http://127.0.0.1:{port}", bool(minio))
    finally:
        process.kill()
        process.wait()


def _ready(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except OSError:
            return False
