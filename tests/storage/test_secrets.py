"""Secrets stay out of every pickle that can be kept, and are taken as people really paste them."""

import os
import pickle
from concurrent.futures import Executor, Future
from multiprocessing import get_context

import cloudpickle
import pytest

import shardkit as sk
from shardkit.errors import OptionError
from shardkit.storage import open_folder
from shardkit.storage.remote import upload
from shardkit.storage.urls import redact, without_secrets
from tests.shards.tars import labelled, pack
from tools.servers.s3_server import KEY, SECRET
from tools.servers.web_server import WebServer, files, ranged


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    pack(tmp_path / "box/a.tar", labelled(range(3)))
    with WebServer(files(tmp_path)) as running:
        yield running


def test_a_login_in_the_endpoint_enters_no_pickle(server, bucket):
    options = {"endpoint": server.endpoint.replace("//", "//me:hidden@"), "anonymous": True}
    held = [kind("s3://box/a.tar", storage_options=options) for kind in (sk.Dataset, sk.WebLoader)]
    pickled = pickle.dumps([*held, open_folder("s3://box", options)])
    assert b"hidden" not in pickled
    assert pickle.loads(pickled)[0][2]["filename"] == "2.jpg"


def test_only_options_that_can_hold_no_secret_are_kept():
    kept = {"anonymous": True, "retry_seconds": 5, "region": "eu", "profile": "lab", "skip_signature": "true"}
    kept |= {"aws_sse_kms_key_id": "alias/ours", "sse_bucket_key_enabled": "true", "authority_host": "login"}
    names = (
        "access_key_id token client_secret sas_key sse_customer_key_base64 connection_string Authorization"
    )
    secrets = dict.fromkeys(names.split(), "hidden") | {
        "client_kwargs": {"aws_secret_access_key": "hidden"},
        "provider": lambda: "hidden",
        "service_account": '{"private_key": "hidden"}',
    }
    assert without_secrets(kept | secrets) == kept
    for url in ("http://me:hidden@host:1/account", "http://host:1/account?sig=hidden"):
        assert without_secrets({"endpoint": url}) == {"endpoint": "http://host:1/account"}
    assert redact(url := "abfss://box@account.dfs.core.windows.net/a.tar") == url


def read_and_pickle(dataset, loader, results):
    saved = pickle.dumps([dataset, loader])
    results.put((dataset[2]["filename"], len(list(loader)), saved + pickle.dumps([dataset, loader])))


def test_a_spawned_child_reaches_the_store_and_its_own_pickles_hold_no_secret(server):
    serve = server.respond
    server.respond = lambda r: (
        serve(r) if r.headers.get("x-key") == "hidden" and "sig=hidden" in r.path else (403, {}, b"")
    )
    url, options = f"{server.endpoint}/box/a.tar?sig=hidden", {"headers": {"X-Key": "hidden"}}
    held = sk.Dataset(url, storage_options=options), sk.WebLoader(url, num_workers=0, storage_options=options)
    results = get_context("spawn").SimpleQueue()
    (child := get_context("spawn").Process(target=read_and_pickle, args=(*held, results))).start()
    child.join()
    assert child.exitcode == 0
    name, batches, saved = results.get()
    assert (name, batches) == ("2.jpg", 3) and b"hidden" not in saved + pickle.dumps(held)


def test_an_executor_is_sent_no_secret(server, tmp_path):
    class Elsewhere(Executor):
        def submit(self, *work):
            sent.append(cloudpickle.dumps(work))
            function, *arguments = pickle.loads(sent[-1])
            (future := Future()).set_result(function(*arguments))
            return future

    url, sent = f"{server.endpoint}/box/a.tar?sig=hidden", []
    options = {"storage_options": {"headers": {"X-Key": "hidden"}}, "executor": Elsewhere()}
    assert sk.compute_stats(url, **options).count == 3
    sk.write(url, tmp_path / "repacked", **options)
    assert len(sent) > 1 and b"hidden" not in b"".join(sent)


@pytest.mark.parametrize("place", ["options", "environment"])
def test_s3_keys_that_end_in_a_newline_read_and_write(bucket, monkeypatch, place):
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    options = {"access_key_id": f"{KEY}\n", "secret_access_key": f"{SECRET}\r\n", "region": "us-east-1\n"}
    options["session_token"] = "\n"
    for name in list(options) if place == "environment" else ():
        monkeypatch.setenv(f"AWS_{name.upper()}", options.pop(name))
    folder = open_folder(bucket, options)
    with folder.create("big") as file:
        file.write(bytes(6 << 20))
    assert folder.stat("big").size == 6 << 20


@pytest.mark.parametrize("place", ["options", "environment"])
@pytest.mark.parametrize(
    ("scheme", "option", "variable", "header"),
    [
        ("s3", "session_token", "AWS_SESSION_TOKEN", "x-amz-security-token"),
        ("az", "token", "AZURE_STORAGE_TOKEN", "authorization"),
    ],
)
def test_a_token_is_sent_without_its_newline_or_refused(
    server, bucket, monkeypatch, place, scheme, option, variable, header
):
    def read(token):
        options = (
            {"account_name": "x"} if scheme == "az" else {"access_key_id": KEY, "secret_access_key": SECRET}
        )
        if place == "environment":
            monkeypatch.setenv(variable, token)
            options = options if scheme == "az" else {}
        else:
            options[option] = token
        return open_folder(f"{scheme}://box", options | {"endpoint": server.endpoint}).read("a")

    server.respond = lambda request: ranged(request, b"data")
    assert read("hidden\n") == b"data"
    assert server.requests[-1].headers[header].removeprefix("Bearer ") == "hidden"
    assert place == "options" or os.environ[variable] == "hidden\n"
    with pytest.raises(OptionError, match="line break") as caught:
        read("hidden\nhidden")
    assert "hidden" not in str(caught.value)
