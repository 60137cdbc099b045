"""A hub on loopback that serves folders, and fails on demand.

Like the real one, it sends requests for weights on to a storage server of another origin.
"""

import hashlib
import json
import re
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

TOKEN = "hf_made_up_for_the_tests"
_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve|blob)/([^/]+)/?(.*)")


class Request(NamedTuple):
    kind: str
    revision: str
    name: str
    authorization: str | None


class Hub:
    def __init__(self):
        self.commits, self.main = {}, {}
        self.gated = set()
        self.requests = []
        self.weight_bytes = 0
        # One for each coming request to the storage, then `habit` for the rest. None is a right answer.
        self.faults = deque()
        self.habit = None
        # An address stays valid for this many requests.
        self.uses_of_an_address = 10**9
        self.addresses = []
        self.down = False
        self.lock = threading.Lock()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, hub_id, folder):
        commit = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.main[hub_id] = commit
        return commit

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def environment(self, cache):
        """What makes a new process use this hub."""
        names = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN": TOKEN,
        }
        return names | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        route = _ROUTE.fullmatch(address.path)
        if hub.down or route is None:
            return self.answer(502 if hub.down else 404)
        hub_id, kind, revision, name = map(unquote, route.groups())
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(kind, revision, name, authorization))
        if kind == "blob":
            return self.send_weights(hub, hub.commits[revision][name], int(address.query))
        commit = hub.main.get(hub_id) if revision == "main" else revision
        if hub_id not in hub.main:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "revision":
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return self.answer(
                200, body=json.dumps({"id": hub_id, "sha": commit, "siblings": siblings}).encode()
            )
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
            return self.answer(200, body=json.dumps(tree).encode())
        if hub_id in hub.gated and authorization != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        tag = hashlib.sha1(f"{commit}{name}".encode()).hexdigest()
        headers = {
            "X-Repo-Commit": commit,
            "ETag": tag,
            "X-Linked-Etag": tag,
            "X-Linked-Size": len(files[name]),
        }
        if not name.endswith((".safetensors", ".bin")):
            return self.answer(200, headers, files[name])
        with hub.lock:
            hub.addresses.append(hub.uses_of_an_address)
            location = f"{hub.storage_url}/{hub_id}/blob/{commit}/{name}?{len(hub.addresses) - 1}"
        return self.answer(302, headers | {"Location": location})

    def send_weights(self, hub, content, address):
        with hub.lock:
            fault = hub.faults.popleft() if hub.faults else hub.habit
            hub.addresses[address] -= 1
            if hub.addresses[address] < 0:
                fault = (403, {})
        if isinstance(fault, tuple):
            return self.answer(*fault)
        self.close_connection = fault in ("hang up", "cut")
        if fault == "hang up":
            return None
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        status, headers, body = 200, {}, memoryview(content)
        if wanted and fault != "ignore range":
            start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            if start >= stop:
                return self.answer(416)
            start += fault == "later range"
            stop = (start + stop + 1) // 2 if fault == "shorter range" else stop
            size = len(content) + (fault == "other size")
            status, headers, body = (
                206,
                {"Content-Range": f"bytes {start}-{stop - 1}/{size}"},
                body[start:stop],
            )
        with hub.lock:
            hub.weight_bytes += len(body) // (2 if fault == "cut" else 1)
        return self.answer(status, headers, body, cut=fault == "cut")

    def answer(self, status, headers=None, body=b"", *, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
