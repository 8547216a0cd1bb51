"""An emulator of Google Cloud Storage on loopback, with delays and faults.

It serves the part of the JSON API that gcsfs, TensorStore and Orbax use. Any bucket
name works, and objects live in memory.
"""

import base64
import collections
import datetime
import email
import functools
import hashlib
import http.server
import itertools
import json
import os
import re
import threading
import time
import urllib.parse
import uuid

import fsspec.config

SCHEMES = "gs", "s3"


def _timestamp(seconds):
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Storage:
    """What the servers share. The attributes may be changed while one runs.

    Attributes:
      latency: The seconds that each request takes.
      fault: Takes a request's method and URL, and gives an HTTP error or None.
      counts: The requests so far.
      clock: Gives the time at which `put` writes an object.
    """

    def reset(self):
        self.latency, self.speed, self.fault = 0, float("inf"), lambda method, url: None
        self.counts = collections.Counter()
        self.clock = time.time

    def upload(self, folder, url):
        for path in (x for x in folder.rglob("*") if x.is_file()):
            name = f"{url.partition('://')[2]}/{path.relative_to(folder)}"
            self.put(name, path.read_bytes())
        return url

    def download(self, url, folder):
        for name, data in self.under(url).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


class Emulator(Storage, http.server.ThreadingHTTPServer):
    """The server for gs://. It also counts the bytes that are downloaded.

    Attributes:
      objects: The bytes and the description of each object, by "bucket/name".
      speed: The bytes a second of each download.
      bandwidth: The bytes a second of all its uploads and downloads together.
      keeps_folders: Whether folders outlive their objects, as with a hierarchical
        namespace.
    """

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}
        self.lock, self.generations = threading.Lock(), itertools.count(1)
        self.bandwidth, self._free_at = float("inf"), 0
        self.reset()

    def reset(self):
        super().reset()
        self.keeps_folders, self.folders = False, set()

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""

    def carry(self, size):
        """Waits until so many bytes have had their turn on the link."""
        with self.lock:
            end = max(self._free_at, time.monotonic()) + size / self.bandwidth
            self._free_at = end
        time.sleep(max(end - time.monotonic(), 0))

    def create(self, name):
        return f"gs://{name}"

    def under(self, url):
        """The bytes of each object below a URL, by relative name."""
        prefix = f"{url.removeprefix('gs://')}/"
        items = list(self.objects.items())
        return {k[len(prefix) :]: x[0] for k, x in items if k.startswith(prefix)}

    def delete(self, path):
        del self.objects[path]

    def put(self, path, data):
        bucket, _, name = path.partition("/")
        now = _timestamp(self.clock())
        info = {"kind": "storage#object", "bucket": bucket, "name": name}
        info |= {"size": str(len(data)), "generation": str(next(self.generations))}
        info |= {"md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode()}
        self.objects[path] = data, info | {"updated": now, "timeCreated": now}
        if self.keeps_folders:
            self.folders.add(path.rpartition("/")[0] + "/")
        return self.objects[path][1]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(server.latency)
        if self.body:
            server.carry(len(self.body))
        with server.lock:
            server.counts["requests"] += 1
            status = server.fault(self.command, urllib.parse.unquote(self.path))
            status, body, headers = (
                (status, None, {}) if status else self.route(url.path)
            )
        if isinstance(body, memoryview):
            time.sleep(len(body) / server.speed)
            server.carry(len(body))
        elif body is None and status >= 400:
            body = {
                "error": {"code": status, "message": http.HTTPStatus(status).phrase}
            }
        if isinstance(body, dict):
            body, headers = (
                json.dumps(body).encode(),
                headers | {"Content-Type": "application/json"},
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body or b"")

    do_POST = do_PUT = do_DELETE = do_GET

    def route(self, path):
        found = re.search(
            r"/b/([^/]+)(/o)?/?([^/]*)(?:/\w+To/b/([^/]+)/o/(.+))?$", path
        )
        if path.startswith("/batch"):
            return self.delete_many()
        if not found:
            return 404, None, {}
        bucket, is_object, name, *target = (
            x and urllib.parse.unquote(x) for x in found.groups()
        )
        if path.startswith("/upload"):
            return self.receive(bucket)
        if not name:
            return 200, self.listing(bucket) if is_object else {"name": bucket}, {}
        if (stored := self.server.objects.get(key := f"{bucket}/{name}")) is None:
            return 404, None, {}
        if status := self.precondition(key):
            return status, None, {}
        if self.command == "DELETE":
            del self.server.objects[key]
            return 204, None, {}
        if target[0]:
            info = self.server.put("/".join(target), stored[0])
            return 200, info | {"done": True, "resource": info}, {}
        return (
            self.send(*stored)
            if self.query.get("alt") == "media"
            else (200, stored[1], {})
        )

    def precondition(self, key):
        stored = self.server.objects.get(key)
        generation = stored[1]["generation"] if stored else "0"
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412
        return 304 if self.query.get("ifGenerationNotMatch") == generation else None

    def listing(self, bucket):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        low, high = self.query.get("startOffset", ""), self.query.get("endOffset")
        for key, (_, info) in sorted(self.server.objects.items()):
            name = info["name"]
            if key.startswith(f"{bucket}/{prefix}") and low <= name < (
                high or f"{name}~"
            ):
                head, slash, _ = name[len(prefix) :].partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(info)
        for folder in self.server.folders if self.query.get("delimiter") else ():
            if folder.startswith(f"{bucket}/{prefix}"):
                head = folder.removeprefix(f"{bucket}/{prefix}").partition("/")[0]
                folders |= {f"{prefix}{head}/"} if head else set()
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def send(self, data, info):
        status, headers = 200, {"x-goog-generation": info["generation"]}
        part = memoryview(data)
        if span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
            part = part[start : int(span[2]) + 1 if span[1] and span[2] else None]
            if not part:
                return 416, None, {}
            last = start + len(part) - 1
            status, headers["Content-Range"] = 206, f"bytes {start}-{last}/{len(data)}"
        self.server.counts["bytes"] += len(part)
        return status, part, headers

    def receive(self, bucket):
        name, data, uploads = self.query.get("name"), self.body, self.server.uploads
        if "upload_id" in self.query:
            name, parts, self.query = uploads[self.query["upload_id"]]
            parts.append(data)
            size = sum(map(len, parts))
            if not self.headers["Content-Range"].endswith(f"/{size}"):
                return 308, None, {"Range": f"bytes=0-{size - 1}"}
            data = b"".join(parts)
            parts.clear()
        elif self.query["uploadType"] == "resumable":
            number = uuid.uuid4().hex
            uploads[number] = name or json.loads(data)["name"], [], self.query
            place = (
                f"{self.server.url}/upload/storage/v1/b/{bucket}/o?upload_id={number}"
            )
            return 200, {}, {"Location": place}
        elif self.query["uploadType"] == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            mark = f"--{email.message_from_bytes(head).get_boundary()}".encode()
            _, description, content = data[: data.rindex(mark)].split(mark, 2)
            newline = b"\r\n" if description.startswith(b"\r") else b"\n"
            name = json.loads(description[description.index(b"{") :])["name"]
            data = content.partition(newline * 2)[2].removesuffix(newline)
        if status := self.precondition(f"{bucket}/{name}"):
            return status, None, {}
        return 200, self.server.put(f"{bucket}/{name}", data), {}

    def delete_many(self):
        parts = []
        for n, path in enumerate(
            re.findall(r"DELETE \S*/b/(\S+)", self.body.decode()), 1
        ):
            self.server.objects.pop(
                urllib.parse.unquote(path.replace("/o/", "/", 1)), None
            )
            parts.append(
                f"--end\nContent-ID: <response-{n}>\n\nHTTP/1.1 204 No Content\n\n"
            )
        kind = {"Content-Type": "multipart/mixed; boundary=end"}
        return 200, f"{''.join(parts)}--end--".encode(), kind


@functools.cache
def emulator():
    """Starts the emulator, and points this process and its children at it for good.

    The clients read their settings once. With these, none looks for credentials.
    """
    server = Emulator()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = server.url.removeprefix("http://")
    os.environ.update(
        STORAGE_EMULATOR_HOST=server.url,
        TENSORSTORE_GCS_HTTP_URL=server.url,
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
        FSSPEC_GCS_TOKEN="anon",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        NO_GCE_CHECK="true",
        GCE_METADATA_ROOT=host,
        GCE_METADATA_HOST=host,
        GCE_METADATA_IP=host,
        no_proxy="127.0.0.1",
    )
    fsspec.config.set_conf_env(fsspec.config.conf)
    return server


def fresh(scheme="gs"):
    """A server without delays or faults, and the URL of a new bucket in it."""
    if scheme == "s3":
        from tests import s3  # It takes a second to import.

    server = s3.server() if scheme == "s3" else emulator()
    server.reset()
    return server, server.create(f"bucket-{uuid.uuid4().hex[:8]}")
