"""Where an S3 bucket is and who is asking, found by boto3 so that it agrees with the AWS CLI."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage.options import one_line
from shardkit.storage.remote import failures, retry
from shardkit.storage.remote.failures import FailedError

OPTIONS = ("endpoint", "region", "profile", "access_key_id", "secret_access_key", "session_token")
# obstore renews credentials five minutes before they expire. This made-up expiry has it ask boto3,
# which knows the real one, once a minute.
_LEASE = timedelta(minutes=6)


class CredentialsError(ShardkitError):
    """No credentials could be had."""


class Account:
    def __init__(self, bucket: str, options: Mapping[str, Any], *, anonymous: bool) -> None:
        self._bucket, self._options, self._anonymous = bucket, options, anonymous
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._signers: dict[object, Any] = {}  # boto3 clients that sign, by their timeout and keys
        try:
            self._session = self._new_session()
            self._client = self._new_client(options.get("region") or os.environ.get("AWS_REGION"))
        except ValueError:
            raise OptionError(
                "The S3 endpoint or region is not valid. An endpoint looks like http://host:9000."
            ) from None
        except BotoCoreError as error:
            raise OptionError(f"Cannot use the AWS configuration: {str(error).rstrip('.')}.") from None
        if not anonymous:
            self.credentials()

    @property
    def endpoint(self) -> str:
        return str(self._client.meta.endpoint_url).rstrip("/")

    def store_config(self) -> dict[str, Any]:
        """Explicit on every point, since obstore would fill a gap from the environment by its own rules."""
        virtual = (self._client.meta.config.s3 or {}).get("addressing_style") == "virtual"
        endpoint = self.endpoint.replace("://", f"://{self._bucket}.", 1) if virtual else self.endpoint
        region = self._client.meta.region_name
        return {
            "endpoint": endpoint,
            "aws_endpoint_url_s3": endpoint,
            "region": "us-east-1" if region in (None, "aws-global") else region,
            "virtual_hosted_style_request": virtual,
            "skip_signature": self._anonymous,
        }

    def client_options(self) -> dict[str, Any]:
        bundle = self._session._session.get_config_variable("ca_bundle")
        if not bundle or self.endpoint.startswith("http:"):
            return {}
        try:
            return {"root_certificate": Path(bundle).read_bytes()}
        except OSError as error:
            raise OptionError(f"Cannot read the AWS CA bundle {bundle}: {error.strerror}.") from None

    def credentials(self) -> Any:
        """obstore's credential provider. With one in place it never looks up the instance's metadata."""
        if self._anonymous:
            return {"access_key_id": "", "secret_access_key": "", "expires_at": None}
        try:
            with self._locked():
                self._credentials = found = self._credentials or self._session.get_credentials()
            frozen = found and found.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError, ValueError, OSError) as error:
            raise CredentialsError(f"Cannot get AWS credentials: {str(error).strip().rstrip('.')}.") from None
        if not frozen:
            raise CredentialsError(
                f"No AWS credentials were found for s3://{self._bucket}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. For a public bucket pass --anonymous, or "
                'storage_options={"anonymous": True}.'
            )
        return {
            "access_key_id": one_line("The AWS access key id", frozen.access_key),
            "secret_access_key": one_line("The AWS secret access key", frozen.secret_key),
            "token": one_line("The AWS session token", frozen.token or "") or None,
            "expires_at": datetime.now(UTC) + _LEASE,
        }

    def forget_credentials(self) -> None:
        """Look them up afresh: another program may have renewed the file that they came from."""
        with self._locked():
            self._session, self._credentials, self._signers = self._new_session(), None, {}

    def call(self, operation: str, arguments: Mapping[str, Any], stall: float) -> Any:
        """Send one request through boto3, which unlike obstore shows the answer's headers."""
        try:
            # boto3's requests live on in reference cycles, and a closed stream holds no data.
            with io.BytesIO(arguments.get("Body", b"")) as stream:
                given = {**arguments, "Body": stream} if "Body" in arguments else arguments
                return getattr(self._signer(stall), operation)(Bucket=self._bucket, **given)
        except ClientError as error:
            said, code = error.response["ResponseMetadata"], error.response.get("Error", {}).get("Code", "")
            status, body = said["HTTPStatusCode"], "" if str(code).isdigit() else f"<Code>{code}</Code>"
            # S3 can report an error in the body of a 200.
            failure = failures.from_answer(500 if status == 200 else status, body, said.get("HTTPHeaders"))
        except CredentialsError:
            failure = failures.UNRENEWED
        except ParamValidationError:
            failure = failures.Failure("the bucket's name or a value in storage_options is not valid")
        except (BotoCoreError, ResponseParserError) as error:
            failure = failures.from_error(error)
        raise FailedError(failure)

    def relocate(self, region: str) -> bool:
        """Move to the bucket's region, asking the server if it did not say. Returns whether it changed."""
        try:
            region = region or self._ask_region()
            if not region or region == self.store_config()["region"]:
                return False
            self._client, self._signers = self._new_client(region), {}
        except (BotoCoreError, ValueError):
            return False
        return True

    def _ask_region(self) -> str:
        try:
            answer = self._client.head_bucket(Bucket=self._bucket)
        except ClientError as error:  # A refusal names the region too.
            answer = error.response
        return str(answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", ""))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=retry.UPLOAD_STALL_SECONDS):
            raise CredentialsError("Cannot get AWS credentials: the program that gives them does not answer.")
        try:
            yield
        finally:
            self._lock.release()

    def _signer(self, stall: float) -> Any:
        found = self.credentials()
        keys = {f"aws_{name}": found[name] for name in ("access_key_id", "secret_access_key")}
        keys["aws_session_token"] = found.get("token")
        with self._locked():
            if (which := (stall, *keys.values())) not in self._signers:
                store = self.store_config()
                config = Config(
                    signature_version=UNSIGNED if self._anonymous else "s3v4",
                    s3={"addressing_style": "virtual" if store["virtual_hosted_style_request"] else "path"},
                    connect_timeout=stall,
                    read_timeout=stall,
                    retries={"total_max_attempts": 1},
                    request_checksum_calculation="when_required",  # Many stores lack the newer checksums.
                )
                self._signers[which] = self._session.client(
                    "s3", store["region"], endpoint_url=self.endpoint, config=config, **keys
                )
            return self._signers[which]

    def _new_session(self) -> Any:
        keys = (self._options.get(name) for name in ("access_key_id", "secret_access_key", "session_token"))
        return boto3.Session(*keys, profile_name=self._options.get("profile"))

    def _new_client(self, region: str | None) -> Any:
        config = Config(
            signature_version=UNSIGNED, connect_timeout=5, read_timeout=5, retries={"max_attempts": 1}
        )
        region = one_line("The AWS region", region or self._session.region_name or "") or None
        return self._session.client("s3", region, endpoint_url=self._options.get("endpoint"), config=config)
