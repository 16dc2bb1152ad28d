"""Credentials and regions. Every service that boto3 may ask is a stand-in on loopback."""

import json
import sys
from datetime import UTC, datetime, timedelta

import pytest

from shardkit.errors import ShardkitError
from shardkit.storage import open_folder
from tools.servers.fault_proxy import FaultProxy
from tools.servers.s3_server import KEY, SECRET

EXPIRED = (400, {}, b"<Error><Code>ExpiredToken</Code><Token-0>old-token</Token-0></Error>")
LATER = datetime.now(UTC) + timedelta(hours=6)


@pytest.fixture
def stored(s3_server, bucket, proxy, monkeypatch):
    """A bucket with one file, and an environment with no keys."""
    s3_server.client().put_object(Bucket=bucket[5:], Key="a", Body=b"data")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return bucket


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.fixture
def stand_in(s3_server):
    with FaultProxy(s3_server.endpoint) as service:
        yield service


def keys(key=KEY, secret=SECRET):
    return f"aws_access_key_id = {key}\naws_secret_access_key = {secret}\n"


def test_a_profile_gives_keys_endpoint_and_region(stored, proxy, config, monkeypatch):
    config.write_text(f"[profile lab]\n{keys()}endpoint_url = {proxy.endpoint}\nregion = eu-west-3\n")
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-login")
    folder = open_folder(stored)
    assert folder._connection.store().config["endpoint"] == proxy.endpoint  # before anything is sent
    assert folder.read("a") == b"data"
    assert "/eu-west-3/" in proxy.requests[0].headers["authorization"]
    assert "x-amz-security-token" not in proxy.requests[0].headers


def test_options_win_over_the_environment(s3_server, stored, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
    options = {"endpoint": s3_server.endpoint, "access_key_id": KEY, "secret_access_key": SECRET}
    assert open_folder(stored, options).read("a") == b"data"
    assert not proxy.requests


def test_with_no_credentials_a_disabled_metadata_service_is_not_asked(stored, stand_in, monkeypatch):
    for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, stand_in.endpoint)
    with pytest.raises(ShardkitError, match=r"No AWS credentials.*--anonymous"):
        open_folder(stored).read("a")
    assert not stand_in.requests


def test_a_role_is_assumed(stored, proxy, stand_in, config, monkeypatch):
    answer = (
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role-key</AccessKeyId>"
        "<SecretAccessKey>s</SecretAccessKey><SessionToken>role-token</SessionToken>"
        f"<Expiration>{LATER.isoformat()}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
    )
    stand_in.fault = lambda request: (200, {}, answer.encode())
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", stand_in.endpoint)
    role = "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\n"
    config.write_text(f"[profile base]\n{keys()}[profile reader]\n{role}")
    proxy.fail((200, {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, b"data"))
    assert open_folder(stored, {"profile": "reader"}).read("a") == b"data"
    assert "Credential=role-key/" in proxy.requests[0].headers["authorization"]
    assert proxy.requests[0].headers["x-amz-security-token"] == "role-token"


def test_a_credential_process_is_run_again_when_its_token_expires(stored, proxy, config, tmp_path):
    issued = tmp_path / "issued.json"
    (tmp_path / "issue.py").write_text(f"print(open({str(issued)!r}).read())")
    config.write_text(f"[default]\ncredential_process = {sys.executable} {tmp_path / 'issue.py'}\n")
    fresh = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": LATER.isoformat()}
    issued.write_text(json.dumps(fresh | {"SessionToken": "old-token"}))
    folder = open_folder(stored)
    issued.write_text(json.dumps(fresh))
    proxy.fault = lambda request: EXPIRED if "x-amz-security-token" in request.headers else None
    assert folder.read("a") == b"data"
    assert len(proxy.requests) == 2


def test_a_run_waits_for_a_credentials_file_to_be_renewed(stored, proxy, config):
    config.write_text(f"[default]\n{keys()}")
    folder = open_folder(stored)
    folder.stat("a")
    left = proxy.fail(EXPIRED, EXPIRED, EXPIRED)
    assert folder.read("a") == b"data"
    assert not left


def test_a_token_that_has_expired_on_opening_is_an_error(stored, proxy, config):
    config.write_text(f"[default]\n{keys()}aws_session_token = old-token\n")
    proxy.fault = lambda request: EXPIRED
    with pytest.raises(ShardkitError, match="token has expired") as caught:
        open_folder(stored).stat("a")
    assert "old-token" not in str(caught.value)


def test_an_sso_profile_that_is_not_logged_in_says_so(stored, proxy, config):
    sso = f"sso_start_url = {proxy.endpoint}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n"
    config.write_text(f"[default]\n{sso}")
    with pytest.raises(ShardkitError, match=r"Cannot get AWS credentials.*SSO"):
        open_folder(stored)


@pytest.mark.parametrize(
    "refusal",
    [
        (301, {"x-amz-bucket-region": "eu-north-1"}, b""),
        (400, {}, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>"),
    ],
)
def test_a_bucket_in_another_region_is_found(stored, proxy, config, refusal):
    config.write_text(f"[default]\n{keys()}")
    proxy.fault = lambda r: None if "/eu-north-1/" in r.headers.get("authorization", "") else refusal
    assert open_folder(stored).stat("a").size == 4
