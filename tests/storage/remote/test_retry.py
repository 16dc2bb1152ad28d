"""Stray refusals, Retry-After, and stores that lack a part of S3."""

import base64
import gc
import json
import random
import re
import weakref

import numpy as np
import pytest

import shardkit as sk
from shardkit.errors import DamageError, MissingFileError
from shardkit.storage import open_folder
from shardkit.storage.remote import connection, upload
from shardkit.writer import destination
from tests.shards.tars import everything, open_catalog, write

BIG = random.Random(0).randbytes(6 << 20)
STEPS = {"begin": r"POST .*\?uploads", "part": "PUT .*partNumber=2", "end": r"POST .*\?uploadId"}


@pytest.fixture(params=["s3", "web"])
def url(request, s3_server, bucket, proxy, tmp_path):
    """A dataset in a bucket, read as S3 or as a web server."""
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{bucket[5:]}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3_server.client().put_bucket_policy(Bucket=bucket[5:], Policy=policy)
    s3_server.upload(write(tmp_path / "data"), bucket)
    return bucket if request.param == "s3" else f"{proxy.endpoint}/{bucket[5:]}"


@pytest.fixture
def two_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)


def every_first_try(status):
    """A fault that refuses each request, and lets it through when it comes again."""
    refused = set()

    def fault(request):
        refused.symmetric_difference_update(
            [key := (request.method, request.path, request.headers.get("range"))]
        )
        return (status, {}, b"from the gateway") if key in refused else None

    return fault


def put(folder, data=BIG):
    with folder.create("big") as file:
        file.write(data)


@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_stray_refusal_of_any_read_is_retried(url, proxy, tmp_path, clock, status):
    proxy.fault = every_first_try(status)
    assert everything(open_catalog(url)) == everything(open_catalog(tmp_path / "data"))


def test_a_file_that_should_be_there_gets_seconds_and_one_that_is_only_looked_for_does_not(url, proxy, clock):
    catalog, folder = open_catalog(url), open_folder(url)
    folder.stat("shard-000000.tar")
    with pytest.raises(MissingFileError):
        folder.stat("absent")
    with pytest.raises(MissingFileError):
        folder.read_into("shard-000000.tar.shardkit", 0, memoryview(bytearray(8)))
    assert clock.now == 0
    proxy.fault = lambda request: (404, {}, b"") if "000001.tar" in request.path and clock.now < 2 else None
    assert len(everything(catalog)) == 40


def test_a_read_that_was_retried_does_not_keep_its_buffer(url, proxy, clock):
    folder, buffer = open_folder(url), np.empty(100, np.uint8)
    proxy.fail("503", (404, {}, b""))
    gc.disable()
    try:
        folder.read_into("shard-000000.tar", 5, buffer.data)
        buffer = weakref.ref(buffer)
        assert buffer() is None
    finally:
        gc.enable()


def test_a_store_that_comes_back_while_a_loss_is_being_confirmed_loses_nothing(url, proxy, clock):
    catalog = open_catalog(url)
    proxy.fault = lambda request: (404, {}, b"") if clock.now < 6 else None
    assert len(everything(catalog)) == 40


@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_stray_refusal_of_any_request_of_a_write_is_retried(photos, dest, bucket, proxy, clock, status):
    proxy.fault = every_first_try(status)
    for overwrite in (False, True):
        sk.write(photos, f"{bucket}/data", overwrite=overwrite)
    proxy.fault = lambda request: None
    sk.write(photos, dest)
    assert everything(open_catalog(f"{bucket}/data")) == everything(open_catalog(dest))
    assert {entry.name for entry in open_folder(f"{bucket}/data").entries()} == {
        x.name for x in dest.iterdir()
    }


@pytest.mark.parametrize("step", STEPS)
def test_every_request_of_a_large_upload_is_retried(s3_server, bucket, proxy, clock, two_parts, step):
    expired = (400, {}, b"<Error><Code>ExpiredToken</Code></Error>")
    faults = [(400, {}, b""), (403, {}, b"<html>"), (404, {}, b""), expired, "503", "reset", "lose"]
    left = proxy.fail(*faults, when=lambda request: re.match(STEPS[step], f"{request.method} {request.path}"))
    put(folder := open_folder(bucket))
    assert folder.read("big") == BIG and not left
    # A beginning whose answer was lost leaves an empty upload, which MinIO would list for every bucket.
    client, named = s3_server.client(), {"Bucket": bucket[5:], "Key": "big"}
    for begun in client.list_multipart_uploads(Bucket=bucket[5:], Prefix="big").get("Uploads", ()):
        assert step == "begin"
        client.abort_multipart_upload(UploadId=begun["UploadId"], **named)


