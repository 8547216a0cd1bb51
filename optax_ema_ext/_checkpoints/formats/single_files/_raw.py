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
    starts = {}
    for key, spec in specs.items():
        starts[key] = start
        start += spec.nbytes
    return starts


def _strides(spec: Spec) -> list[int]:
    """The bytes from one element to the next, along each axis."""
    itemsize = spec.dtype.itemsize
    return [math.prod(spec.shape[axis + 1 :]) * itemsize for axis in range(spec.ndim)]


class Array(_leaves.Array):
    """An array that begins at `offset` in a file."""

    def __init__(self, file: Entry, offset: int, spec: Spec) -> None:
        self._file = file
        self._offset = offset
        self._spec = spec

    @property
    def spec(self) -> Spec:
        return self._spec

    def read(self, box: Box) -> Pending:
        """Makes one request, for the bytes from the first element to the last."""
        shape = _regions.extent(box)
        dtype = self._spec.dtype
        strides = _strides(self._spec)
        first = 0  # The offsets of the box's first and last elements in the array.
        last = 0
        for (start, stop), stride in zip(box, strides, strict=True):
            first += start * stride
            last += (stop - 1) * stride
        pending = self._file.read(self._offset + first, last - first + dtype.itemsize)

        def wait() -> np.ndarray:
            view = np.ndarray(shape, dtype, buffer=pending(), strides=strides)
            return np.asarray(view, order="C")

        return wait


class Scratch:
    """A temporary local file. It is removed with this object, or by `remove`."""

    def __init__(self) -> None:
        handle, name = tempfile.mkstemp(prefix="optax-ema-")
        os.close(handle)
        self.path = epath.Path(name)
        self.remove = weakref.finalize(self, _storage.remove, self.path)


class Draft:
    """A file that is being written. A file for a bucket is local until `finish`.

    Attributes:
      local: Where to write the file.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._scratch = Scratch() if _storage.is_remote(path) else None
        self.local = self._scratch.path if self._scratch else path
        os.makedirs(self.local.parent, exist_ok=True)

    def finish(self) -> None:
        """Uploads the file to its bucket, or flushes it to the local disk."""
        if self._scratch:
            entry = Entry(self.local, is_dir=False, size=os.path.getsize(self.local))
            entry.copy_to(self._path)
            self._scratch.remove()
            return
        _storage.flush(self.local)  # The process that publishes it may be elsewhere.


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # The export has failed already.
        file.close()


class Writer(Sink):
    """Writes a header and then arrays to a local file, each part in its place.

    Attributes:
      wanted: The arrays, in the order of the file.
      offsets: Where each array begins.
    """

    def __init__(
        self, path: epath.Path, specs: Mapping[Key, Spec], header: bytes = b""
    ) -> None:
        self._path = path
        self._specs = specs
        self._header = header
        self.wanted = list(specs)
        self.offsets = offsets(specs, len(header))
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def _opened(self) -> IO[bytes]:
        """The file, opened only once: a mounted bucket uploads it at each close."""
        if not self._file:
            self._file = open(self._path, "wb")  # noqa: SIM115
            weakref.finalize(self, _close_quietly, self._file)
            self._file.write(self._header)
        return self._file

    def close(self) -> None:
        self._opened().close()

    def _run_starts(self, key: Key, box: Box) -> np.ndarray:
        """Where in the file each run of contiguous bytes of the box begins.

        A run spans the last axis that the box cuts, and all the axes after that axis.
        """
        spec = self._specs[key]
        cut_axes = [n for n, length in enumerate(spec.shape) if box[n] != (0, length)]
        last_cut = max(cut_axes, default=0)
        starts = np.array([self.offsets[key]])
        for axis, stride in enumerate(_strides(spec)[: last_cut + 1]):
            start, stop = box[axis]
            indices = np.arange(start, stop if axis < last_cut else start + 1)
            starts = np.add.outer(starts, indices * stride).reshape(-1)
        return starts

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        starts = self._run_starts(key, box)
        runs = np.ascontiguousarray(array).reshape(len(starts), -1).view(np.uint8)
        with self._lock:
            file = self._opened()
            for start, run in zip(starts.tolist(), runs, strict=True):
                file.seek(start)
                file.write(run.data)
