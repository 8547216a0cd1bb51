"""Writes zarr arrays piece by piece, for Orbax and Levanter.

As in Orbax, each of several processes writes an OCDBT store of its own in a subfolder,
and one store at the top then refers to all their values.
"""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from optax_ema_ext._checkpoints.formats.zarr import _zarr
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.stored import _regions
from optax_ema_ext._checkpoints.stored._contents import Contents, Sink
from optax_ema_ext._checkpoints.stored._leaves import Array
from optax_ema_ext._checkpoints.stored._regions import Box, Shape
from optax_ema_ext._util._keys import Key

_METADATA = {
    "zarr": {"compressor": {"id": "zstd", "level": 1}},
    "zarr3": {
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": 1}},
        ]
    },
}
_DESCRIPTIONS = b".zarray", b"zarr.json"
# Each commit writes anew the nodes of OCDBT's index that it changes, so they are small.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 2**17}


class Writer(Sink):
    """A sink for some of the arrays in `contents`.

    Args:
      folder: Where the store goes.
      contents: What the output holds.
      names: The arrays of this store, each with the name to store it under.
      driver: "zarr" or "zarr3".
      ocdbt: Whether to pack the arrays in OCDBT, or give each a folder.

    Attributes:
      wanted: The arrays to `write`. `finish` copies the others without decoding them.
      layout: The chunk shape of every array. None is coarser than the template's.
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
        self._team, self._context = contents.team, _storage.new_context()
        self._own = self._part(self._team.index) if ocdbt else folder
        self._kvstore = self._open(self._own, self._context)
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
        self.chunks = {key: self.chunk_of(sources[key]) for key in self.wanted}
        copied = {key: x.stored_chunk for key, x in self._copied.items()}
        self.layout = self.chunks | copied
        opening = {key: self._create(key) for key in self.wanted}
        self._arrays = {key: self._wait(future) for key, future in opening.items()}

    def _part(self, process: int) -> epath.Path:
        return self._folder / (f"ocdbt.process_{process}" * (self._team.count > 1))

    def _open(self, folder: epath.Path, context: ts.Context) -> ts.KvStore:
        # The manifest stays in memory until the end. So an unfinished store does not
        # open, and a bucket's limit of one write a second to an object does not apply.
        options = {"manifest": {"driver": "memory"}, "config": _CONFIG}
        options = options if self._ocdbt else {}
        return _zarr.open_kvstore(folder, context, ocdbt=self._ocdbt, **options)

    def chunk_of(self, source: Array) -> Shape:
        """The template's chunk shape, or that of a piece if it is smaller.

        Processes can divide an array only where both kinds of chunk end. So for a team
        it divides the template's, unless that would make it tiny.
        """
        shape, chunk = source.spec.shape, source.chunk
        finer = tuple(map(min, chunk, _regions.piece_shape(shape, chunk)))
        even = tuple(
            max(n for n in _regions.divisors(old) if n <= new) if old < length else new
            for length, old, new in zip(shape, chunk, finer, strict=True)
        )
        is_fine = self._team.count > 1 and 32 * math.prod(even) >= math.prod(finer)
        return even if is_fine else finer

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
            open=True,
            assume_metadata=self._team.index > 0,  # Process 0 stores it.
            context=self._context,
        )

    def _wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:  # TensorStore has no other type of error.
            raise OSError(
                f"Could not write to {self._folder}; check its free space and its "
                f"permissions. {_storage.explain(error, self._folder)}"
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
        self._team.check()
        (key, name), source = value, self._copied[value[0]]
        if not (data := source.kvstore.read(name, staleness_bound=0).result().value):
            raise EOFError(f"A chunk of {source.name} is missing.")
        target = _zarr.folder_of(self._kvstore, self._names[key])
        self._add(
            len(data), lambda batch: target.with_transaction(batch).write(name, data)
        )

    def finish(self) -> None:
        # In OCDBT, a value that is cut short cannot be read. A file of its own can.
        loose = {
            k: x.spec.nbytes for k, x in self._copied.items() if not x.store.is_packed
        }
        _concurrency.each(
            lambda key: self._copied[key].check(), self._team.share(loose), 4
        )
        listings = _concurrency.each(_zarr.Array.keys, self._copied.values())
        sizes = {
            (key, name): 1 if name in _DESCRIPTIONS else _stored_size(source)
            for (key, source), names in zip(self._copied.items(), listings, strict=True)
            for name in names
        }
        most = min(2 * self._batch // max([1, *sizes.values()]), 32)
        _concurrency.each(self._copy, self._team.share(sizes), most)
        self._wait(self._transaction.commit_async())
        if self._team.count > 1:
            _store_manifest(self._own, self._context)

    def commit(self) -> None:
        if self._team.count == 1:
            _store_manifest(self._folder, self._context)
            return
        context = _storage.new_context()
        whole = self._open(self._folder, context)
        if self._ocdbt:
            batch = whole.with_transaction(transaction := ts.Transaction(atomic=True))
            for folder in map(self._part, range(self._team.count)):
                part = _zarr.open_kvstore(folder, context, ocdbt=True)
                self._wait(part.experimental_copy_range_to(batch))
            self._wait(transaction.commit_async())
        store = _zarr.Store(whole, self._driver, self._ocdbt, False, context)
        _concurrency.each(lambda key: self._check(key, store), self._names)
        _store_manifest(self._folder, context)

    def _check(self, key: Key, store: _zarr.Store) -> None:
        """Raises if process 0 does not see every chunk that the others wrote."""
        source = self._copied.get(key)
        store = store._replace(is_complete=not source or source.store.is_complete)
        try:
            _zarr.Array(store, self._names[key]).keys()
        except (EOFError, ValueError) as error:
            raise OSError(
                f"Process 0 does not see all that the others wrote to {self._folder}. "
                "Look for an error in their logs, and check that they share the "
                "storage."
            ) from error


def _store_manifest(folder: epath.Path, context: ts.Context) -> None:
    """Makes an OCDBT store open, if anything was written to it."""
    memory = ts.KvStore.open("memory://", context=context).result()
    if manifest := memory.read(_zarr.MANIFEST).result().value:
        _storage.write(folder / _zarr.MANIFEST, manifest)


def _stored_size(array: _zarr.Array) -> int:
    return math.prod(array.stored_chunk) * array.spec.dtype.itemsize
