"""A folder of a dataset on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION]/PATH.

The revision is fixed to its commit at the first request. A commit never changes, so each folder is listed
once, and that listing answers every question about which files exist.
"""

import contextlib
import json
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import Entry
from shardkit.storage.remote.base import BaseFolder
from shardkit.storage.remote.failures import FailedError, Failure
from shardkit.storage.remote.retry import RETRY_SECONDS, Retrier
from shardkit.storage.remote.web import WebFolder
from shardkit.storage.remote.web_client import WebClient
from shardkit.storage.reopening import Opening
from shardkit.storage.urls import is_web, redact, split_hub_url

T = TypeVar("T")
Listing = dict[str, Entry | None]  # by name, with None for a folder

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_NOT_FOUND = f"there is no such dataset, or it is private. Check the name, and for a private one {_LOG_IN}"
_BY_CODE = {
    "RepoNotFound": _NOT_FOUND,
    "RevisionNotFound": "the dataset has no such revision. Check the branch, tag or commit after the @",
    "GatedRepo": f"the dataset is gated. Accept its terms on its page, and {_LOG_IN}",
    "EgressLimitReached": "the account has reached the Hub's limit on downloads",
}


class HubFolder(WebFolder):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        root, path = split_hub_url(url)
        BaseFolder.__init__(self, root, path, options)
        repository, _, revision = root.split("/", 3)[3].partition("@")
        if _is_set("HF_HUB_OFFLINE"):
            raise ShardkitError(f"Cannot read {root}, because HF_HUB_OFFLINE is set. Unset it.")
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not is_web(endpoint):
            raise OptionError(f"HF_ENDPOINT must start with https:// or http://, and is {redact(endpoint)}.")
        token = False if options.get("anonymous") else options.get("token")
        if not isinstance(token, str | bool | None):
            raise OptionError("storage_options: token must be text, or False to send none.")
        self._files = f"{endpoint}/datasets/{repository}/resolve"
        self._api = f"{endpoint}/api/datasets/{repository}"
        self._revision = unquote(revision) or "main"
        self.opening = Opening(type(self), url, options)
        self._retrier = Retrier(options.get("retry_seconds", RETRY_SECONDS))
        self._client = WebClient(endpoint, lambda: _authorization(token), self._explain)
        self._learned: dict[object, Any] = {}
        self._learners: dict[object, threading.Lock] = {}

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        found = self._list_all(self._key("")) if recursive else self._listing(self._key(""))
        return (entry._replace(name=name) for name, entry in found.items() if entry)

    def folders(self) -> list[str]:
        return [name for name, entry in self._listing(self._key("")).items() if entry is None]

    def _key(self, name: str) -> str:
        return BaseFolder._key(self, name)

    def _url(self, key: str) -> str:
        self._stat(key, False)  # A request for a file that is not there would count against the rate limit.
        return f"{self._files}/{self._commit()}/{quote(key)}"

    def _stat(self, key: str, expected: bool) -> tuple[int, str]:
        parent, name = posixpath.split(key)
        if entry := self._listing(parent).get(name):
            return entry.size, entry.version
        raise MissingFileError(f"{self._where(key)} does not exist.")

    def _read(self, key: str, expected: bool) -> bytes:
        return super()._read(key, True)

    def _refuse_if_all_are_gone(self, key: str) -> None:
        """A file is missing only if the commit lacks it, so there is no doubt."""

    def _commit(self) -> str:
        def ask() -> str:
            url = f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha"
            return self._ask(url, "open", self._root, lambda info: quote(info["sha"], safe=""))[0]

        return self._once("commit", ask)

    def _listing(self, folder: str) -> Listing:
        return self._once(("listing", folder), lambda: self._list(folder, recursive=False))

    def _list_all(self, folder: str) -> Listing:
        found = self._list(folder, recursive=True)
        listings: dict[str, Listing] = {}
        for path, entry in found.items():
            parent, name = posixpath.split(posixpath.join(folder, path))
            listings.setdefault(parent, {})[name] = entry
        self._learned.update({("listing", parent): listing for parent, listing in listings.items()})
        return found

    def _list(self, folder: str, *, recursive: bool) -> Listing:
        def parse(page: Any) -> Listing:
            return {item["path"].removeprefix(folder).lstrip("/"): _entry(item) for item in page}

        path = folder and f"/{quote(folder, safe='')}"
        url: str | None = f"{self._api}/tree/{self._commit()}{path}?recursive={str(recursive).lower()}"
        found: Listing = {}
        asked = set()
        while url and url not in asked:
            asked.add(url)
            page, url = self._ask(url, "list", self._where(folder), parse, absent=None if found else [])
            found |= page
        if url:
            raise ShardkitError(f"Cannot list {self._where(folder)}: the Hub's pages go round in a circle.")
        found.pop("", None)  # Asked to list a file, the Hub may give the file itself.
        return found

    def _ask(
        self, url: str, verb: str, where: str, parse: Callable[[Any], T], absent: object = None
    ) -> tuple[T, str | None]:
        """An answer of the Hub's API, and the URL of its next page. `absent` stands for a path it lacks."""

        def request() -> tuple[T, str | None]:
            try:
                with self._client.get(url) as answer:
                    body, links = answer.read(), answer.headers.get("Link", "")
            except FailedError as error:
                if absent is None or error.failure.code != "EntryNotFound":
                    raise
                return parse(absent), None
            link = re.search(r'<([^<>]*)>\s*;\s*rel="?next', links)
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                return parse(json.loads(body)), urljoin(url, link[1]) if link else None
            raise FailedError(Failure("the answer is not the Hub's. Check HF_ENDPOINT and any proxy"))

        return self._retrier.run(request, verb, where, expected=True)

    def _once(self, what: object, learn: Callable[[], T]) -> T:
        """One thread asks the Hub and the others wait, which ends when its retries do."""
        if what not in self._learned:
            lock = self._learners.setdefault((os.getpid(), what), threading.Lock())
            while not lock.acquire(timeout=0.1):
                cancel.check()
            try:
                if what not in self._learned:
                    self._learned[what] = learn()
            finally:
                lock.release()
        return self._learned[what]

    def _explain(self, failure: Failure, headers: Mapping[str, str]) -> Failure:
        code, cause = headers.get("X-Error-Code", ""), failure.cause
        if headers.get("X-Error-Message") == "Invalid credentials in Authorization header":
            cause = f"the Hub does not accept the token. To replace it, {_LOG_IN}"
        elif code in _BY_CODE or failure.status == 401:
            cause = _BY_CODE.get(code, _NOT_FOUND)
        elif failure.status == 403:
            cause = "access is denied. Check that the token may read this dataset"
        elif failure.status == 429:
            cause = "the Hub's rate limit is reached"
            if reset := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("RateLimit", "")):
                failure = failure._replace(wait=max(failure.wait, int(reset[1])))
        # Only listed files are asked for, so a 404 is the Hub's failure and never a missing file.
        return failure._replace(cause=cause, code=code, missing=False)

    def _unwritable(self) -> OptionError:
        return OptionError(
            f"{self.describe()} is on the Hugging Face Hub, which is only read. Write to a folder, and "
            "send that with `hf upload`."
        )


def _entry(item: Mapping[str, Any]) -> Entry | None:
    return Entry(item["path"], int(item["size"]), str(item["oid"])) if item["type"] == "file" else None


def _authorization(token: str | bool | None) -> dict[str, str]:
    """The saved token is read for each request, so that a new login reaches a run that is under way."""
    if token is True or (token is None and not _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or _saved_token()
    if not (token := (token or "").strip()):
        return {}
    if not re.fullmatch("[!-~]+", token):
        raise OptionError(
            f"The Hugging Face token holds a space or an odd character. To replace it, {_LOG_IN}."
        )
    return {"Authorization": f"Bearer {token}"}


def _saved_token() -> str:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = os.path.expandvars(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")))
    try:
        return Path(path).read_text("latin-1")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise ShardkitError(f"Cannot read the Hugging Face token in {path}: {error.strerror}.") from None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")
