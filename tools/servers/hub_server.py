"""A stand-in on loopback for the Hugging Face Hub and its download host, with one dataset.

Its routes, headers and errors are those that huggingface_hub's source asks for and reads.
"""

import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from tools.servers.web_server import WebServer, ranged

_ROUTE = re.compile(
    r"(?:/api/datasets/(?P<api>[^/]+/[^/]+)(?:/(?P<verb>revision|tree)/(?P<at>[^/]+))?"
    r"|(?:/datasets/(?P<files>[^/]+/[^/]+)/resolve|/api/resolve-cache/datasets/(?P<cached>[^/]+/[^/]+))"
    r"/(?P<of>[^/]+))(?:/(?P<path>.*))?"
)


class Hub:
    """`access` is "public", "gated" or "private". Tars are large files, which the download host serves."""

    def __init__(self, repository, token):
        self.repository, self.token, self.access = repository, token, "public"
        self.page_size = 1000
        self.signature = 1  # Raising it makes every signed address expire.
        self._commits, self._revisions, self._large = {}, {}, {}
        self.site, self.downloads = WebServer(self.respond), WebServer(self.download)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.site, self.downloads:
            pass

    def push(self, folder, revision="main"):
        """Commit a folder's files, and return the commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        held = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"%d" % len(self._commits)).hexdigest()
        self._commits[commit], self._revisions[revision] = held, commit
        return commit

    def respond(self, request):
        url = urlsplit(request.path)
        if not (route := _ROUTE.fullmatch(url.path)):
            return 404, {}, b""
        repository, sent = (
            route["api"] or route["files"] or route["cached"],
            request.headers.get("authorization"),
        )
        if sent not in (None, f"Bearer {self.token}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if repository != self.repository or (self.access == "private" and not sent):
            return _refusal(404 if sent else 401, "RepoNotFound")
        revision, path = unquote(route["at"] or route["of"] or "main"), unquote(route["path"] or "")
        if (commit := self._revisions.get(revision, revision)) not in self._commits:
            return _refusal(404, "RevisionNotFound")
        if route["verb"] == "tree":
            return self._tree(url, self._commits[commit], path)
        if route["api"]:
            return 200, {}, json.dumps({"id": repository, "sha": commit}).encode()
        if self.access == "gated" and not sent:
            return _refusal(401, "GatedRepo")
        return self._resolve(request, commit, path, cached=bool(route["cached"]))

    def download(self, request):
        url = urlsplit(request.path)
        if parse_qs(url.query).get("Signature") != [f"signed{self.signature}"]:
            return 403, {}, b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>"
        if (bound := parse_qs(url.query).get("Range")) and bound != [request.headers.get("range")]:
            return 403, {}, b"Auth failed: invalid range"
        return ranged(request, self._large[url.path[1:]])

    def _resolve(self, request, commit, path, cached):
        if (data := self._commits[commit].get(path)) is None:
            return _refusal(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit}
        if path.endswith(".tar"):
            self._large[digest := hashlib.sha256(data).hexdigest()] = data
            # An address that was asked for with a Range serves only that range.
            signed = {"Signature": f"signed{self.signature}", "Range": request.headers.get("range", "")}
            location = f"{self.downloads.endpoint}/{digest}?{urlencode(signed)}"
            return (
                302,
                headers | {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data), "Location": location},
                b"",
            )
        if not cached:
            location = f"/api/resolve-cache/datasets/{self.repository}/{commit}/{quote(path)}"
            return 307, headers | {"Location": location}, b""
        status, more, body = ranged(request, data)
        return status, headers | more, body

    def _tree(self, url, held, folder):
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        items = {path: _file(path, data) for path, data in held.items()}
        for parent in {str(parent) for path in held for parent in PurePosixPath(path).parents[:-1]}:
            items[parent] = {"type": "directory", "path": parent, "size": 0, "oid": "0" * 40}
        depth = ".+" if query.get("recursive", "").lower() == "true" else "[^/]+"
        inside = [
            items[path]
            for path in sorted(items)
            if re.fullmatch(re.escape(folder and f"{folder}/") + depth, path)
        ]
        if folder and not inside:
            return _refusal(404, "EntryNotFound")
        start, headers = int(query.get("cursor", 0)), {}
        if (stop := start + self.page_size) < len(inside):
            headers["Link"] = (
                f'<{self.site.endpoint}{url.path}?{urlencode(query | {"cursor": stop})}>; rel="next"'
            )
        return 200, headers, json.dumps(inside[start:stop]).encode()


def _file(path, data):
    item = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}}
    return item | large if path.endswith(".tar") else item


def _refusal(status, code):
    return status, {"X-Error-Code": code}, b""
