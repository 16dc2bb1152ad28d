"""A folder of a dataset on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION]/PATH.

huggingface_hub finds the token, asks the Hub and gives each file's address, which is then read as on any web
server. The revision is fixed to its commit at the first request. A commit never changes, so each folder is
listed once, and that listing answers every question about which files exist.
"""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from huggingface_hub import constants, errors, get_hf_file_metadata, get_session
from huggingface_hub.utils import get_token_to_send, hf_raise_for_status, httpx, parse_ratelimit_headers

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage.folder import Entry
from shardkit.storage.options import one_line
from shardkit.storage.remote import failures, retry
from shardkit.storage.remote.base import BaseFolder
from shardkit.storage.remote.failures import FailedError, Failure
from shardkit.storage.remote.web import WebFolder
from shardkit.storage.urls import is_web, redact, split_hub_url

T = TypeVar("T")
Listing = dict[str, Entry | None]  # by name, with None for a folder

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_NOT_FOUND = f"there is no such dataset, or it is private. Check the name, and for a private one {_LOG_IN}"
_CAUSES = {
    errors.GatedRepoError: f"the dataset is gated. Accept its terms on its page, and {_LOG_IN}",
    errors.RepositoryNotFoundError: _NOT_FOUND,
    errors.RevisionNotFoundError: "the dataset has no such revision. Check the branch, tag or commit after the @",
    401: f"the Hub does not accept the token. To replace it, {_LOG_IN}",
    403: "access is denied. Check that the token may read this dataset",
    429: "the Hub's limit on requests or downloads is reached",
}


class HubFolder(WebFolder):
    _key = BaseFolder._key

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        root, path = split_hub_url(url)
        BaseFolder.__init__(self, url, options, root, path)
        self._turns = {}
        self._repository, _, revision = root.split("/", 3)[3].partition("@")
        self._revision = unquote(revision) or "main"
        # huggingface_hub reads the variable only when it is imported.
        self._home = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        if not is_web(self._home):
            raise OptionError(
                f"HF_ENDPOINT must start with https:// or http://, and is {redact(self._home)}."
            )
        self._token = False if options.get("anonymous") else options.get("token")
        if not isinstance(self._token, str | bool | None):
            raise OptionError("storage_options: token must be text, or False to send none.")

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        found = self._list_all(self._key("")) if recursive else self._listing(self._key(""))
        return (entry._replace(name=name) for name, entry in found.items() if entry)

    def folders(self) -> list[str]:
        return [name for name, entry in self._listing(self._key("")).items() if entry is None]

    def _credentials(self) -> dict[str, str]:
        """The token is looked up for each request, so that a run outlives the one that it began with."""
        try:
            token = one_line("The Hugging Face token", get_token_to_send(self._token) or "")
        except (OSError, UnicodeError, errors.OIDCError) as error:
            raise ShardkitError(f"Cannot get the Hugging Face token: {error}") from None
        if not token.isascii():
            raise OptionError(f"The Hugging Face token holds an odd character. To replace it, {_LOG_IN}.")
        return {"authorization": f"Bearer {token}"} if token else {}

    def _url(self, key: str) -> str:
        self._stat(key, False)  # A request for a file that is not there would count against the rate limit.
        return f"{self._home}/datasets/{self._repository}/resolve/{self._commit()}/{quote(key)}"

    def _locate(self, url: str, again: bool) -> str:
        headers = {"Accept": "*/*", **self._credentials()}  # Asks for a plain address, and not for Xet's.
        return _ask(lambda: get_hf_file_metadata(url, token=False, headers=headers).location)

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
        def request() -> str:
            url = f"{self._home}/api/datasets/{self._repository}/revision/{quote(self._revision, safe='')}"
            return quote(self._api(f"{url}?expand=sha").json()["sha"], safe="")

        return self._once("commit", lambda: self._run(request, "open", self._root))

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
        """`list_repo_tree` has no timeout, and its waits can be neither limited nor cancelled."""

        def next_page() -> str:
            try:
                page = self._api(url)
            except errors.EntryNotFoundError:
                if found:
                    raise
                return ""
            found.update(
                {item["path"].removeprefix(folder).lstrip("/"): _entry(item) for item in page.json()}
            )
            return page.links.get("next", {}).get("url", "")

        tree = f"{self._home}/api/datasets/{self._repository}/tree/{self._commit()}"
        url = f"{tree}{folder and '/'}{quote(folder, safe='')}?recursive={str(recursive).lower()}"
        found: Listing = {}
        while url:
            url = self._run(next_page, "list", self._where(folder))
        found.pop("", None)  # Asked to list a file, the Hub may give the file itself.
        return found

    def _api(self, url: str) -> Any:
        answer = get_session().get(url, headers=self._credentials(), timeout=retry.STALL_SECONDS)
        hf_raise_for_status(answer)
        return answer

    def _run(self, request: Callable[[], T], verb: str, where: str) -> T:
        return self._retrier.run(lambda: _ask(request), verb, where, expected=True)

    def _once(self, what: object, learn: Callable[[], T]) -> T:
        with self._turn(what):
            if what not in self._learned:
                self._learned[what] = learn()
        return self._learned[what]

    def _refusal(self, status: int, body: str, headers: Mapping[str, str]) -> Failure:
        return _refusal(status, headers)

    def _unwritable(self) -> OptionError:
        return OptionError(
            f"{self.describe()} is on the Hugging Face Hub, which is only read. Write to a folder, and "
            "send that with `hf upload`."
        )


def _entry(item: Mapping[str, Any]) -> Entry | None:
    return Entry(item["path"], int(item["size"]), str(item["oid"])) if item["type"] == "file" else None


def _ask(request: Callable[[], T]) -> T:
    """Make one try through huggingface_hub, whose errors become what a `Retrier` takes."""
    try:
        return request()
    except ShardkitError:
        raise
    except errors.OfflineModeIsEnabled:
        failure = Failure("HF_HUB_OFFLINE is set. Unset it")
    except errors.HfHubHTTPError as error:
        failure = _refusal(error.response.status_code, error.response.headers)
        failure = failure._replace(cause=_CAUSES.get(type(error), failure.cause))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        failure = failures.from_error(error)
    except (ValueError, LookupError, TypeError, AttributeError):
        failure = Failure("the answer is not the Hub's. Check HF_ENDPOINT and any proxy")
    raise FailedError(failure)


def _refusal(status: int, headers: Mapping[str, str]) -> Failure:
    failure = failures.from_answer(status, "", headers)
    if status == 429 and (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        failure = failure._replace(wait=max(failure.wait, limit.reset_in_seconds + 1))  # It is rounded down.
    # Only listed files are asked for, so a 404 is the Hub's failure and never a missing file.
    return failure._replace(cause=_CAUSES.get(status, failure.cause), missing=False)
