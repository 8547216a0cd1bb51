"""Reads zarr arrays, in which Orbax and Levanter store their leaves."""

import io
import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
import zstandard
from etils import epath

from optax_ema_ext._checkpoints.storage import _failures, _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Pending
from optax_ema_ext._checkpoints.stored import _leaves, _regions
from optax_ema_ext._checkpoints.stored._leaves import Reader, Spec
from optax_ema_ext._checkpoints.stored._regions import Box, Shape

MANIFEST = "manifest.ocdbt"
_OCDBT_FILE = re.compile(
    r"(.*/)?(manifest\.ocdbt|(d|ocdbt_data|ocdbt_meta)/[0-9a-f]{32})"
)
_ARRAY_FILE = re.compile(r"\.zarray|zarr\.json|\d+(\.\d+)*|c(/\d+)*")


def store_files(names: Collection[str]) -> set[str]:
    """Those of a folder's files that are OCDBT's, or are in the folder of an array."""
    splits = {
        x: [(x[:n], x[n:]) for n in range(len(x)) if x[n - 1 : n] in "/"] for x in names
    }
    arrays = {x[-1][0] for x in splits.values() if x[-1][1] in (".zarray", "zarr.json")}
    return {
        name
        for name in names
        if _OCDBT_FILE.fullmatch(name)
        or any(x in arrays and _ARRAY_FILE.fullmatch(rest) for x, rest in splits[name])
    }


class Store(NamedTuple):
    """The arrays in one folder.

    Attributes:
      kvstore: Their keys and values.
      driver: "zarr" or "zarr3".
      is_packed: Whether it is OCDBT, which knows the length of each value.
      is_complete: Whether chunks of zeros are stored too, so that none may be missing.
      context: Its own caches. In shared ones, a path that is written again stays stale.
    """

    kvstore: ts.KvStore
    driver: str
    is_packed: bool
    is_complete: bool
    context: ts.Context


def open_kvstore(
    folder: epath.Path, context: ts.Context, *, ocdbt: bool, **options: Any
) -> ts.KvStore:
    spec = _storage.kvstore_spec(folder)
    if ocdbt:
        spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#index"}
    return ts.KvStore.open(spec | options, context=context).result()


def open_store(
    folder: epath.Path, driver: str, *, ocdbt: bool, is_complete: bool
) -> Store:
    context = _storage.new_context()
    kvstore = open_kvstore(folder, context, ocdbt=ocdbt)
    return Store(kvstore, driver, ocdbt, is_complete, context)


def folder_of(kvstore: ts.KvStore, name: str) -> ts.KvStore:
    """Where an array's keys are. An item that is one bare array gives it no name."""
    return kvstore / f"{name}/" if name else kvstore


