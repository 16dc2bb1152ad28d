"""obstore's errors have only their text, so each reading of it is held to the error that obstore gives."""

import tomllib
from datetime import timedelta
from pathlib import Path

import obstore
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store
from packaging.requirements import Requirement

from shardkit.storage.remote import failures
from shardkit.storage.remote.aws import CredentialsError
from tools.servers.fault_proxy import FaultProxy
from tools.servers.s3_server import KEY, SECRET, free_port
from tools.servers.web_server import WebServer, ranged


def diagnosed(endpoint, credentials=None):
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "expires_at": None}
    store = S3Store(
        "bucket",
        config={"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "region": "us-east-1"},
        client_options={"allow_http": True, "read_timeout": timedelta(seconds=1)},
        retry_config={"max_retries": 0},
        credential_provider=credentials or (lambda: keys),
    )
    with pytest.raises((BaseError, OSError)) as caught:
        obstore.get(store, "a", options={"range": (2, 900)}).bytes()
    return failures.diagnose(caught.value)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with WebServer(lambda request: ranged(request, bytes(1000))) as running:
        yield running


def test_the_version_that_these_tests_run_is_the_one_that_the_package_asks_for():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (wanted,) = (Requirement(x).specifier for x in project["optional-dependencies"]["s3"] if "obstore" in x)
    major, minor = map(int, obstore.__version__.split(".")[:2])
    assert [f"{major}.{minor + step}" in wanted for step in (-1, 0, 1)] == [False, True, False]


@pytest.mark.parametrize(
    ("status", "code", "traits"),
    [
        (400, "", "stray"),
        (400, "RequestTimeout", "transient"),
        (400, "ExpiredToken", "stray expired"),
        (400, "AuthorizationHeaderMalformed", "stray misdirected"),
        (301, "", "misdirected"),
        (401, "", ""),
        (403, "AccessDenied", "stray"),
        (404, "", "stray missing"),
        (404, "NoSuchKey", "stray missing"),
        (404, "NoSuchBucket", "stray"),
        (409, "ConditionalRequestConflict", "transient"),
        *[(status, "", "") for status in (412, 416, 501)],
        *[(status, "", "transient") for status in (408, 429, 500, 502, 503, 504)],
    ],
)
def test_an_answer_is_read(server, status, code, traits):
    server.respond = lambda request: (status, {}, f"<Error><Code>{code}</Code></Error>".encode())
    failure = diagnosed(server.endpoint)
    assert (failure.status, failure.code) == (status, code)
    names = ("stray", "transient", "missing", "expired", "misdirected")
    assert [name for name in names if getattr(failure, name)] == traits.split()


@pytest.mark.parametrize("fault", ["reset", "short", "hang", "stall"])
def test_a_fault_of_the_connection_is_read(server, fault):
    with FaultProxy(server.endpoint) as proxy:
        proxy.fail(fault)
        assert diagnosed(proxy.endpoint) == (
            failures.BROKEN if fault in ("reset", "short") else failures.STALLED
        )


def test_the_other_faults_are_read(server):
    def no_credentials():
        raise CredentialsError("There are none.")

    assert diagnosed(f"http://127.0.0.1:{free_port()}") == failures.REFUSED
    assert diagnosed(server.endpoint.replace("http", "https")) == failures.NO_TLS
    assert diagnosed(server.endpoint, credentials=no_credentials) == failures.UNRENEWED
    server.respond = lambda request: (200, {}, bytes(1000))
    assert "range requests" in diagnosed(server.endpoint).cause
    server.respond = lambda request: (200, {"Transfer-Encoding": "chunked"}, bytes(1000))
    assert "no Content-Length" in diagnosed(server.endpoint).cause


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("7", 7), ("0.5", 0.5), ("Mon, 01 Jan 2024 00:01:00 GMT", 60), ("Sun, 31 Dec 2023 00:00:00 GMT", 0)]
    + [(text, 0) for text in ("", "soon", "-1", "nan", "inf", "²")],
)
def test_retry_after_is_a_number_or_a_date_on_the_servers_clock(text, seconds):
    assert failures.retry_after({"retry-after": text, "date": "Mon, 01 Jan 2024 00:00:00 GMT"}) == seconds
