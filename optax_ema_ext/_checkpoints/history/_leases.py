"""Files by which a process claims something in a history for as long as it lives.

The follower holds one, so that a second is refused. A reader holds one, so that the
follower does not delete the means that it is still to read.
"""

import contextlib
import functools
import json
import os
import pathlib
import re
import socket
import threading
import time
import uuid
from collections.abc import Sequence
from typing import Any

import psutil
from etils import epath

from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored import _checkpoint

FOLLOWER = "follower.lease"
READER = re.compile(r"reader-[0-9a-f]{8}\.lease")
_RENEWAL = 60  # The seconds between a holder's renewals.
_EXPIRY = 600  # The seconds after which a silent holder elsewhere counts as dead.
_FORM = {"host": str, "pid": int, "token": str, "time": int | float}


@functools.cache
def _process_table() -> str:
    """Says where process numbers are valid. Containers may share a host name."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
        names.append(boot.strip())
        names.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(names)


def _read(path: epath.Path) -> tuple[bytes | None, dict[str, Any] | None]:
    """A file's bytes, and what they say if they are a lease."""
    try:
        data = _storage.read(path)
    except FileNotFoundError:
        return None, None
    with contextlib.suppress(ValueError):
        terms = json.loads(data)
        if _checkpoint.has_form(terms, _FORM):
            return data, terms
    return data, None


def terms_of(path: epath.Path) -> dict[str, Any] | None:
    """What the lease at `path` says of its holder, or None if there is no lease."""
    return _read(path)[1]


def is_alive(terms: dict[str, Any]) -> bool:
    """Whether the holder may be running. Of a process elsewhere, only time can tell."""
    if terms.get("processes") != _process_table():
        return time.time() - terms["time"] < _EXPIRY
    try:
        process = psutil.Process(terms["pid"])
        is_same = process.create_time() < terms["time"] + 2  # A number may be reused.
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def describe_follower(folder: epath.Path) -> str:
    """Says whether a follower is running on this history, and where."""
    terms = terms_of(folder / FOLLOWER)
    if not (terms and is_alive(terms)):
        return "No follower is running."
    who = f"process {terms['pid']} on {terms['host']}"
    if terms.get("processes") == _process_table():
        return f"A follower is running: {who}."
    seconds = max(time.time() - terms["time"], 0)
    return f"A follower was running {seconds:.0f} seconds ago: {who}."


class Lease:
    """One process's claim to a file. It renews itself until it is released.

    Attributes:
      token: A name that no other holder has.
    """

    def __init__(self, path: epath.Path, means: Sequence[str] = ()) -> None:
        self.path = path
        self.token = uuid.uuid4().hex[:8]
        self._means = means
        self._ended = threading.Event()
        self._lock = threading.Lock()  # A renewal must not follow the release.

    def take(self) -> bool:
        """Takes the lease atomically. It returns False if a live process holds it."""
        data, terms = _read(self.path)
        if terms and is_alive(terms):
            return False
        if not _storage.swap(self.path, data, self._encoded()):
            return False
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return True

    def is_held(self) -> bool:
        terms = terms_of(self.path)
        return terms is not None and terms["token"] == self.token

    def release(self) -> None:
        self._ended.set()
        self._replace(None)

    def _encoded(self) -> bytes:
        terms = {
            "host": socket.gethostname(),
            "processes": _process_table(),
            "pid": os.getpid(),
            "token": self.token,
            "time": time.time(),
            "means": self._means,
        }
        return json.dumps(terms).encode()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEWAL):
            self._replace(self._encoded())

    def _replace(self, new: bytes | None) -> None:
        """Rewrites the lease, or with None deletes it, if this object holds it."""
        with self._lock, contextlib.suppress(OSError):
            data, terms = _read(self.path)
            if terms and terms["token"] == self.token:
                _storage.swap(self.path, data, new)


def for_reader(folder: epath.Path, means: Sequence[str]) -> Lease:
    """A new lease that keeps the follower from deleting these means."""
    return Lease(folder / f"reader-{uuid.uuid4().hex[:8]}.lease", means)
