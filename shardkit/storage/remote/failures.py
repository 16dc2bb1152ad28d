"""What went wrong with a request, read from obstore's error.

Its text is never passed on: it quotes URLs and answers, and those can hold keys and signatures.
"""

import re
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

    @property
    def missing(self) -> bool:
        return self.status == 404 and self.code not in _BY_CODE

    @property
    def expired(self) -> bool:
        return self.code in _EXPIRED


def diagnose(error: BaseException) -> Failure:
    text = str(error)
    if status := _find(r"non-2xx status code: (\d{3})", text):
        return _answer(int(status), _find(r"<Code>(\w+)</Code>", text), text)
    if "BareRedirect" in text:
        return Failure(_REGION, 301, misdirected=True)
    if "NotPartial" in text or "RangeNotSupported" in text:
        return Failure("the server does not answer range requests. Download the files, or use another server")
    if "CredentialsError" in text:
        return Failure(f"the credentials could not be renewed. {_CREDENTIALS}", transient=True)
    if "InvalidCertificate" in text:
        return Failure("the server's certificate is not trusted. For S3, name its authority in AWS_CA_BUNDLE")
    if "InvalidContentType" in text:
        return Failure("the server does not speak TLS. Give its address with http://")
    if "HTTP error" not in text:
        summary = re.sub(r"\w+://\S+|<.*", "...", text.partition("\n")[0])
        return Failure(summary[:200] or type(error).__name__)
    if re.search(r"\bConnect,", text):
        if "ConnectionRefused" in text:
            cause = "the connection was refused. Check the address, and that the server is running"
        elif "dns error" in text:
            cause = "the host's name was not found. Check the address and the network"
        else:
            cause = "no connection could be made. Check the address and the network"
        return Failure(cause, transient=True, unreachable=True)
    return Failure(
        "the server stopped answering" if "Timeout" in text else "the connection broke", transient=True
    )


def _answer(status: int, code: str, text: str) -> Failure:
    region = _find(r"<Region>([\w-]+)</Region>", text)
    if code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"):
        return Failure(_REGION, status, code, misdirected=True, region=region)
    if code in _BY_CODE:
        return Failure(_BY_CODE[code], status, code)
    if status in (401, 403):
        return Failure(_DENIED, status, code)
    passing = status in (408, 429) or (status >= 500 and status != 501)
    passing |= code in ("RequestTimeout", "ConditionalRequestConflict")
    return Failure(f"the server answered {status} {code}".strip(), status, code, transient=passing)


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
