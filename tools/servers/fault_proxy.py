"""A loopback HTTP proxy that delays, counts and breaks the requests to a loopback server.

As a command it prints its own endpoint, and runs until its standard input closes:

    python -m tools.servers.fault_proxy http://127.0.0.1:9000 --latency 0.03
"""

import argparse
import contextlib
import http.client
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # names in lower case
    sent: int = 0  # bytes of body in the answer


class FaultProxy:
    """`fault` is called with each Request, and returns None or what to do in place of answering:

    "503"; "reset" the connection; send a "short" body; "stall" half way through the body; "hang" before the
    answer; "lose" the answer after the server has acted; or (status, headers, body) to answer with.
    """

    def __init__(self, upstream, *, latency=0.0):
        self.upstream = urlsplit(upstream).netloc
        self.latency = latency
        self.fault = lambda request: None
        self.requests = []
        self.closed = threading.Event()
        self.connections = set()
        self._port = 0
        self._server = None
        self.start()
        self.endpoint = f"http://127.0.0.1:{self._port}"

    def fail(self, *faults, when=lambda request: True):
        """Break the next requests that `when` accepts, one fault each. Returns the faults still to come."""
        left, lock = list(faults), threading.Lock()

        def fault(request):
            with lock:
                return left.pop(0) if left and when(request) else None

        self.fault = fault
        return left

    def start(self):
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.proxy = self
        self._port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """An outage: drop every connection and refuse new ones, until `start`."""
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.closed.set()
        self.stop()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # Clients hang up on faults.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        proxy = self.server.proxy
        self.upstream = http.client.HTTPConnection(proxy.upstream)
        proxy.connections.add(self.connection)
        try:
            super().handle()
        finally:
            proxy.connections.discard(self.connection)
            self.upstream.close()

    def relay(self):
        proxy = self.server.proxy
        upload = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        proxy.requests.append(request)
        fault = proxy.fault(request)
        time.sleep(proxy.latency)
        if fault == "503":
            fault = (503, {}, b"<Error><Code>SlowDown</Code></Error>")
        if isinstance(fault, tuple):
            status, headers, body = fault
            return self.answer(request, status, {"Content-Length": len(body), **headers}.items(), body)
        if fault not in ("reset", "hang"):
            # The Host header goes through unchanged, because it is signed.
            self.upstream.request(self.command, self.path, upload or None, dict(self.headers))
            response = self.upstream.getresponse()
            body = response.read()
            headers = [(k, v) for k, v in response.getheaders() if k.lower() != "transfer-encoding"]
            if response.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(body)))
            if fault is None:
                return self.answer(request, response.status, headers, body)
            if fault != "lose":
                self.answer(request, response.status, headers, body[: len(body) // 2])
        self.close_connection = True
        if fault in ("stall", "hang"):
            proxy.closed.wait()
        elif fault != "short":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, request, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(body)
            self.wfile.write(body)

    def log_message(self, *details):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("upstream", help="the server's endpoint")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each request")
    args = parser.parse_args()
    with FaultProxy(args.upstream, latency=args.latency) as running:
        print(running.endpoint, flush=True)
        sys.stdin.read()
