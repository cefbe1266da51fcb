"""A stub of Cloud Storage's JSON API on 127.0.0.1, with the one bucket `bucket`.

It enforces generations, pages its listings, and serves ranges and `Content-Encoding: gzip`.
"""

import base64
import gzip
import hashlib
import itertools
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"
_ROUTE = re.compile(r"/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.+))?)?/?$")


@dataclass(frozen=True)
class Stored:
    content: bytes
    details: dict


class GcsStub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}
        self.numbers, self.lock = itertools.count(1_700_000_000_000_000), threading.RLock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.counts = Counter()
        """The number of requests of each kind. `listed` counts the entries that listings returned."""
        self.page_size = 1000
        self.always_decodes = False
        """Whether gzip content is decompressed even for a client that accepts it."""
        self.loses_answer = lambda name: False
        """Called after each write. If it returns true, the client gets an error although the write succeeded."""

    def put(self, name, content, **details):
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"
        details |= {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(next(self.numbers)),
            "metageneration": "1",
            "updated": now,
            "timeCreated": now,
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
        }
        with self.lock:
            self.objects[name] = Stored(content, details)
        return details

    def handle_error(self, *_):
        """Ignore errors, since gcsfs hangs up on requests that it no longer needs."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if not self._parse():
            return
        if not self.route["objects"]:
            self._answer(200, {"name": BUCKET})
        elif self.name is None:
            self._list()
        else:
            self._get()

    def do_POST(self):
        if not self._parse():
            return
        if "/rewriteTo/" in (self.name or ""):
            self._copy(*self.name.split(f"/rewriteTo/b/{BUCKET}/o/"))
        elif "upload_id" in self.query:
            self._continue_upload()
        elif self.query.get("uploadType") == "resumable":
            self._start_upload()
        else:
            self._upload_whole()

    def do_PUT(self):
        self.do_POST()

    def do_DELETE(self):
        if not self._parse():
            return
        if "upload_id" in self.query:
            self._answer(499)
            return
        with self.server.lock:
            found = self.server.objects.pop(self.name, None)
        if found:
            self._answer(204)
        else:
            self._fail(404, "No such object")

    def _parse(self):
        """Read the request. Answer it, and return False, if it is not for the bucket."""
        url = urlsplit(self.path)
        self.query, self.route = dict(parse_qsl(url.query, keep_blank_values=True)), _ROUTE.search(url.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not self.route or self.route["bucket"] != BUCKET:
            self._fail(404, "The specified bucket does not exist.")
            return False
        self.name = self.route["name"] and unquote(self.route["name"])
        return True

    def _list(self):
        stub, prefix, delimiter = self.server, self.query.get("prefix", ""), self.query.get("delimiter")
        with stub.lock:
            below = {name: stored.details for name, stored in stub.objects.items() if name.startswith(prefix)}
        entries = {}
        for name, details in below.items():
            if delimiter and delimiter in name[len(prefix) :]:
                entries[name[: name.index(delimiter, len(prefix)) + 1]] = None
            else:
                entries[name] = details
        names = sorted(name for name in entries if name > self.query.get("pageToken", ""))
        page = names[: min(int(self.query.get("maxResults") or stub.page_size), stub.page_size)]
        stub.counts.update(list=1, listed=len(page))
        answer = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
        }
        self._answer(200, answer | ({"nextPageToken": page[-1]} if len(page) < len(names) else {}))

    def _get(self):
        wants_content, stored = self.query.get("alt") == "media", self.server.objects.get(self.name)
        self.server.counts["content" if wants_content else "details"] += 1
        if stored is None:
            self._fail(404, "No such object")
        elif not wants_content:
            self._answer(200, stored.details)
        elif stored.details.get("contentEncoding") != "gzip":
            self._send_range(stored.content, {})
        elif "gzip" in self.headers.get("Accept-Encoding", "") and not self.server.always_decodes:
            self._send_range(stored.content, {"Content-Encoding": "gzip"})
        else:
            self._answer(200, gzip.decompress(stored.content))  # Any range is ignored.

    def _send_range(self, content, headers):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            self._answer(200, content, headers)
            return
        first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
        if first >= len(content):
            self._fail(416, "Request range not satisfiable")
            return
        headers = headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        self._answer(206, content[first : last + 1], headers)

    def _upload_whole(self):
        boundary = b"--" + re.search(r'boundary="?([^";]+)', self.headers["Content-Type"])[1].encode()
        newline = b"\r\n" if self.body.startswith(boundary + b"\r\n") else b"\n"
        details, content = (part.partition(newline * 2)[2] for part in self.body.split(boundary)[1:3])
        self._commit(json.loads(details)["name"], content.removesuffix(newline), self.query)

    def _start_upload(self):
        upload = str(next(self.server.numbers))
        self.server.uploads[upload] = self.query.get("name") or json.loads(self.body)["name"], bytearray(), self.query
        place = f"{self.server.address}{urlsplit(self.path).path}?uploadType=resumable&upload_id={upload}"
        self._answer(200, headers={"Location": place})

    def _continue_upload(self):
        name, content, query = self.server.uploads[self.query["upload_id"]]
        content += self.body
        if self.headers["Content-Range"].rpartition("/")[2] != str(len(content)):
            self._answer(308, headers={"Range": f"bytes=0-{len(content) - 1}"})
        else:
            self._commit(name, bytes(content), query)

    def _copy(self, source, target):
        found = self.server.objects.get(source)
        if found is None:
            self._fail(404, "No such object")
            return
        self.server.counts["copied"] += 1
        self._answer(200, {"done": True, "resource": self.server.put(target, found.content)})

    def _commit(self, name, content, query):
        stub = self.server
        with stub.lock:
            generation = stub.objects[name].details["generation"] if name in stub.objects else "0"
            allowed = query.get("ifGenerationMatch", generation) == generation
            details = stub.put(name, content) if allowed else None
            stub.counts["written" if allowed else "refused"] += 1
        if not allowed:
            self._fail(412, "At least one of the pre-conditions you specified did not hold.")
        elif stub.loses_answer(name):
            self._fail(503, "We encountered an internal error. Please try again.")
        else:
            self._answer(200, details)

    def _fail(self, status, message):
        self._answer(status, {"error": {"code": status, "message": message}})

    def _answer(self, status, content=b"", headers=None):
        headers = dict(headers or {})
        if isinstance(content, dict):
            content, headers["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
