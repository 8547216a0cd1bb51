"""Arrays that lie end to end in a file, uncompressed and in row-major order."""

import contextlib
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Mapping
from typing import IO

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Entry, Pending
from optax_ema_ext._checkpoints.stored import _leaves, _regions
from optax_ema_ext._checkpoints.stored._contents import Sink
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util._keys import Key


def offsets(specs: Mapping[Key, Spec], start: int = 0) -> dict[Key, int]:
    """Where each array begins, if the first begins at `start`."""
    found = {}
    for key, spec in specs.items():
        found[key], start = start, start + spec.nbytes
    return found


def _strides(spec: Spec) -> list[int]:
    return [
        math.prod(spec.shape[n + 1 :]) * spec.dtype.itemsize for n in range(spec.ndim)
    ]


class Array(_leaves.Array):
    """One such array."""

    def __init__(self, file: Entry, offset: int, spec: Spec) -> None:
        self._file, self._offset, self._spec = file, offset, spec

    @property
    def spec(self) -> Spec:
        return self._spec

    def read(self, box: Box) -> Pending:
        """Makes one request, for the bytes from the first element to the last."""
        shape = _regions.extent(box)
        dtype = self._spec.dtype
        strides = _strides(self._spec)
        first = sum(start * x for (start, _), x in zip(box, strides, strict=True))
        size = sum((n - 1) * x for n, x in zip(shape, strides, strict=True))
        pending = self._file.read(self._offset + first, size + dtype.itemsize)
        return lambda: np.asarray(
            np.ndarray(shape, dtype, pending(), 0, strides), order="C"
        )


class Scratch:
    """A temporary local file. It is removed with this object, or by `remove`."""

    def __init__(self) -> None:
        handle, name = tempfile.mkstemp(prefix="optax-ema-")
        os.close(handle)
        self.path = epath.Path(name)
        self.remove = weakref.finalize(self, _storage.remove, self.path)


class Draft:
    """A file that is being written. One for a bucket is a local file until `finish`.

    Attributes:
      local: Where to write it.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._scratch = Scratch() if _storage.is_remote(path) else None
        self.local = self._scratch.path if self._scratch else path
        os.makedirs(self.local.parent, exist_ok=True)

    def finish(self) -> None:
        if self._scratch:
            Entry(self.local, False, os.path.getsize(self.local)).copy_to(self._path)
            self._scratch.remove()
            return
        with open(self.local, "r+b") as file:
            os.fsync(file.fileno())  # Before it takes the place of an older output.


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # The export has failed already.
        file.close()


class Writer(Sink):
    """Writes a header and then arrays to a local file, each part in its place.

    Attributes:
      wanted: The arrays, in the order of the file.
      offsets: Where each begins.
    """

    def __init__(
        self, path: epath.Path, specs: Mapping[Key, Spec], header: bytes = b""
    ) -> None:
        self._path, self._specs, self._header = path, specs, header
        self.wanted, self.offsets = list(specs), offsets(specs, len(header))
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def _opened(self) -> IO[bytes]:
        """It opens once, since a mounted bucket uploads a file each time it closes."""
        if not self._file:
            self._file = open(self._path, "wb")  # noqa: SIM115
            weakref.finalize(self, _close_quietly, self._file)
            self._file.write(self._header)
        return self._file

    def close(self) -> None:
        self._opened().close()

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        spec = self._specs[key]
        # Each run of contiguous bytes spans the axes after the last one that is cut.
        cut = max((n for n, x in enumerate(spec.shape) if box[n] != (0, x)), default=0)
        starts = np.array([self.offsets[key]])
        for axis, stride in enumerate(_strides(spec)[: cut + 1]):
            start, stop = box[axis]
            along = np.arange(start, stop if axis < cut else start + 1)
            starts = np.add.outer(starts, along * stride).reshape(-1)
        runs = np.ascontiguousarray(array).reshape(len(starts), -1).view(np.uint8)
        with self._lock:
            file = self._opened()
            for start, run in zip(starts.tolist(), runs, strict=True):
                file.seek(start)
                file.write(run.data)
