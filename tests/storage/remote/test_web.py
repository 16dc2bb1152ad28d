"""What ordinary web servers do."""

import functools
import gzip
import http.server
import pickle
import random
import shutil
import ssl
import subprocess
import threading
import traceback

import pytest

import shardkit as sk
from shardkit.errors import DamageError, OptionError
from shardkit.storage import open_folder
from shardkit.storage.folder import ReplacedError, TruncatedError
from tests.shards.tars import everything, labelled, open_catalog, pack, write
from tools.servers.fault_proxy import FaultProxy
from tools.servers.s3_server import free_port
from tools.servers.web_server import WebServer, files, ranged

DATA = random.Random(0).randbytes(2 << 20)
pytestmark = pytest.mark.usefixtures("short_clock")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a").write_bytes(DATA)
    with WebServer(files(tmp_path)) as running:
        yield running


def read(url, offset, length, name="a"):
    open_folder(url).read_into(name, offset, out := memoryview(bytearray(length)))
    return bytes(out)


def chunked(request, data):
    status, headers, body = ranged(request, data)
    return status, headers | {"Transfer-Encoding": "chunked"}, body


def whole_where_it_can(request, data):
    status, headers, body = ranged(request, data)
    return (200, {"ETag": headers["ETag"]}, body) if len(body) == len(data) else (status, headers, body)


def gzipped_unless_ranged(request, data):
    if "range" in request.headers:
        return ranged(request, data)
    return 200, {"Content-Encoding": "gzip"}, gzip.compress(data)


def no_size_told(request, data):
    status, headers, body = ranged(request, data)
    return status, {name: value.replace(f"/{len(data)}", "/*") for name, value in headers.items()}, body


@pytest.mark.parametrize(
    "habit",
    [chunked, whole_where_it_can, gzipped_unless_ranged, no_size_told, functools.partial(ranged, most=5000)],
)
def test_a_servers_habits_change_nothing(server, tmp_path, habit):
    def respond(request):
        path = tmp_path / request.path[1:]
        return habit(request, path.read_bytes()) if path.is_file() else (404, {}, b"")

    write(tmp_path / "shards")
    pack(tmp_path / "a.tar", labelled(range(5)))
    server.respond = respond
    for name in ("shards", "a.tar"):
        assert everything(open_catalog(f"{server.endpoint}/{name}")) == everything(
            open_catalog(tmp_path / name)
        )
    for offset in (0, 20_000):
        with pytest.raises(TruncatedError, match="it has 20,480 bytes"):
            read(server.endpoint, offset, 30_000, "a.tar")


@pytest.mark.parametrize("path", ["refs%2Fpr%2F1/a.tar", "o/set%2Fa.tar", "my%20set/%C3%A9%2B%25.tar"])
def test_escapes_in_a_path_are_sent_as_they_were_given(server, tmp_path, path):
    data = pack(tmp_path / "a.tar", labelled(range(5))).read_bytes()
    server.respond = lambda request: ranged(request, data) if request.path == f"/{path}" else (404, {}, b"")
    dataset = sk.Dataset(f"{server.endpoint}/{path}")
    assert dataset[4]["filename"] == pickle.loads(pickle.dumps(dataset))[4]["filename"] == "4.jpg"


def test_pythons_own_server_which_has_no_ranges_gives_whole_files_and_a_true_error(server, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as plain:
        threading.Thread(target=plain.serve_forever, args=(0.02,), daemon=True).start()
        folder = open_folder(url := f"http://127.0.0.1:{plain.server_port}")
        assert folder.stat("a").size == len(DATA)
        assert folder.read("a") == read(url, 0, len(DATA)) == DATA
        for offset in (0, 5):
            with pytest.raises(sk.ShardkitError, match="does not answer range requests"):
                read(url, offset, 100)
        plain.shutdown()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((206, {"Content-Range": "bytes 0-9/99"}, bytes(10)), "range requests"),
        ((206, {}, bytes(10)), "range requests"),
        ((206, {"Content-Range": "bytes 5-14/99"}, bytes(20)), "range requests"),
        ((206, {"Content-Range": "bytes 5-14/99", "Content-Encoding": "gzip"}, bytes(10)), "compresses"),
        ((204, {}, b""), "answered 204"),
        ((302, {"Location": "/a?hidden"}, b""), "redirects without end"),
        ((302, {"Location": "file:///hidden"}, b""), "not a valid web URL"),
        ((401, {}, b"hidden"), "denied.*headers"),
    ],
)
def test_an_answer_that_cannot_be_used_gives_its_true_cause(server, answer, message):
    server.respond = lambda request: answer
    with pytest.raises(sk.ShardkitError, match=message) as caught:
        read(server.endpoint, 5, 10)
    assert not isinstance(caught.value, DamageError)
    assert "hidden" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fault", ["503", "reset", "short", "stall", "hang"])
