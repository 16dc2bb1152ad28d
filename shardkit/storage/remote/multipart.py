"""Uploads a large file to S3 in parts, through boto3, so that each request can be retried by itself.

obstore gives up a whole upload at one stray refusal, or when the answer to its last request is lost.
"""

import base64
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import RequestError
from shardkit.storage.remote import upload
from shardkit.storage.remote.connection import Connection

_MARK = "shardkit-upload"  # metadata that tells this upload's file from an older one of the same name
_STRAGGLER_SECONDS = 2.0


def put_parts(
    connection: Connection, key: str, where: str, parts: Iterator[bytes], stop: threading.Event
) -> None:
    """Setting `stop` ends the upload, and has the store drop its parts."""
    settings = {name.removeprefix("aws_"): value for name, value in connection.store().config.items()}
    common, secret = {"Key": key} | _payer(settings), _customer_key(settings)
    checksum = {"ChecksumAlgorithm": "SHA256"} if "checksum_algorithm" in settings else {}

    def call(operation: str, **arguments: Any) -> Any:
        return connection.call(operation, where, common | arguments)

    def send(number: int, part: bytes) -> dict[str, Any]:
        answer = call("upload_part", PartNumber=number, Body=part, **named, **secret, **checksum)
        return {"PartNumber": number} | {
            name: answer[name] for name in {"ETag", "ChecksumSHA256"} & set(answer)
        }

    mark = uuid.uuid4().hex
    begun = call(
        "create_multipart_upload", Metadata={_MARK: mark}, **_encryption(settings), **secret, **checksum
    )
    if "UploadId" not in begun:
        raise ShardkitError(f"Cannot write {where}: the server does not take uploads in parts.")
    named = {"UploadId": begun["UploadId"]}
    try:
        sent = _send_all(send, parts, stop)
        try:
            call("complete_multipart_upload", MultipartUpload={"Parts": sent}, **named, **secret)
        except RequestError as error:
            # An earlier try may have worked, and only its answer been lost.
            with contextlib.suppress(RequestError):
                if 400 <= error.status < 500 and mark in call("head_object", **secret)["Metadata"].values():
                    return
            raise
    except BaseException:
        with cancel.scope(threading.Event()), contextlib.suppress(ShardkitError):
            connection.call("abort_multipart_upload", where, common | named, brief=True)
        raise


def _send_all(
    send: Callable[[int, bytes], dict[str, Any]], parts: Iterator[bytes], stop: threading.Event
) -> list[dict[str, Any]]:
    """Send the parts on daemon threads, so that a request that hangs cannot keep a program from ending."""
    sent: dict[int, dict[str, Any]] = {}
    errors: list[BaseException] = []
    numbered, turn = enumerate(parts, 1), threading.Lock()

    def work() -> None:
        try:
            with cancel.scope(stop):
                while True:
                    with turn:
                        number, part = next(numbered, (0, b""))
                    if not number:
                        return
                    sent[number] = send(number, part)
                    del part
        except BaseException as error:
            errors.append(error)
            stop.set()

    threads = [
        threading.Thread(target=work, name="shardkit-upload", daemon=True)
        for _ in range(upload.PARTS_IN_FLIGHT)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive() and not stop.is_set():
            thread.join(0.1)
    deadline = time.monotonic() + _STRAGGLER_SECONDS  # A part that lands after the abort may be kept.
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if stop.is_set():
        raise errors[0] if errors else cancel.CancelledError("The upload was cancelled.")
    return [sent[number] for number in sorted(sent)]


def _payer(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"RequestPayer": "requester"} if _is_on(settings.get("request_payer")) else {}


def _encryption(settings: Mapping[str, Any]) -> dict[str, Any]:
    """obstore's settings for encryption, which hold for small files, under boto3's names."""
    if (kind := settings.get("server_side_encryption")) in (None, "sse-c"):
        return {}
    found = {"ServerSideEncryption": kind, "SSEKMSKeyId": settings.get("sse_kms_key_id")}
    if "sse_bucket_key_enabled" in settings:
        found["BucketKeyEnabled"] = _is_on(settings["sse_bucket_key_enabled"])
    return {name: value for name, value in found.items() if value is not None}


def _customer_key(settings: Mapping[str, Any]) -> dict[str, Any]:
    if settings.get("server_side_encryption") != "sse-c":
        return {}
    key = base64.b64decode(settings["sse_customer_key_base64"])
    return {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "on", "yes", "y", "requester")
