"""A hub on loopback that serves folders, and fails on demand.

Like the real one, it sends requests for weights on to a storage server of another origin. With `xet` set,
the weights are also offered by the Xet protocol, as one xorb of uncompressed chunks for each file.
"""

import hashlib
import json
import re
import struct
import threading
import time
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

TOKEN = "hf_made_up_for_the_tests"
_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve|blob)/([^/]+)/?(.*)")
_XET_ROUTE = re.compile(r"/api/models/[^/]+/[^/]+/(xet-read-token)/(.*)|/v1/(reconstructions|xorbs)/(\w+)")
_CHUNK = 64 << 10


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
        # Keeps those faults for downloads, so that headers are read in peace.
        self.spares_ranges = False
        # An address stays valid for this many requests.
        self.uses_of_an_address = 10**9
        self.addresses = []
        self.down = False
        # For a kind of request, or (kind, file name, method), the statuses of the coming answers.
        self.refusals = defaultdict(deque)
        self.xet = False
        self.xet_files = {}
        # Set once a body has stopped halfway, under the fault "stall".
        self.stalled = threading.Event()
        self.closed = threading.Event()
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
        self.closed.set()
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
        xet = {
            "HF_HUB_DISABLE_XET": str(int(not self.xet)),
            "HF_XET_CACHE": f"{cache}/xet",
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
        }
        return names | xet | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def entry(self, commit, name):
        """A file's part of a listing, in the words of both kinds of listing."""
        content = self.commits[commit][name]
        size, tag = len(content), hashlib.sha1(f"{commit}{name}".encode()).hexdigest()
        entry = {"type": "file", "path": name, "rfilename": name, "size": size, "oid": tag, "blobId": tag}
        if self.xet and name.endswith(".safetensors"):
            digest = hashlib.sha256(content).hexdigest()
            self.xet_files[digest] = content
            entry |= {
                "xetHash": digest,
                "lfs": {"oid": digest, "sha256": digest, "size": size, "pointerSize": 1},
            }
        return entry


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
        if not hub.down and (xet := _XET_ROUTE.fullmatch(address.path)):
            return self.send_xet(hub, *filter(None, xet.groups()))
        if hub.down or route is None:
            return self.answer(502 if hub.down else 404)
        hub_id, kind, revision, name = map(unquote, route.groups())
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(kind, revision, name, authorization))
        if self.refused(hub, kind, name):
            return None
        if kind == "blob":
            return self.send_weights(hub, hub.commits[revision][name], int(address.query))
        commit = hub.main.get(hub_id) if revision == "main" else revision
        if hub_id not in hub.main:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "revision":
            siblings = [hub.entry(commit, name) for name in files]
            return self.answer(
                200, body=json.dumps({"id": hub_id, "sha": commit, "siblings": siblings}).encode()
            )
        if kind == "tree":
            tree = [hub.entry(commit, name) for name in files]
            return self.answer(200, body=json.dumps(tree).encode())
        if hub_id in hub.gated and authorization != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        entry = hub.entry(commit, name)
        tag = entry.get("xetHash", entry["oid"])
        headers = {
            "X-Repo-Commit": commit,
            "ETag": tag,
            "X-Linked-Etag": tag,
            "X-Linked-Size": len(files[name]),
        }
        if "xetHash" in entry:
            refresh = f"{hub.url}/api/models/{hub_id}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": tag, "X-Xet-Refresh-Route": refresh}
        if not name.endswith((".safetensors", ".bin")):
            return self.answer(200, headers, files[name])
        with hub.lock:
            hub.addresses.append(hub.uses_of_an_address)
            location = f"{hub.storage_url}/{hub_id}/blob/{commit}/{name}?{len(hub.addresses) - 1}"
        return self.answer(302, headers | {"Location": location})

    def refused(self, hub, kind, name):
        with hub.lock:
            coming = hub.refusals[kind, name, self.command] or hub.refusals[kind]
            status = coming.popleft() if coming else None
        if status:
            self.answer(status, {"Retry-After": "0"})
        return bool(status)

    def send_xet(self, hub, kind, name):
        hub.requests.append(Request(kind, "", name, self.headers["Authorization"]))
        if self.refused(hub, kind, name):
            return None
        if kind == "xet-read-token":
            url, token, expiry = hub.storage_url, "for_the_storage", int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": expiry}
            return self.answer(
                200, headers, json.dumps({"casUrl": url, "accessToken": token, "exp": expiry}).encode()
            )
        content = hub.xet_files[name]
        chunks = [content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK)]
        # Before each chunk: version, stored length, compression and length, in 1, 3, 1 and 3 bytes.
        xorb = b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)
        with hub.lock:
            hub.addresses.append(hub.uses_of_an_address)
        if kind == "xorbs":
            return self.send_weights(hub, xorb, -1)
        first = int(re.match(r"bytes=(\d+)", self.headers["Range"] or "bytes=0")[1])
        if first >= len(content):
            return self.answer(416)
        everything = {"start": 0, "end": len(chunks)}
        place = {"url": f"{hub.storage_url}/v1/xorbs/{name}", "url_range": {"start": 0, "end": len(xorb) - 1}}
        reconstruction = {
            "offset_into_first_range": first,
            "terms": [{"hash": name, "unpacked_length": len(content), "range": everything}],
            "fetch_info": {name: [place | {"range": everything}]},
        }
        return self.answer(200, body=json.dumps(reconstruction).encode())

    def send_weights(self, hub, content, address):
        with hub.lock:
            is_spared = hub.spares_ranges and address >= 0 and (self.headers["Range"] or "-")[-1] != "-"
            fault = None if is_spared else hub.faults.popleft() if hub.faults else hub.habit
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
        if fault in ("stall", "slow") and len(body) > _CHUNK:
            self.answer(status, headers, body, cut=True)
            hub.stalled.set()
            hub.closed.wait(0.7 if fault == "slow" else None)
            return self.wfile.write(body[len(body) // 2 :])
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
