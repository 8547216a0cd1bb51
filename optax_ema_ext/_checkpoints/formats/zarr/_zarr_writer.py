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
_BATCHES_IN_MEMORY = 8  # A batch of writes is this many times smaller than the memory.
_COMMITS = 2  # The most batches that are committed at once.
_CHECKS = 4  # The most arrays that are checked at once, before they are copied.
_COPIES = 32  # The most values that are copied at once.
_MOST_SHRINKAGE = 32  # A team's chunks are at most this many times smaller than usual.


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
        self._folder = folder
        self._contents = contents
        self._names = names
        self._driver = driver
        self._ocdbt = ocdbt
        self._team = contents.team
        self._context = _storage.new_context()
        self._store_folder = self._folder_of_part(self._team.index) if ocdbt else folder
        self._kvstore = self._open(self._store_folder, self._context)
        self._batch_bytes = contents.memory // _BATCHES_IN_MEMORY
        self._lock = threading.Lock()
        self._commits = threading.Semaphore(_COMMITS)
        self._transaction = ts.Transaction()
        self._held_bytes = 0

        sources = {key: contents.leaves[key].array for key in names}
        self._copied = self._arrays_to_copy(sources)
        self.wanted = [key for key in names if key not in self._copied]
        self.chunks = {key: self.chunk_of(sources[key]) for key in self.wanted}
        copied_chunks = {key: array.stored_chunk for key, array in self._copied.items()}
        self.layout = self.chunks | copied_chunks
        opening = {key: self._create(key) for key in self.wanted}
        self._arrays = {key: self._wait(future) for key, future in opening.items()}

    def _arrays_to_copy(self, sources: Mapping[Key, Array]) -> dict[Key, _zarr.Array]:
        """The unchanged arrays that have this driver, and values that fit a batch."""
        arrays = {}
        for key, source in sources.items():
            if (
                key in self._contents.unchanged
                and isinstance(source, _zarr.Array)
                and source.store.driver == self._driver
                and _stored_size(source) <= self._batch_bytes
            ):
                arrays[key] = source
        return arrays

    def _folder_of_part(self, process: int) -> epath.Path:
        """The folder of the OCDBT store that one process writes."""
        if self._team.count > 1:
            return self._folder / f"ocdbt.process_{process}"
        return self._folder

    def _open(self, folder: epath.Path, context: ts.Context) -> ts.KvStore:
        if not self._ocdbt:
            return _zarr.open_kvstore(folder, context, ocdbt=self._ocdbt)
        # The manifest stays in memory until the end. So an unfinished store does not
        # open, and a bucket's limit of one write a second to an object does not apply.
        options = {"manifest": {"driver": "memory"}, "config": _CONFIG}
        return _zarr.open_kvstore(folder, context, ocdbt=self._ocdbt, **options)

    def chunk_of(self, source: Array) -> Shape:
        """The template's chunk shape, or that of a piece if a piece is smaller.

        Processes can divide an array only where both kinds of chunk end. So for a team
        the result divides the template's chunk, unless that would make it tiny.
        """
        shape = source.spec.shape
        chunk = source.chunk
        finer = tuple(map(min, chunk, _regions.piece_shape(shape, chunk)))
        dividing = []
        for length, old, new in zip(shape, chunk, finer, strict=True):
            if old < length:
                dividing.append(max(n for n in _regions.divisors(old) if n <= new))
            else:
                dividing.append(new)
        is_tiny = _MOST_SHRINKAGE * math.prod(dividing) < math.prod(finer)
        if self._team.count > 1 and not is_tiny:
            return tuple(dividing)
        return finer

    def _create(self, key: Key) -> Any:
        """Starts to create an array, and returns its future."""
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
            # Only process 0 stores the metadata.
            assume_metadata=self._team.index > 0,
            context=self._context,
        )

    def _wait(self, future: Any) -> Any:
        """The result of a write. A failure becomes an OSError naming the folder."""
        try:
            return future.result()
        except ValueError as error:  # TensorStore has no other type of error.
            raise OSError(
                f"Could not write to {self._folder}; check its free space and its "
                f"permissions. {_storage.explain(error, self._folder)}"
            ) from error

    def _add(self, size: int, write: Callable[[ts.Transaction], Any]) -> None:
        """Adds a write to the batch. Each commit makes a file, so commits are few."""
        with self._lock:
            self._wait(write(self._transaction))
            self._held_bytes += size
            if self._held_bytes < self._batch_bytes:
                return
            self._commits.acquire()  # Under the lock, so that other writes wait too.
            full = self._transaction
            self._transaction = ts.Transaction()
            self._held_bytes = 0
        try:
            self._wait(full.commit_async())
        finally:
            self._commits.release()

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        part = self._arrays[key][_regions.slices(box)]
        self._add(array.nbytes, lambda batch: part.with_transaction(batch).write(array))

    def _copy(self, value: tuple[Key, bytes]) -> None:
        """Copies one stored value, given by its array and its name in that array."""
        self._team.check()
        key, name = value
        source = self._copied[key]
        data = source.kvstore.read(name, staleness_bound=0).result().value
        if not data:
            raise EOFError(f"A chunk of {source.name} is missing.")
        target = _zarr.folder_of(self._kvstore, self._names[key])
        self._add(
            len(data), lambda batch: target.with_transaction(batch).write(name, data)
        )

    def _check_unpacked_sources(self) -> None:
        """Decodes this process's share of the copied arrays that are not in OCDBT.

        In OCDBT, a value that is cut short cannot be read. A file of its own can.
        """
        sizes = {
            key: source.spec.nbytes
            for key, source in self._copied.items()
            if not source.store.is_packed
        }
        keys = self._team.share(sizes)
        _concurrency.each(lambda key: self._copied[key].check(), keys, _CHECKS)

    def _copy_sources(self) -> None:
        """Copies this process's share of the values of the unchanged arrays."""
        listings = _concurrency.each(_zarr.Array.keys, self._copied.values())
        sizes = {}
        for (key, source), names in zip(self._copied.items(), listings, strict=True):
            for name in names:
                sizes[key, name] = 1 if name in _DESCRIPTIONS else _stored_size(source)
        largest = max([1, *sizes.values()])
        # The values that are under way take at most the memory of two batches.
        most = min(2 * self._batch_bytes // largest, _COPIES)
        _concurrency.each(self._copy, self._team.share(sizes), most)

    def finish(self) -> None:
        self._check_unpacked_sources()
        self._copy_sources()
        self._wait(self._transaction.commit_async())
        if self._team.count > 1:
            _store_manifest(self._store_folder, self._context)

    def _join_parts(self, whole: ts.KvStore, context: ts.Context) -> None:
        """Makes the store at the top refer to the values of every process's store."""
        transaction = ts.Transaction(atomic=True)
        batch = whole.with_transaction(transaction)
        for process in range(self._team.count):
            part = _zarr.open_kvstore(
                self._folder_of_part(process), context, ocdbt=True
            )
            self._wait(part.experimental_copy_range_to(batch))
        self._wait(transaction.commit_async())

    def commit(self) -> None:
        if self._team.count == 1:
            _store_manifest(self._folder, self._context)
            return
        context = _storage.new_context()
        whole = self._open(self._folder, context)
        if self._ocdbt:
            self._join_parts(whole, context)
        store = _zarr.Store(
            whole, self._driver, self._ocdbt, is_complete=False, context=context
        )
        _concurrency.each(lambda key: self._check(key, store), self._names)
        _store_manifest(self._folder, context)

    def _check(self, key: Key, store: _zarr.Store) -> None:
        """Raises if process 0 does not see every chunk that the others wrote."""
        source = self._copied.get(key)
        # An input may omit chunks of zeros, and then its copy may too.
        is_complete = source is None or source.store.is_complete
        store = store._replace(is_complete=is_complete)
        try:
            _zarr.Array(store, self._names[key]).keys()  # It counts the chunks.
        except (EOFError, ValueError) as error:
            raise OSError(
                f"Process 0 does not see all that the others wrote to {self._folder}. "
                "Look for an error in their logs, and check that they share the "
                "storage."
            ) from error


def _store_manifest(folder: epath.Path, context: ts.Context) -> None:
    """Stores the manifest that lets an OCDBT store open, if the store has values."""
    memory = ts.KvStore.open("memory://", context=context).result()
    manifest = memory.read(_zarr.MANIFEST).result().value
    if manifest:
        _storage.write(folder / _zarr.MANIFEST, manifest)


def _stored_size(array: _zarr.Array) -> int:
    """The bytes of one stored value of the array, when it is decoded."""
    return math.prod(array.stored_chunk) * array.spec.dtype.itemsize
