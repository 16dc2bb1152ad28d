"""An S3 server, a bucket and a fault proxy, all on loopback."""

import os
import shutil
import uuid
from types import SimpleNamespace

import pytest

from shardkit.storage import cancel
from shardkit.storage.remote import retry
from tools.servers import s3_server as servers
from tools.servers.fault_proxy import FaultProxy


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if os.environ.get("SHARDKIT_REQUIRE_ALL") and not shutil.which("minio"):
        pytest.fail("a real MinIO is required, and there is no `minio` on PATH")
    folder = tmp_path_factory.mktemp("s3")
    with servers.serve(folder) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The s3:// URL of an empty bucket. The environment points at its server."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in servers.environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    name = f"bucket{uuid.uuid4().hex[:12]}"
    s3_server.client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    """A FaultProxy in front of the server. The environment points at it."""
    with FaultProxy(s3_server.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def short_clock(monkeypatch):
    monkeypatch.setattr(retry, "STALL_SECONDS", 1.0)
    monkeypatch.setattr(retry, "LONGEST_PAUSE", 0.1)
    monkeypatch.setattr(retry, "UNREACHABLE_SECONDS", 0.1)
    monkeypatch.setattr(retry, "STRAY_SECONDS", 0.2)


@pytest.fixture
def clock(monkeypatch):
    """The retries' clock, whose `now` moves only when they sleep, which takes no time."""
    made = SimpleNamespace(now=0.0, monotonic=lambda: made.now)
    monkeypatch.setattr(retry, "time", made)
    monkeypatch.setattr(cancel, "sleep", lambda seconds: setattr(made, "now", made.now + seconds))
    return made


@pytest.fixture(autouse=True, scope="session")
def index_cache(tmp_path_factory):
    """Keeps the indexes of foreign tars out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
