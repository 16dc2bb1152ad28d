import json
import multiprocessing
import pickle
import random
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardkit.errors import DamageError, MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel, open_folder
from shardkit.storage.folder import ReplacedError
from shardkit.storage.remote import retry, upload
from tools.servers.s3_server import KEY, SECRET, free_port

DATA = random.Random(0).randbytes(3 << 20)


pytestmark = pytest.mark.usefixtures("short_clock")


@pytest.fixture
def stored(s3_server, bucket):
    s3_server.client().put_object(Bucket=bucket[5:], Key="set/a", Body=DATA)
    return f"{bucket}/set"


@pytest.fixture
def public(s3_server, bucket, stored):
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket[5:]}/*"}]}
    s3_server.client().put_bucket_policy(Bucket=bucket[5:], Policy=json.dumps(policy))
    return stored


def read(folder, name, offset, length):
    out = bytearray(length)
    folder.read_into(name, offset, memoryview(out))
    return out


@pytest.mark.parametrize("where", ["local", "file", "s3"])
def test_every_kind_of_folder_keeps_the_same_contract(where, tmp_path, request):
    root = {"local": str(tmp_path), "file": tmp_path.as_uri()}.get(where) or request.getfixturevalue("bucket")
    folder = open_folder(f"{root}/my set")
    assert list(folder.entries()) == []
    for name, data in [("a", DATA), ("é #1+.txt", b"odd"), ("sub/empty", b"")]:
        with folder.create(name) as file:
            file.write(data)
        assert folder.read(name) == data
        assert folder.stat(name).size == len(data)
    assert sorted(folder.entries()) == [folder.stat("a"), folder.stat("é #1+.txt")]
    assert {entry.name for entry in folder.entries(recursive=True)} == {"a", "é #1+.txt", "sub/empty"}
    assert folder.child("sub").read("empty") == b""
    assert read(folder, "a", 1000, 2_000_000) == DATA[1000:2_001_000]
    for offset in (len(DATA) - 5, len(DATA) + 5):
        with pytest.raises(DamageError, match="truncated: it has 3,145,728 bytes"):
            read(folder, "a", offset, 10)
    assert [folder.claim("job", b"1"), folder.claim("job", b"2"), folder.claim("job", b"1")] == [1, 0, 1]
    assert folder.read("job") == b"1"
    folder.remove("job")
    folder.remove("job")
    for call in (folder.read, folder.stat, lambda name: read(folder, name, 0, 1)):
        with pytest.raises(MissingFileError, match="my set/job does not exist"):
            call("job")


def test_listings_past_a_thousand_keys_are_paged(s3_server, bucket, proxy):
    client = s3_server.client()
    names = {f"{n:04d}" for n in range(1010)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: client.put_object(Bucket=bucket[5:], Key=f"many/{name}"), names))
    left = proxy.fail("503", "reset", when=lambda request: "continuation-token" in request.path)
    folder = open_folder(f"{bucket}/many")
    assert sorted(entry.name for entry in folder.entries()) == sorted(names)
    assert sorted(entry.name for entry in folder.entries(recursive=True)) == sorted(names)
    assert not left


@pytest.mark.parametrize("fault", ["503", "reset", "short", "stall", "hang", "lose"])
def test_a_fault_is_retried(stored, proxy, fault):
    folder = open_folder(stored)
    left = proxy.fail(fault, None, fault)
    assert read(folder, "a", 7, len(DATA) - 7) == DATA[7:]
    assert folder.read("a") == DATA
    assert not left


def test_a_broken_read_goes_on_from_where_it_broke(stored, proxy):
    proxy.fail("short")
    assert read(open_folder(stored), "a", 0, len(DATA)) == DATA
    assert int(proxy.requests[1].headers["range"][6:].split("-")[0]) >= 512 << 10


def test_a_file_replaced_between_two_halves_of_a_read_is_an_error(s3_server, bucket, stored, proxy):
    def fault(request):
        if len(proxy.requests) == 1:
            return "short"
        s3_server.client().put_object(Bucket=bucket[5:], Key="set/a", Body=DATA[::-1])

    proxy.fault = fault
    with pytest.raises(ReplacedError):
        read(open_folder(stored), "a", 0, len(DATA))


def test_a_minute_of_outage_is_survived_and_an_endless_one_is_not(stored, proxy, monkeypatch):
    folder, now = open_folder(stored), 0.0
    folder.stat("a")

    def sleep(seconds):
        nonlocal now
        now += seconds
        if now - seconds <= 60 < now:
            proxy.start()

    monkeypatch.setattr(retry, "LONGEST_PAUSE", 3.0)
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: now}))
    monkeypatch.setattr(cancel, "sleep", sleep)
    proxy.stop()
    assert folder.read("a") == DATA
    assert now > 60
    proxy.stop()
    with pytest.raises(ShardkitError, match=r"tried for 30\d s.*refused") as caught:
        folder.read("a")
    assert not isinstance(caught.value, DamageError)


def test_cancelling_ends_the_retries(stored, proxy):
    folder, stop = open_folder(stored), threading.Event()
    folder.stat("a")
    proxy.fault = lambda request: stop.set() or "503"
    with cancel.scope(stop), pytest.raises(cancel.CancelledError):
        folder.read("a")
    assert len(proxy.requests) == 2


def test_opening_says_what_is_wrong_and_shows_no_secret(s3_server, stored):
    cases = [
        ("s3://no-such-bucket/set", {}, "bucket does not exist"),
        (stored, {"endpoint": f"http://127.0.0.1:{free_port()}"}, "connection was refused"),
        (stored, {"endpoint": "127.0.0.1"}, "endpoint or region is not valid"),
        (stored, {"profile": "absent"}, "absent"),
        (stored, {"secret": SECRET}, "Use 'secret_access_key'"),
        (stored, {"colour": SECRET}, "colour"),
        (stored, {"request_payer": SECRET}, "Check the URL and storage_options"),
        (stored, {"retry_seconds": "long"}, "retry_seconds"),
        (f"s3://{KEY}:a/{SECRET}@bucket/set", {}, "no keys"),
        (f"ftp://{KEY}:a/{SECRET}@127.0.0.1/set", {}, "a URL starts with"),
        (Path(stored), {}, "two slashes"),
        (f"{stored}/../x", {}, "not a usable path"),
    ]
    if s3_server.is_minio:
        cases += [
            (stored, {"access_key_id": "other", "secret_access_key": SECRET}, "not know the access key"),
            (stored, {"access_key_id": KEY, "secret_access_key": SECRET + "x"}, "secret key is wrong"),
            (stored, {"anonymous": True}, "not public"),
            (stored, {"endpoint": s3_server.endpoint.replace("http", "https")}, "does not speak TLS"),
        ]
    for url, options, message in cases:
        with pytest.raises(ShardkitError, match=message) as caught:
            open_folder(url, options).stat("a")
        assert not isinstance(caught.value, DamageError)
        shown = "".join(traceback.format_exception(caught.value))
        assert SECRET not in shown
        assert KEY not in shown


def test_a_missing_extra_is_named(bucket, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardkit.storage.remote.folder", raising=False)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ShardkitError, match=r"shardkit\[s3\]"):
        open_folder(bucket)


def test_a_large_file_is_uploaded_as_it_is_written_and_through_faults(bucket, proxy, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(upload, "PARTS_IN_FLIGHT", 1)
    folder = open_folder(bucket)
    left = proxy.fail("reset", None, "503", "reset", "lose", when=lambda r: r.method in ("PUT", "POST"))
    with folder.create("big") as file:
        for _ in range(12):
            file.write(DATA)
        assert file.tell() == 12 * len(DATA)
        assert any("partNumber=2" in request.path for request in proxy.requests)
        assert list(folder.entries()) == []
    assert folder.read("big") == DATA * 12
    assert not left


@pytest.mark.parametrize("copies", [1, 7])
def test_a_write_that_fails_leaves_nothing(s3_server, bucket, copies):
    folder = open_folder(bucket)
    with pytest.raises(KeyError), folder.create("big") as file:
        file.write(DATA * copies)
        raise KeyError
    assert list(folder.entries()) == []
    assert not s3_server.client().list_multipart_uploads(Bucket=bucket[5:]).get("Uploads")


def test_a_refused_part_is_an_error(bucket, proxy):
    proxy.fault = lambda r: (403, {}, b"") if "partNumber" in r.path else None
    folder = open_folder(bucket)
    with pytest.raises(ShardkitError, match=r"Cannot write .*denied"), folder.create("big") as file:
        file.write(DATA * 4)
    assert list(folder.entries()) == []


def test_a_claim_survives_a_lost_answer_and_a_store_with_no_conditional_writes(bucket, proxy):
    folder = open_folder(bucket)
    left = proxy.fail("lose", when=lambda request: request.method == "PUT")
    assert folder.claim("job", b"mine") and not left
    proxy.fault = lambda request: (501, {}, b"") if "if-none-match" in request.headers else None
    assert [folder.claim("job", b"other"), folder.claim("new", b"other")] == [False, True]
    assert folder.read("job") == b"mine"


def test_anonymous_requests_are_unsigned(public, proxy):
    assert open_folder(public, {"anonymous": True}).read("a") == DATA
    assert "authorization" not in proxy.requests[0].headers


def test_a_web_server_is_read_with_its_login_and_query_kept_out_of_sight(public, proxy):
    seen = []
    proxy.fault = lambda request: seen.append(request) or (404, {}, b"")
    secret = open_folder(f"{proxy.endpoint.replace('//', '//me:hidden@')}/set?signature=hidden")
    with pytest.raises(MissingFileError) as caught:
        secret.stat("a")
    assert (seen[0].path, seen[0].headers["authorization"]) == (
        "/set/a?signature=hidden",
        "Basic bWU6aGlkZGVu",
    )
    assert "hidden" not in f"{caught.value} {pickle.dumps(secret)}"

    folder = open_folder(f"{proxy.endpoint}/{public[5:]}")
    proxy.fail((200, {}, DATA[:100]))
    with pytest.raises(ShardkitError, match="range requests"):
        read(folder, "a", 5, 100)
    assert read(folder, "a", 5, 100) == DATA[5:105]
    with pytest.raises(ShardkitError, match="braces"):
        list(folder.entries())
    with pytest.raises(OptionError, match="only read"):
        folder.claim("b", b"")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_clients_read_a_stand_in(public, proxy, scheme):
    options = (
        {"base_url": proxy.endpoint} if scheme == "gs" else {"endpoint": proxy.endpoint, "account_name": "x"}
    )
    folder = open_folder(public.replace("s3", scheme, 1), options | {"anonymous": True})
    assert read(folder, "a", 5, 100) == DATA[5:105]
    assert len(proxy.requests) == 1


def test_a_pickled_folder_holds_no_secret(stored):
    pickled = pickle.dumps(open_folder(stored, {"access_key_id": KEY, "secret_access_key": SECRET}))
    assert SECRET.encode() not in pickled
    assert pickle.loads(pickled).read("a") == DATA


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_not_a_hang(stored):
    folder = open_folder(stored)
    folder.stat("a")

    def child():
        for call in (lambda: folder.stat("a"), lambda: open_folder(stored)):
            with pytest.raises(ShardkitError, match="spawn"):
                call()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