class Array(_leaves.Array):
    """One array of a `Store`."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    @once
    def kvstore(self) -> ts.KvStore:
        return folder_of(self.store.kvstore, self.name)

    @once
    def _opening(self) -> Any:
        spec = {
            "driver": self.store.driver,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": not self.store.is_complete,
        }
        return ts.open(
            spec,
            # An old TensorStore takes only a spec. This one shares the caches.
            kvstore=self.kvstore.spec(retain_context=True),
            open=True,
            read=True,
            context=self.store.context,
        )

    def open(self) -> None:
        _ = self._opening

    @once
    def spec(self) -> Spec:  # pyright: ignore[reportIncompatibleMethodOverride]
        array = self._opening.result()
        return Spec(tuple(array.shape), array.dtype.numpy_dtype)

    @once
    def chunk(self) -> Shape:  # pyright: ignore[reportIncompatibleMethodOverride]
        shape = self._opening.result().chunk_layout.read_chunk.shape
        return tuple(size or 1 for size in shape or ())

    @once
    def stored_chunk(self) -> Shape:
        """The part that is one stored value. In zarr3 that may be several chunks."""
        return tuple(self._opening.result().chunk_layout.write_chunk.shape or ())

    def keys(self) -> list[bytes]:
        """Its metadata and its chunks. It raises if a chunk is missing."""
        keys = self.kvstore.list().result()
        sizes = zip(self.spec.shape, self.stored_chunk, strict=True)
        if self.store.is_complete and len(keys) <= math.prod(
            -(-a // b) for a, b in sizes
        ):
            raise EOFError(f"A chunk of {self.name} is missing.")
        return keys

    def check(self) -> None:
        """Raises unless every chunk is whole. In OCDBT, its last byte shows that."""
        if not self.store.is_packed:
            for chunk in _regions.tiles(_regions.whole(self.spec.shape), self.chunk):
                self._decode(chunk)
            return
        end = slice(-1, None)
        for future in [self.kvstore.read(key, byte_range=end) for key in self.keys()]:
            if not future.result().value:  # OCDBT gives that if a data file is missing.
                raise EOFError(f"A chunk of {self.name} is missing.")

    def _decode(self, chunk: Box) -> None:
        if _regions.size(chunk) <= _regions.PIECE or not self.can_stream(chunk):
            self.read(chunk)()
            return
        reader = self.stream(chunk, _storage.STEP)
        piece = _regions.piece_shape(self.spec.shape, self.chunk)
        for box in _regions.tiles(chunk, piece):
            reader.read(box)()

    def read(self, box: Box) -> Pending:
        future = self._opening.result()[_regions.slices(box)].read(order="C")
        return lambda: np.asarray(future.result())

    @once
    def _encoding(self) -> tuple[str, str, bool] | None:
        """If each value is one chunk in row-major order: how to find and decode it.

        That is the prefix and the separator of its key, and whether it is compressed.
        """
        metadata = self._opening.result().spec().to_json()["metadata"]
        if self.store.driver == "zarr":
            codec = (metadata["compressor"] or {"id": None})["id"]
            is_plain = metadata["order"] == "C" and ">" not in metadata["dtype"]
            found = "", metadata["dimension_separator"], codec == "zstd"
            return found if is_plain and codec in ("zstd", None) else None
        codecs = metadata["codecs"]
        if [x["name"] for x in codecs] == ["sharding_indexed"]:  # With one chunk in it?
            shard = codecs[0]["configuration"]
            if (
                self.chunk != self.stored_chunk
                or shard.get("index_location") == "start"
            ):
                return None
            codecs = shard["codecs"]
        names = [x["name"] for x in codecs]
        is_plain = (
            names in (["bytes"], ["bytes", "zstd"])
            and codecs[0].get("configuration", {}).get("endian") != "big"
            and metadata["chunk_key_encoding"] == {"name": "default"}
        )
        return ("c/", "/", "zstd" in names) if is_plain else None

    def can_stream(self, region: Box) -> bool:
        """Whether the region is one chunk, or the first rows of one."""
        starts = [start % n for (start, _), n in zip(region, self.chunk, strict=True)]
        rows, *rest = _regions.extent(region)
        is_chunk = rows <= self.chunk[0] and tuple(rest) == self.chunk[1:]
        return is_chunk and not any(starts) and self._encoding is not None

    def stream(self, region: Box, request_size: int) -> Reader:
        assert self._encoding
        prefix, separator, is_compressed = self._encoding
        indices = (start // n for (start, _), n in zip(region, self.chunk, strict=True))
        value = _Value(
            self.kvstore, prefix + separator.join(map(str, indices)), request_size
        )
        source: Any = value
        if is_compressed:
            source = zstandard.ZstdDecompressor().stream_reader(source, request_size)
        return _Stream(self, value, source.readinto)


class _Value(io.RawIOBase):
    """Reads one value of a kvstore in order, and keeps the next request under way."""

    def __init__(self, kvstore: ts.KvStore, key: str, request_size: int) -> None:
        self._kvstore, self._key, self._size = kvstore, key, request_size
        self._offset, self._left = 0, memoryview(b"")
        self._next: Any = self._request(request_size)

    def _request(self, stop: int | None) -> Any:
        span = slice(self._offset, stop)
        return self._kvstore.read(self._key, byte_range=span, staleness_bound=0)

    def _fetch(self) -> bool:
        """Takes the next reply. It returns False if the value does not exist."""
        try:
            reply, self._next = self._next.result(), None
        except ValueError as error:
            if not isinstance(_failures.typed(error), _failures.PastTheEnd):
                raise
            # A value's size is not known, until a request goes past its end.
            reply, self._next = self._request(None).result(), None
        self._left = memoryview(reply.value)
        self._offset += len(self._left)
        if len(self._left) == self._size:
            self._next = self._request(self._offset + self._size)
        return reply.state == "value"

    @once
    def exists(self) -> bool:
        return self._fetch()

    def read(self, size: int = -1) -> Any:
        if not self._left and self._next:
            self._fetch()
        data, self._left = self._left[:size], self._left[size:]
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Stream(NamedTuple):
    """Decodes one chunk piece by piece. TensorStore would hold it whole, twice."""

    array: Array
    value: _Value
    readinto: Callable[[memoryview], int]

    def read(self, box: Box) -> Pending:
        return lambda: (
            self._decode(box) if self.value.exists else self.array.read(box)()
        )

    def _decode(self, box: Box) -> np.ndarray:
        shape, dtype = _regions.extent(box), self.array.spec.dtype
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        left = data.data
        while left:
            if not (count := self.readinto(left)):
                raise EOFError(f"A chunk of {self.array.name} ends too early.")
            left = left[count:]
        return data.view(dtype).reshape(shape)
