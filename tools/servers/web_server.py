"""A web server on loopback that answers with whatever a function returns."""

import re
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tools.servers.fault_proxy import Request


class WebServer(ThreadingHTTPServer):
    """`respond` takes a Request and returns (status, headers, body). `context` is for TLS.

    The body goes out in chunks if the headers have a Transfer-Encoding, and with a Content-Length otherwise.
    """

    request_queue_size = 256

    def __init__(self, respond, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.respond, self.requests = respond, []
        self.endpoint = f"{'https' if context else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # Clients hang up on answers that they do not want.
            super().handle_error(request, address)


def ranged(request, data, most=sys.maxsize):
    """The answer with `data`, or with up to `most` bytes of the range that the request asks for."""
    headers = {"ETag": f'"{zlib.crc32(data):x}"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
        return 200, headers, data
    if (start := int(span[1])) >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    body = data[start : min(int(span[2] or len(data)) + 1, start + most)]
    return 206, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(data)}"}, body


def files(root):
    """A `respond` that serves a folder."""

    def respond(request):
        path = Path(root, unquote(urlsplit(request.path).path).lstrip("/"))
        return ranged(request, path.read_bytes()) if path.is_file() else (404, {}, b"Not Found")

    return respond


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        request = Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        self.rfile.read(int(request.headers.get("content-length", 0)))
        self.server.requests.append(request)
        status, headers, body = self.server.respond(request)
        if "Transfer-Encoding" in headers:
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        else:
            headers = {"Content-Length": len(body)} | headers
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *details):
        pass