def test_a_fault_is_retried(server, fault):
    with FaultProxy(server.endpoint) as proxy:
        left = proxy.fail(fault, None, fault)
        assert read(proxy.endpoint, 7, len(DATA) - 7) == DATA[7:]
        assert open_folder(proxy.endpoint).read("a") == DATA
        assert not left
        if fault == "short":
            assert int(proxy.requests[1].headers["range"][6:].split("-")[0]) >= 512 << 10


def test_one_connection_serves_request_after_request(server, monkeypatch):
    accept, accepted = server.get_request, []
    monkeypatch.setattr(server, "get_request", lambda: accepted.append(1) or accept())
    folder = open_folder(server.endpoint)
    for _ in range(2):
        assert folder.stat("a").size == len(folder.read("a")) and read(server.endpoint, 5, 10) == DATA[5:15]
        with pytest.raises(DamageError):
            folder.stat("absent")
    assert len(accepted) == 1


def test_a_file_replaced_between_two_halves_of_a_read_is_an_error(server):
    server.respond = lambda request: ranged(request, DATA[len(server.requests) :], most=100)
    with pytest.raises(ReplacedError):
        read(server.endpoint, 0, 200)


def test_a_signed_url_reaches_the_coordinator_and_no_pickle(server, tmp_path):
    write(tmp_path / "shards")
    with sk.WebLoader(f"{server.endpoint}/shards?signature=hidden", 8, num_workers=1) as loader:
        server.requests.clear()
        assert len(list(loader)) == 5 and b"hidden" not in pickle.dumps(loader)
    assert server.requests and all("signature=hidden" in request.path for request in server.requests)


@pytest.mark.parametrize("workers", [0, 1])
def test_headers_go_to_their_own_host_alone_and_into_no_pickle(server, tmp_path, workers):
    write(tmp_path / "shards")
    options = {"headers": {"authorization": "Bearer hidden", "X-Api-Key": "hidden\n"}}
    with WebServer(lambda request: (302, {"Location": server.endpoint + request.path}, b"")) as gate:
        with sk.WebLoader(
            f"{gate.endpoint}/shards", 8, num_workers=workers, storage_options=options
        ) as loader:
            assert len(list(loader)) == 5
            assert b"hidden" not in pickle.dumps([loader, open_folder(gate.endpoint, options)])
        sent = {(request.headers["authorization"], request.headers["x-api-key"]) for request in gate.requests}
    assert sent == {("Bearer hidden", "hidden")}
    assert "hidden" not in str(server.requests)


@pytest.mark.parametrize(
    "headers", ["hidden", {"A": "hidden\nB: 1"}, {"A b": "hidden"}, {"A": 1}, {"range": "hidden"}]
)
def test_headers_that_cannot_be_sent_are_refused(server, headers):
    with pytest.raises(OptionError, match="header") as caught:
        open_folder(server.endpoint, {"headers": headers})
    assert "hidden" not in str(caught.value)


def test_the_environments_proxy_is_used(server, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(sk.ShardkitError, match="connection was refused"):
        read(url, 5, 10)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.endpoint.replace("//", "//me:hidden@"))
    assert read(url, 5, 10) == DATA[5:15]
    assert server.requests[0].path == f"{url}/a"
    assert server.requests[0].headers["proxy-authorization"] == "Basic bWU6aGlkZGVu"


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl to make a certificate")
def test_tls_is_checked(server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with WebServer(files(tmp_path), context) as secure:
        with pytest.raises(sk.ShardkitError, match=r"not trusted.*SSL_CERT_FILE"):
            read(secure.endpoint, 5, 10)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert read(secure.endpoint, 5, 10) == DATA[5:15]
    with pytest.raises(sk.ShardkitError, match="does not speak TLS"):
        read(server.endpoint.replace("http", "https"), 5, 10)
