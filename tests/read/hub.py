"""A stand-in for the Hugging Face Hub on loopback. It serves folders as datasets, and notes each request."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_secretsecretsecret"
_API = re.compile(r"/api/datasets/(?P<name>[^/]+/[^/]+)(/(?P<verb>revision|tree)/(?P<revision>[^/]+))?/?")
_FILE = re.compile(r"/datasets/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        asked = (_API.fullmatch(path) or _FILE.fullmatch(path)).groupdict()
        name, revision = asked["name"], unquote(asked["revision"] or "main")
        hub.requests.append(asked.get("verb") or unquote(asked.get("path", "revision")))
        if hub.refusals and "path" in asked:
            hub.refusals -= 1
            return self.answer(429, RateLimit='"resolvers";r=0;t=0')
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name.startswith("gated/") and asked.get("verb") != "tree" and "path" in asked and not is_known:
            return self.answer(401, X_Error_Code="GatedRepo")
        if name not in hub.datasets or (name.startswith("private/") and not is_known):
            return self.answer(401, X_Error_Code="RepoNotFound")
        commit = hub.datasets[name].get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        folder = hub.commits[commit]
        if "path" in asked:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.answer(206, (folder / unquote(asked["path"])).read_bytes()[start : last + 1])
        if asked["verb"] != "tree":
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
        files = {str(own.relative_to(folder)): own.read_bytes() for own in folder.rglob("*") if own.is_file()}
        listed = [
            {"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in files.items()
        ]
        return self.answer(200, json.dumps(listed).encode())


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.datasets, self.commits, self.requests, self.refusals = {}, {}, [], 0
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def push(self, name, folder, revision="main"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits[commit], self.datasets.setdefault(name, {})[revision] = folder, commit
        return commit


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        yield hub
        hub.shutdown()
