"""What went wrong with a request, read from the server's answer or from its client's error.

Their text is never passed on: it quotes URLs and answers, and those can hold keys and signatures.
"""

import contextlib
import re
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_CREDENTIALS = "Check the credentials in the environment, the profile or storage_options"
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId")
_BY_CODE = {
    "NoSuchBucket": "the bucket does not exist. Check its name and the endpoint",
    "ContainerNotFound": "the container does not exist. Check its name and the account",
    "InvalidBucketName": "the bucket's name is not valid",
    "InvalidAccessKeyId": f"the server does not know the access key. {_CREDENTIALS}",
    "SignatureDoesNotMatch": f"the secret key is wrong for the access key. {_CREDENTIALS}",
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's. Set the clock",
    "InvalidObjectState": "the file is archived. Restore it first",
    "XMinioStorageFull": "the server's disk is full",
    **dict.fromkeys(_EXPIRED, "the session token has expired or is not valid. Log in again"),
}
_DENIED = f"access is denied. {_CREDENTIALS}, and their permissions; a public bucket takes --anonymous"
_REGION = "the bucket is in another region. Set AWS_REGION"


class Failure(NamedTuple):
    cause: str  # for the user, with the fix
    status: int = 0
    code: str = ""
    transient: bool = False
    unreachable: bool = False  # no connection was made
    misdirected: bool = False  # the bucket is in another region
    region: str = ""  # where the server says that the bucket is
    missing: bool = False  # the file does not exist
    wait: float = 0  # the seconds that the server asks to be left alone

    @property
    def expired(self) -> bool:
        return self.code in _EXPIRED

    @property
    def stray(self) -> bool:
        """Whether a gateway could have given this answer by mistake."""
        return self.status in (400, 403, 404) and not self.transient


class FailedError(Exception):
    """One try of a request has failed. A `Retrier` catches it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _unreachable(cause: str) -> Failure:
    return Failure(cause, transient=True, unreachable=True)


REFUSED = _unreachable("the connection was refused. Check the address, and that the server is running")
UNKNOWN_HOST = _unreachable("the host's name was not found. Check the address and the network")
NO_ROUTE = _unreachable("no connection could be made. Check the address and the network")
STALLED = Failure("the server stopped answering", transient=True)
BROKEN = Failure("the connection broke", transient=True)
NO_TLS = Failure("the server does not speak TLS. Give its address with http://")
NO_RANGES = Failure("the server does not answer range requests. Download the files, or use another server")
UNTRUSTED = Failure(
    "the server's certificate is not trusted. Name its authority in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
)
UNRENEWED = Failure(f"the credentials could not be renewed. {_CREDENTIALS}", transient=True)
# What the errors of requests, httpx and boto3, or those that caused them, are called. The first match counts.
_BY_NAME = {
    "ProxyError": _unreachable(
        "no connection could be made through the proxy. Check HTTPS_PROXY and HTTP_PROXY"
    ),
    "TooManyRedirects": Failure("the server redirects without end. It may want a login"),
    "CERTIFICATE_VERIFY_FAILED": UNTRUSTED,
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": NO_TLS,
    "gaierror": UNKNOWN_HOST,
    "ConnectionRefusedError": REFUSED,
    "ConnectTimeout|ConnectError|NewConnectionError": NO_ROUTE,
    "Timeout": STALLED,
    "DecodeError": Failure("the answer is not compressed in the way that the server says", transient=True),
    "ProtocolError": BROKEN,
    "Invalid(URL|Schema)|LocationParseError|ValueError|UnsupportedProtocol": Failure(
        "the address, or one that it redirects to, is not a valid web URL"
    ),
}


def from_error(error: BaseException | None) -> Failure:
    """Read an error of a client that is written in Python."""
    names = ""
    while error:
        names += f"{type(error).__name__} {error.reason if isinstance(error, ssl.SSLError) else ''} "
        error = error.__cause__ or error.__context__
    return next((failure for pattern, failure in _BY_NAME.items() if re.search(pattern, names)), BROKEN)


def diagnose(error: BaseException) -> Failure:
    """Read an error of obstore's, which has no fields. The tests hold this reading to each fault."""
    text = str(error)
    if status := _find(r"non-2xx status code: (\d{3})", text):
        return from_answer(int(status), text)
    if "BareRedirect" in text:
        return Failure(_REGION, 301, misdirected=True)
    if "NotPartial" in text or "RangeNotSupported" in text:
        return NO_RANGES
    if "MissingContentLength" in text:
        return Failure("the answer has no Content-Length. Check any proxy in front of the store")
    if "CredentialsError" in text:
        return UNRENEWED
    if "InvalidCertificate" in text:
        return UNTRUSTED
    if "InvalidContentType" in text:
        return NO_TLS
    if "HTTP error" not in text:
        summary = re.sub(r"\w+://\S+|<.*", "...", text.partition("\n")[0])
        return Failure(summary[:200] or type(error).__name__)
    if re.search(r"\bConnect,", text):
        return REFUSED if "ConnectionRefused" in text else UNKNOWN_HOST if "dns error" in text else NO_ROUTE
    return STALLED if "Timeout" in text else BROKEN


def from_answer(status: int, body: str = "", headers: Mapping[str, str] | None = None) -> Failure:
    code, region = _find(r"<Code>(\w+)</Code>", body), _find(r"<Region>([\w-]+)</Region>", body)
    if code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"):
        return Failure(_REGION, status, code, misdirected=True, region=region)
    if code in _BY_CODE:
        return Failure(_BY_CODE[code], status, code)
    passing = status in (408, 429) or (status >= 500 and status != 501)
    passing |= code in ("RequestTimeout", "ConditionalRequestConflict")
    cause = _DENIED if status in (401, 403) else f"the server answered {status} {code}".strip()
    wait = retry_after(headers or {}) if passing or status == 403 else 0  # Some throttle with a 403.
    return Failure(cause, status, code, transient=passing, missing=status == 404, wait=wait)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds of a Retry-After, which is a number or a date. One that cannot be read counts as 0."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text := headers.get("retry-after", "").strip()):
        return float(text)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        now = datetime.now(UTC)
        with contextlib.suppress(ValueError):  # The server's clock may differ from ours.
            now = parsedate_to_datetime(headers.get("date", ""))
        return max((parsedate_to_datetime(text) - now).total_seconds(), 0)
    return 0


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
