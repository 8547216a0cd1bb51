"""moto's S3 server on loopback, with the interface of the emulator in bucket.py."""

import datetime
import functools
import http
import logging
import os
import threading
import time
import urllib.parse

from moto.moto_server import werkzeug_app
from moto.s3 import models
from werkzeug import serving

from tests import bucket

_CODES = {400: "ExpiredToken", 403: "AccessDenied", 503: "SlowDown"}


class Server(bucket.Storage):
    def __init__(self):
        self._moto = werkzeug_app.create_backend_app("s3")
        self._backend = models.s3_backends["123456789012"]["aws"]
        self._lock = threading.Lock()  # moto's objects each have one file position.
        self.http = serving.make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        self.reset()

    def _serve(self, request, respond):
        time.sleep(self.latency)
        with self._lock:
            self.counts["requests"] += 1
            url = urllib.parse.unquote(request["RAW_URI"])
            if not (status := self.fault(request["REQUEST_METHOD"], url)):
                return [b"".join(self._moto(request, respond))]
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        phrase = http.HTTPStatus(status).phrase
        respond(f"{status} {phrase}", [("Content-Type", "application/xml")])
        fields = f"<Code>{_CODES[status]}</Code><Message>{phrase}</Message>"
        return [f"<Error>{fields}</Error>".encode()]

    def create(self, name):
        self._backend.create_bucket(name, "us-east-1")
        return f"s3://{name}"

    def under(self, url):
        name, _, prefix = f"{url.removeprefix('s3://')}/".partition("/")
        with self._lock:
            items = self._backend.get_bucket(name).keys.items()
            return {k[len(prefix) :]: x.value for k, x in items if k.startswith(prefix)}

    def put(self, path, data):
        with self._lock:
            key = self._backend.put_object(*path.split("/", 1), data)
            moment = datetime.datetime.fromtimestamp(
                self.clock(), datetime.timezone.utc
            )
            key.last_modified = moment.replace(tzinfo=None)

    def delete(self, path):
        with self._lock:
            self._backend.delete_object(*path.split("/", 1))


@functools.cache
def server():
    """Starts the server, and points this process and its children at it for good.

    With these settings, no client looks for real credentials.
    """
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    own = Server()
    threading.Thread(target=own.http.serve_forever, daemon=True).start()
    for name in [x for x in os.environ if x.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL_S3=own.url,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_CONFIG_FILE="/nonexistent/config",
        AWS_SHARED_CREDENTIALS_FILE="/nonexistent/credentials",
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    return own
