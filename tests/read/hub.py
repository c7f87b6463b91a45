"""A stand-in for the Hugging Face Hub on loopback. It serves folders as datasets, and notes each request.

Like the Hub, it keeps connections open, pages its listings, and sends a large file's reader on to a signed address.
"""

import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN, STALL = "hf_secretsecretsecret", "stall"
_API = re.compile(r"/api/datasets/(?P<name>[^/]+/[^/]+)/(?P<verb>\w+)(/(?P<revision>[^/]+)(/(?P<path>.+))?)?")
_FILE = re.compile(r"/datasets/(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
_LARGE_BYTES = 10_000


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, content=b"", **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def send_range(self, file):
        content, (start, last) = file.read_bytes(), map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= len(content):
            return self.answer(416)
        last = min(last, len(content) - 1)
        return self.answer(206, content[start : last + 1], Content_Range=f"bytes {start}-{last}/{len(content)}")


class StorageHandler(Handler):
    def do_GET(self):
        storage = self.server
        storage.saw_a_token |= "Authorization" in self.headers
        file, uses = storage.signed[self.path]
        if not next(uses, None):
            return self.answer(403)
        storage.served += 1
        return self.send_range(file)


class HubHandler(Handler):
    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        asked = (_API.fullmatch(url.path) or _FILE.fullmatch(url.path)).groupdict()
        name, verb, revision, path = (unquote(asked[key] or "") for key in ("name", "verb", "revision", "path"))
        fault = hub.faults.pop(len(hub.requests), None)
        hub.requests.append(path if verb == "resolve" else verb)
        if fault:
            return hub.has_ended.wait() if fault == STALL else self.answer(fault)
        if hub.refusals and verb == "resolve":
            hub.refusals -= 1
            return self.answer(429, RateLimit='"resolvers";r=0;t=0')
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name.startswith("gated/") and verb == "resolve" and not is_known:
            return self.answer(401, X_Error_Code="GatedRepo")
        if name not in hub.datasets or (name.startswith("private/") and not is_known):
            return self.answer(401, X_Error_Code="RepoNotFound")
        if verb == "refs":
            refs = [{"name": own} for own in hub.datasets[name]]
            return self.answer(200, {"branches": [{"name": "main"}], "tags": refs})
        commit = hub.datasets[name].get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if verb == "revision":
            return self.answer(200, {"id": name, "sha": commit})
        target = hub.commits[commit] / path
        if not (target.is_dir() if verb == "tree" else target.is_file()):
            return self.answer(404, X_Error_Code="EntryNotFound")
        return self.send_page(hub.commits[commit], target, url) if verb == "tree" else self.send_file(target)

    def send_page(self, root, folder, url):
        hub, query = self.server, dict(parse_qsl(url.query))
        every, at = sorted(folder.glob("**/*" if query["recursive"] == "true" else "*")), int(query.get("cursor", 0))
        listed = [
            {"path": str(own.relative_to(root)), "size": own.stat().st_size}
            | (
                {"type": "file", "oid": hashlib.sha1(own.read_bytes()).hexdigest()}
                if own.is_file()
                else {"type": "directory"}
            )
            for own in every[at : at + hub.page]
        ]
        following = f"{hub.endpoint}{url.path}?recursive={query['recursive']}&cursor={at + hub.page}"
        return self.answer(200, listed, **({"Link": f'<{following}>; rel="next"'} if every[at + hub.page :] else {}))

    def send_file(self, file):
        hub = self.server
        if file.stat().st_size < _LARGE_BYTES:
            return self.send_range(file)
        signature = f"/file?signature={next(hub.storage.numbers)}"
        hub.storage.signed[signature] = file, itertools.repeat(True, hub.uses_of_an_address)
        return self.answer(302, Location=hub.storage.endpoint + signature)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # A client has given up.


class Hub(Server):
    """`faults` has a status, or STALL, by the number of the request that gets it."""

    def __init__(self, storage):
        super().__init__(HubHandler)
        self.storage, self.has_ended = storage, threading.Event()
        self.datasets, self.commits, self.requests, self.faults = {}, {}, [], {}
        self.refusals, self.connections, self.page, self.uses_of_an_address = 0, 0, 1000, 1000

    def push(self, name, folder, revision="main"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits[commit], self.datasets.setdefault(name, {})[revision] = folder, commit
        return commit


@contextlib.contextmanager
def serving():
    with Server(StorageHandler) as storage, Hub(storage) as hub:
        storage.signed, storage.numbers, storage.served, storage.saw_a_token = {}, itertools.count(), 0, False
        yield hub
        hub.has_ended.set()
        hub.shutdown(), storage.shutdown()
