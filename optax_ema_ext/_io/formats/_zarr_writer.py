"""Writes zarr arrays piece by piece, for Orbax and Levanter."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from optax_ema_ext._io import _concurrency, _regions, _storage
from optax_ema_ext._io._contents import Contents
from optax_ema_ext._io._regions import Box, Shape
from optax_ema_ext._io.formats import _zarr
from optax_ema_ext._tree._keys import Key

_METADATA = {
    "zarr": {"compressor": {"id": "zstd", "level": 1}},
    "zarr3": {
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": 1}},
        ]
    },
}
# Each commit writes anew the nodes of OCDBT's index that it changes, so they are small.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 2**17}


class Writer:
    """A sink for some of the arrays in `contents`.

    Args:
      folder: Where the store goes.
      contents: What the output holds.
      names: The arrays of this store, each with the name to store it under.
      driver: "zarr" or "zarr3".
      ocdbt: Whether to pack the arrays in OCDBT, or give each a folder.

    Attributes:
      wanted: The arrays to `write`. `commit` copies the others without decoding them.
      chunks: The chunk shape of each array. None is coarser than the template's.
    """

    def __init__(
        self,
        folder: epath.Path,
        contents: Contents,
        names: Mapping[Key, str],
        *,
        driver: str,
        ocdbt: bool,
    ) -> None:
        self._folder, self._contents, self._names = folder, contents, names
        self._driver, self._ocdbt = driver, ocdbt
        # The manifest stays in memory until the end. So an unfinished store does not
        # open, and a bucket's limit of one write a second to an object does not apply.
        options = {"manifest": {"driver": "memory"}, "config": _CONFIG} if ocdbt else {}
        self._context = _storage.new_context()
        self._kvstore = _zarr.open_kvstore(
            folder, self._context, ocdbt=ocdbt, **options
        )
        self._batch = contents.memory // 8
        self._lock, self._commits = threading.Lock(), threading.Semaphore(2)
        self._transaction, self._held = ts.Transaction(), 0

        sources = {key: contents.leaves[key].array for key in names}
        self._copied = {
            key: x
            for key, x in sources.items()
            if key in contents.unchanged
            and isinstance(x, _zarr.Array)
            and x.store.driver == driver
            and _stored_size(x) <= self._batch
        }
        self.wanted = [key for key in names if key not in self._copied]
        self.chunks = {k: _finer(x.spec.shape, x.chunk) for k, x in sources.items()}
        self.chunks |= {key: x.stored_chunk for key, x in self._copied.items()}
        opening = {key: self._create(key) for key in self.wanted}
        self._arrays = {key: self._wait(future) for key, future in opening.items()}

    def _create(self, key: Key) -> Any:
        spec = self._contents.specs[key]
        return ts.open(
            {
                "driver": self._driver,
                "metadata": _METADATA[self._driver],
                "store_data_equal_to_fill_value": True,
            },
            kvstore=_zarr.folder_of(self._kvstore, self._names[key]),
            dtype=spec.dtype,
            shape=spec.shape,
            chunk_layout=ts.ChunkLayout(chunk_shape=self.chunks[key]),
            create=True,
            context=self._context,
        )

    def _wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:  # TensorStore has no other type of error.
            raise OSError(
                f"Could not write to {self._folder}; check its free space and its "
                f"permissions. {str(error).split(' [')[0]}"
            ) from error

    def _add(self, size: int, write: Callable[[ts.Transaction], Any]) -> None:
        """Adds a write to the batch. Each commit makes a file, so they are few."""
        with self._lock:
            self._wait(write(self._transaction))
            self._held += size
            if self._held < self._batch:
                return
            self._commits.acquire()  # Under the lock, so that other writes wait too.
            full, self._transaction, self._held = self._transaction, ts.Transaction(), 0
        try:
            self._wait(full.commit_async())
        finally:
            self._commits.release()

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        part = self._arrays[key][_regions.slices(box)]
        self._add(array.nbytes, lambda batch: part.with_transaction(batch).write(array))

    def _copy(self, value: tuple[Key, bytes]) -> None:
        (key, name), source = value, self._copied[value[0]]
        if not (data := source.kvstore.read(name, staleness_bound=0).result().value):
            raise EOFError(f"A chunk of {source.name} is missing.")
        target = _zarr.folder_of(self._kvstore, self._names[key])
        self._add(
            len(data), lambda batch: target.with_transaction(batch).write(name, data)
        )

    def commit(self) -> None:
        listings = _concurrency.each(_zarr.Array.keys, self._copied.values())
        values = [
            (k, x)
            for k, names in zip(self._copied, listings, strict=True)
            for x in names
        ]
        largest = max(map(_stored_size, self._copied.values()), default=1)
        _concurrency.each(self._copy, values, min(2 * self._batch // largest, 32))
        self._wait(self._transaction.commit_async())
        if self._ocdbt and self._names:
            memory = ts.KvStore.open("memory://", context=self._context).result()
            manifest = memory.read(_zarr.MANIFEST).result().value
            _storage.write(self._folder / _zarr.MANIFEST, manifest)


def _stored_size(array: _zarr.Array) -> int:
    return math.prod(array.stored_chunk) * array.spec.dtype.itemsize


def _finer(shape: Shape, chunk: Shape) -> Shape:
    """The same chunk shape, or that of a piece if it is smaller."""
    return tuple(map(min, chunk, _regions.piece_shape(shape, chunk)))