def test_an_older_file_is_not_taken_for_an_upload_that_could_not_end(
    s3_server, bucket, proxy, clock, two_parts
):
    put(folder := open_folder(bucket))
    proxy.fault = lambda r: (404, {}, b"") if re.match(STEPS["end"], f"{r.method} {r.path}") else None
    with pytest.raises(sk.ShardkitError, match=r"Cannot write .*404"):
        put(folder, BIG[::-1])
    assert not s3_server.client().list_multipart_uploads(Bucket=bucket[5:]).get("Uploads")


@pytest.mark.parametrize(
    "options",
    [
        {"server_side_encryption": "aws:kms", "sse_kms_key_id": "k", "sse_bucket_key_enabled": True},
        {
            "aws_server_side_encryption": "sse-c",
            "aws_sse_customer_key_base64": base64.b64encode(bytes(32)).decode(),
        },
        {"request_payer": True},
    ],
)
def test_a_large_upload_is_encrypted_and_paid_for_as_a_small_one_is(bucket, proxy, clock, two_parts, options):
    proxy.fault = lambda request: (405, {}, b"") if request.method in ("PUT", "POST") else (404, {}, b"")
    sent = []
    for data in (b"small", BIG):
        with pytest.raises(sk.ShardkitError, match="405"):
            put(open_folder(bucket, options), data)
        sent.append(
            {k: v.lower() for k, v in proxy.requests[-1].headers.items() if re.search("encrypt|payer", k)}
        )
    assert sent[0] == sent[1] != {}


def test_a_large_upload_takes_a_checksum(bucket, proxy, two_parts):
    put(folder := open_folder(bucket, {"checksum_algorithm": "SHA256"}))
    assert folder.read("big") == BIG
    assert ["x-amz-checksum-sha256" in r.headers for r in proxy.requests if r.method == "PUT"] == [True, True]


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(url, proxy, clock, monkeypatch, status):
    monkeypatch.setattr(connection, "time", clock)
    times = []
    proxy.fault = lambda r: (
        times.append(clock.now) or ((status, {"Retry-After": 90}, b"") if clock.now < 90 else None)
    )
    assert len(everything(open_catalog(url))) == 40
    assert times.count(0) <= 2 and not [time for time in times if 0 < time < 90]
    proxy.fault = lambda request: (status, {"Retry-After": 9000}, b"")
    with pytest.raises(sk.ShardkitError, match=r"asks for a wait of 9000 s.*retry_seconds") as caught:
        open_catalog(url)
    assert clock.now < 91 and not isinstance(caught.value, DamageError)


def test_retry_after_is_honoured_in_an_upload(bucket, proxy, clock, two_parts):
    proxy.fail((503, {"Retry-After": 90}, b""), when=lambda request: request.method == "POST")
    put(open_folder(bucket))
    assert 90 <= clock.now < 91


@pytest.mark.parametrize("status", [400, 405, 501])
def test_a_store_with_no_bulk_delete_and_no_conditional_put_is_written(
    photos, dest, bucket, proxy, clock, status
):
    lacking = (status, {}, b"<Error><Code>NotImplemented</Code></Error>")
    proxy.fault = lambda r: lacking if "?delete" in r.path or "if-none-match" in r.headers else None
    for overwrite in (False, True):
        sk.write(photos, f"{bucket}/data", overwrite=overwrite)
    sk.write(photos, dest)
    assert {entry.name for entry in open_folder(f"{bucket}/data").entries()} == {
        x.name for x in dest.iterdir()
    }
    assert everything(open_catalog(f"{bucket}/data")) == everything(open_catalog(dest))


def test_a_claim_does_not_depend_on_the_store_heeding_its_condition(bucket, proxy):
    folder = open_folder(bucket, {"conditional_put": "disabled"})
    assert [folder.claim("job", b"mine"), open_folder(bucket).claim("job", b"other")] == [True, False]
    assert [request.method for request in proxy.requests].count("PUT") == 1


def test_a_stopped_write_does_not_wait_out_an_outage(photos, bucket, proxy, monkeypatch):
    def stop(self, split_dir):
        proxy.stop()
        raise KeyboardInterrupt

    monkeypatch.setattr(destination, "ABANDON_SECONDS", 0.1)
    monkeypatch.setattr(destination.Destination, "check_still_ours", stop)
    with pytest.raises(KeyboardInterrupt):
        sk.write(photos, f"{bucket}/data", storage_options={"retry_seconds": 1e6})
