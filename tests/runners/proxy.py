"""Stands between the client and an emulator, and behaves as real stores are documented to: late, slow or failing."""

import contextlib
import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # a client that gave up


@contextlib.contextmanager
def proxy(store, before):
    """`before(request)` may wait, or return a status to answer with. Gives a function from names to URIs."""
    target = re.search(r"endpoint_override=([^&]+)", store.uri(""))[1]

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def forward(self):
            body, status, headers, content = self.body(), before(self), [("Content-Length", "0")], b""
            if not status:
                with contextlib.closing(http.client.HTTPConnection(target)) as connection:
                    own = {k: v for k, v in self.headers.items() if k.lower() not in ("transfer-encoding", "expect")}
                    connection.request(self.command, self.path, body, own)
                    answer = connection.getresponse()
                    status, content = answer.status, answer.read()
                    length = answer.getheader("Content-Length", "0") if self.command == "HEAD" else len(content)
                    dropped = ("connection", "transfer-encoding", "content-length")
                    headers = [(k, v) for k, v in answer.getheaders() if k.lower() not in dropped] + [
                        ("Content-Length", length)
                    ]
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda name: store.uri(name).replace(target, f"127.0.0.1:{server.server_port}")
        server.shutdown()
