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
    """The files among `names` that are OCDBT's, or an array's metadata or chunks."""
    splits = {name: _splits(name) for name in names}
    array_folders = set()
    for name in splits:
        folder, file = splits[name][-1]
        if file in (".zarray", "zarr.json"):
            array_folders.add(folder)

    def is_of_an_array(name: str) -> bool:
        return any(
            folder in array_folders and _ARRAY_FILE.fullmatch(rest)
            for folder, rest in splits[name]
        )

    return {x for x in names if _OCDBT_FILE.fullmatch(x) or is_of_an_array(x)}


def _splits(path: str) -> list[tuple[str, str]]:
    """Each folder above a path, from "" on, together with the rest of the path."""
    cuts = [n for n in range(len(path)) if n == 0 or path[n - 1] == "/"]
    return [(path[:cut], path[cut:]) for cut in cuts]


class Store(NamedTuple):
    """The arrays in one folder.

    Attributes:
      kvstore: Their keys and values.
      driver: "zarr" or "zarr3".
      is_packed: Whether the store is OCDBT, which knows the length of each value.
      is_complete: Whether chunks of zeros are stored too, so that none may be missing.
      context: Its own caches. In shared caches, a rewritten path would stay stale.
    """

    kvstore: ts.KvStore
    driver: str
    is_packed: bool
    is_complete: bool
    context: ts.Context


def open_kvstore(
    folder: epath.Path, context: ts.Context, *, ocdbt: bool, **options: Any
) -> ts.KvStore:
    """Opens a folder's keys and values. The `options` are added to the spec."""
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


class _Encoding(NamedTuple):
    """How to find and decode a chunk that is one value, in row-major order.

    Attributes:
      prefix: What comes before the chunk's indices in its key.
      separator: What comes between the indices.
      is_compressed: Whether the value is compressed with zstd.
    """

    prefix: str
    separator: str
    is_compressed: bool


def _zarr2_encoding(metadata: dict[str, Any]) -> _Encoding | None:
    compressor = metadata["compressor"]
    codec = compressor["id"] if compressor else None
    is_big_endian = ">" in metadata["dtype"]
    if metadata["order"] != "C" or is_big_endian or codec not in ("zstd", None):
        return None
    return _Encoding("", metadata["dimension_separator"], codec == "zstd")


