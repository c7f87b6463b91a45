"""Stands between the client and a store, and behaves as real stores are documented to: late, slow or failing."""

import contextlib
import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# What else `before` may return: the store does its work, and then the connection breaks.
NO_ANSWER, HALF_AN_ANSWER = "no answer", "half an answer"


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # a client that gave up


@contextlib.contextmanager
def proxy(store, before):
    """`before(request)` may wait, or return a status, with or without a body. Gives a function from names to URIs."""
    target = re.search(r"endpoint_override=([^&]+)", store.uri(""))[1]
    finished_uploads = {}  # Google's store answers for these as before, and its emulator forgets them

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

        def ask_the_store(self, body):
            with contextlib.closing(http.client.HTTPConnection(target)) as connection:
                own = {k: v for k, v in self.headers.items() if k.lower() not in ("transfer-encoding", "expect")}
                connection.request(self.command, self.path, body, own)
                answer = connection.getresponse()
                content = answer.read()
            length = answer.getheader("Content-Length", "0") if self.command == "HEAD" else len(content)
            dropped = ("connection", "transfer-encoding", "content-length")
            if answer.getheader("Range") == "bytes=0-0":  # the emulator claims a byte of an upload that has none
                dropped += ("range",)
            headers = [(k, v) for k, v in answer.getheaders() if k.lower() not in dropped]
            return answer.status, [*headers, ("Content-Length", length)], content

        def forward(self):
            body, fault = self.body(), before(self)
            if fault in (None, NO_ANSWER, HALF_AN_ANSWER):
                status, headers, content = finished_uploads.get(self.path) or self.ask_the_store(body)
                if status == 200 and "upload_id=" in self.path:
                    finished_uploads[self.path] = status, headers, content
                self.close_connection |= fault is not None
            else:
                status, content = fault if isinstance(fault, tuple) else (fault, b"")
                headers = [("Content-Length", len(content))]
            if fault != NO_ANSWER:
                self.send_response_only(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if fault == HALF_AN_ANSWER else content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda name: store.uri(name).replace(target, f"127.0.0.1:{server.server_port}")
        server.shutdown()
