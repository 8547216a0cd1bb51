"""Files by which a process claims something in a history for as long as it lives.

The follower holds one, so that a second is refused. A search holds one, so that the
follower does not delete the means that it is still to read.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
from etils import epath

from optax_ema_ext._io import _storage
from optax_ema_ext.posthoc._series._points import Point

FOLLOWER, READER = "follower.lease", "reader-"
_RENEWAL, _EXPIRY = 60, 600  # Seconds.


def holder(path: epath.Path) -> dict[str, Any] | None:
    """What a lease says, or None if it is missing or its process has ended."""
    try:
        lease = json.loads(_storage.read(path))
    except (FileNotFoundError, ValueError):
        return None
    if lease["host"] != socket.gethostname():
        return lease if time.time() - lease["time"] < _EXPIRY else None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(lease["pid"])
        is_same = process.create_time() < lease["time"] + 2  # The number may be reused.
        return lease if is_same and process.status() != psutil.STATUS_ZOMBIE else None


@contextlib.contextmanager
def holding(
    path: epath.Path, means: Sequence[str] = ()
) -> Iterator[Callable[[], bool]]:
    """Takes a lease, and gives a function that says whether it is still this one's."""
    own = {"host": socket.gethostname(), "pid": os.getpid(), "means": means}
    own["token"], ended = uuid.uuid4().hex, threading.Event()

    def is_held() -> bool:
        return (holder(path) or own)["token"] == own["token"]

    def renew() -> None:
        if is_held():
            _storage.replace(path, json.dumps(own | {"time": time.time()}).encode())

    def keep() -> None:
        while not ended.wait(_RENEWAL):
            with contextlib.suppress(OSError):
                renew()

    renew()
    threading.Thread(target=keep, daemon=True).start()
    try:
        yield is_held
    finally:
        ended.set()
        with contextlib.suppress(OSError):
            if is_held():
                _storage.remove(path)


@contextlib.contextmanager
def reading(points: Sequence[Point]) -> Iterator[None]:
    """Keeps these points' means from being deleted, if a lease can be written."""
    paths = sorted({point.mean.checkpoint.path for point in points if point.mean})
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if paths:
                lease = paths[0].parent / f"{READER}{uuid.uuid4().hex[:8]}.lease"
                stack.enter_context(holding(lease, [path.name for path in paths]))
        yield