class Array(_leaves.Array):
    """One array of a `Store`."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name

    @once
    def kvstore(self) -> ts.KvStore:
        return folder_of(self.store.kvstore, self.name)

    @once
    def _opening(self) -> Any:
        """The future of TensorStore's open array."""
        spec = {
            "driver": self.store.driver,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": not self.store.is_complete,
        }
        return ts.open(
            spec,
            # An old TensorStore takes only a spec. This spec shares the caches.
            kvstore=self.kvstore.spec(retain_context=True),
            open=True,
            read=True,
            context=self.store.context,
        )

    def open(self) -> None:
        _ = self._opening  # Reading this property starts the request.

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
        """The keys of the array's metadata and chunks. Raises if a chunk is missing."""
        keys = self.kvstore.list().result()
        axes = zip(self.spec.shape, self.stored_chunk, strict=True)
        chunks_per_axis = ((length + step - 1) // step for length, step in axes)
        # Besides the chunks, there is one key for the metadata.
        if self.store.is_complete and len(keys) < math.prod(chunks_per_axis) + 1:
            raise EOFError(f"A chunk of {self.name} is missing.")
        return keys

    def check(self) -> None:
        """Raises unless every chunk is whole. In OCDBT, its last byte shows that."""
        if not self.store.is_packed:
            for chunk in _regions.tiles(_regions.whole(self.spec.shape), self.chunk):
                self._decode(chunk)
            return
        last_byte = slice(-1, None)
        futures = [self.kvstore.read(key, byte_range=last_byte) for key in self.keys()]
        for future in futures:
            if not future.result().value:  # OCDBT gives no bytes for a missing file.
                raise EOFError(f"A chunk of {self.name} is missing.")

    def _decode(self, chunk: Box) -> None:
        """Decodes a chunk and drops the values. A large chunk is streamed."""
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
    def _encoding(self) -> _Encoding | None:
        """How the chunks are stored, or None if `stream` cannot decode them."""
        metadata = self._opening.result().spec().to_json()["metadata"]
        if self.store.driver == "zarr":
            return _zarr2_encoding(metadata)
        return self._zarr3_encoding(metadata)

    def _zarr3_encoding(self, metadata: dict[str, Any]) -> _Encoding | None:
        codecs = metadata["codecs"]
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            # A shard can be read as a chunk if it starts with its only chunk.
            shard = codecs[0]["configuration"]
            has_one_chunk = self.chunk == self.stored_chunk
            if not has_one_chunk or shard.get("index_location") == "start":
                return None
            codecs = shard["codecs"]
        names = [codec["name"] for codec in codecs]
        is_plain = (
            names in (["bytes"], ["bytes", "zstd"])
            and codecs[0].get("configuration", {}).get("endian") != "big"
            and metadata["chunk_key_encoding"] == {"name": "default"}
        )
        return _Encoding("c/", "/", "zstd" in names) if is_plain else None

    def can_stream(self, region: Box) -> bool:
        """Whether the region is one chunk, or the first rows of a chunk."""
        axes = zip(region, self.chunk, strict=True)
        offsets = [start % length for (start, _), length in axes]
        rows, *rest = _regions.extent(region)
        has_whole_rows = rows <= self.chunk[0] and tuple(rest) == self.chunk[1:]
        return has_whole_rows and not any(offsets) and self._encoding is not None

    def stream(self, region: Box, request_size: int) -> Reader:
        assert self._encoding
        prefix, separator, is_compressed = self._encoding
        axes = zip(region, self.chunk, strict=True)
        indices = [str(start // length) for (start, _), length in axes]
        value = _Value(self.kvstore, prefix + separator.join(indices), request_size)
        source: Any = value
        if is_compressed:
            source = zstandard.ZstdDecompressor().stream_reader(source, request_size)
        return _Stream(self, value, source.readinto)


class _Value(io.RawIOBase):
    """Reads one value of a kvstore in order, and keeps the next request under way."""

    def __init__(self, kvstore: ts.KvStore, key: str, request_size: int) -> None:
        self._kvstore = kvstore
        self._key = key
        self._request_size = request_size
        self._offset = 0
        self._unread = memoryview(b"")
        self._next: Any = self._request(request_size)

    def _request(self, stop: int | None) -> Any:
        """Asks for the bytes after those fetched so far, up to `stop` or the end."""
        span = slice(self._offset, stop)
        return self._kvstore.read(self._key, byte_range=span, staleness_bound=0)

    def _fetch(self) -> bool:
        """Takes the next reply. It returns False if the value does not exist."""
        try:
            reply = self._next.result()
        except ValueError as error:
            if not isinstance(_failures.typed(error), _failures.PastTheEnd):
                raise
            # A value's size is not known, until a request goes past its end.
            reply = self._request(None).result()
        self._next = None
        self._unread = memoryview(reply.value)
        self._offset += len(self._unread)
        if len(self._unread) == self._request_size:
            self._next = self._request(self._offset + self._request_size)
        return reply.state == "value"

    @once
    def exists(self) -> bool:
        return self._fetch()

    def read(self, size: int = -1) -> Any:
        if not self._unread and self._next:
            self._fetch()
        data = self._unread[:size]
        self._unread = self._unread[size:]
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
        def wait() -> np.ndarray:
            if self.value.exists:
                return self._decode(box)
            # TensorStore fills a missing chunk, or fails.
            return self.array.read(box)()

        return wait

    def _decode(self, box: Box) -> np.ndarray:
        shape = _regions.extent(box)
        dtype = self.array.spec.dtype
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        unfilled = data.data
        while unfilled:
            count = self.readinto(unfilled)
            if not count:
                raise EOFError(f"A chunk of {self.array.name} ends too early.")
            unfilled = unfilled[count:]
        return data.view(dtype).reshape(shape)
