"""An engine in a thread of the test. It answers any request for any model, and notes what it got."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from fleetsim.stack import free_port


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class StubEngine(ThreadingHTTPServer):
    """It has `/health` and `/v1/models`. `seen` has the POSTs and upgrades that came through Envoy."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, model="tiny", owned_by="vllm"):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.card = {"id": model, "owned_by": owned_by}
        self.status = self.health = 200
        self.status_of = lambda path, headers, body: self.status
        """A test may replace it. It also answers the router's own probes."""
        self.answer = {}
        self.role = "both"
        self.seen = []
        self.goes_on = threading.Event()
        """A request with the header `x-stall` waits for this. With `stalls`, so does every other."""
        self.stalls = False
        self.crashes_on, self.crashes = None, 0
        """A body with these bytes gets no answer, and its connection is closed."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A killed router leaves broken connections behind."""

    def entry(self, **more):
        return {"address": self.address, "expect_events": False, "role": self.role, **more}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        engine = self.server
        if "upgrade" in self.headers:
            self.do_POST()
        elif self.path == "/v1/models":
            self._send(200, {"data": [engine.card]})
        else:
            self._send(engine.health if self.path in ("/health", "/ready") else 404, {})

    def do_POST(self):
        body = self._read_body()
        if "x-forwarded-for" in self.headers:
            self.server.seen.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        if self.server.crashes_on and self.server.crashes_on in body:
            self.server.crashes += 1
            self.close_connection = True
            return
        if "x-stall" in self.headers or (self.server.stalls and "tokenize" not in self.path):
            self.server.goes_on.wait()
        status = 404 if "tokenize" in self.path else self.server.status_of(self.path, self.headers, body)
        self._send(status, self.server.answer)

    def _read_body(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, status, answer):
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(data)))
        self.send_header("x-fake-endpoint", self.server.address)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
