"""Files and folders, on a local disk or in a bucket."""

import contextlib
import dataclasses
import functools
import os
import re
import shutil
import stat
import urllib.request
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import tensorstore as ts
from etils import epath

from optax_ema_ext._checkpoints.storage import _buckets, _concurrency, _failures
from optax_ema_ext._checkpoints.storage._concurrency import once

Location = str | os.PathLike[str]
Pending = Callable[[], np.ndarray]  # Waits for a read that has been started.

STEP = 2**23  # The bytes that are copied at once.
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<address>.*)", re.DOTALL)


class Rewritten(OSError):
    """A file was written again while it was in use."""


def locate(location: Location, *, hub: bool = False) -> epath.Path:
    """Turns what a user typed into an absolute path or a URL. `hub` allows hf://."""
    text = os.fspath(location)
    url = _URL.fullmatch(text)
    if url:
        scheme = url["scheme"]
        if scheme in _buckets.SERVICES or (hub and scheme == "hf"):
            return epath.Path(text)
        if scheme != "file":
            raise ValueError(
                f"{scheme}:// is not supported, in {text}. Use a local path, file://, "
                "gs:// or s3://, or hf:// for a checkpoint that is read. Other storage "
                "works if it is mounted as a folder."
            )
        text = urllib.request.url2pathname(url["address"].removeprefix("localhost"))
    text = os.path.expanduser(text)
    # Links keep their names, which may hold the step. Only ".." needs them followed.
    if ".." in text.split(os.sep):
        return epath.Path(os.path.realpath(text))
    return epath.Path(os.path.abspath(text))


def real(path: epath.Path) -> epath.Path:
    """The path with every link followed."""
    return path if "://" in str(path) else epath.Path(os.path.realpath(path))


def is_remote(path: Location) -> bool:
    """Whether the path is in a bucket."""
    return _buckets.scheme(path) in _buckets.SERVICES


def is_on_hub(path: Location) -> bool:
    return _buckets.scheme(path) == "hf"


@functools.cache
def shared_context() -> ts.Context:
    """The TensorStore context whose threads and credentials all stores share."""
    return ts.Context({"file_io_concurrency": {"limit": 16}, **_buckets.RESOURCES})


def new_context() -> ts.Context:
    """A context with shared threads and empty caches, so that it reads fresh data."""
    caches = {
        "cache_pool#index": {"total_bytes_limit": 10**8},
        "cache_pool": {},
        "memory_key_value_store": {},
    }
    return ts.Context(caches, parent=shared_context())


def explain(error: Exception, path: Location) -> str:
    """The error's cause. In a bucket, advice on TensorStore's credentials follows."""
    cause = _failures.cause(error)
    if is_remote(path):
        return f"{cause.rstrip('.')}. {_buckets.credentials_advice(path)}"
    return cause


def kvstore_spec(folder: epath.Path) -> dict[str, Any]:
    """TensorStore's spec for the files in a folder."""
    if is_remote(folder):
        return _buckets.kvstore_spec(folder)
    return {"driver": "file", "path": f"{folder}/"}


@dataclasses.dataclass(eq=False)
class Entry:
    """A file or a folder, as it was when it was listed.

    Attributes:
      path: Where it is.
      is_dir: Whether it is a folder.
      size: A file's size in bytes.
      version: A value that changes when the file is written again.
      time: When it was last written, in seconds since 1970.
      was_read: Whether any of the file has been read through this object.
    """

    path: epath.Path
    is_dir: bool
    size: int = 0
    version: object = None
    time: float = 0
    was_read: bool = False

    @once
    def children(self) -> dict[str, "Entry"]:
        """What a folder holds, by name. Each folder is listed once."""
        return listing(self.path) if self.is_dir else {}

    def find(self, relative: str) -> "Entry | None":
        """The entry at a path below this folder, or None if nothing is there."""
        name, _, rest = relative.partition("/")
        child = self.children.get(name)
        if child and rest:
            return child.find(rest)
        return child

    def files(self, enter: Callable[["Entry"], bool] = bool) -> dict[str, "Entry"]:
        """The files at any depth, by relative path.

        A subfolder for which `enter` is false stands in the result for all its files.
        """
        children = self.children
        folders = [x for x in children.values() if x.is_dir and enter(x)]
        if is_remote(self.path):  # The subfolders are listed at once, and cached.
            _concurrency.each(lambda folder: folder.children, folders)
        files = {}
        for name, child in children.items():
            if not (child.is_dir and enter(child)):
                files[name] = child
            elif not _links_to_ancestor(child.path):
                for relative, file in child.files(enter).items():
                    files[f"{name}/{relative}"] = file
        return files

    def listed(self) -> Iterator["Entry"]:
        """This entry, and the entries below it that have been listed so far."""
        yield self
        for child in vars(self).get("children", {}).values():
            yield from child.listed()

    def read(self, offset: int, size: int) -> Pending:
        """Starts to read a range of bytes."""
        self.was_read = True
        if is_remote(self.path) and size:
            span = slice(offset, offset + size)
            future = self._store.read(self.path.name, byte_range=span)
            return lambda: self._whole(np.frombuffer(future.result().value, "B"), size)
        data = np.empty(size, np.uint8)
        count = 0
        if size:
            with open(self.path, "rb") as file:
                file.seek(offset)
                count = file.readinto(data.data)
        return lambda: self._whole(data[:count], size)

    def _whole(self, data: np.ndarray, size: int) -> np.ndarray:
        """Returns `data`, or raises if it lacks some of the `size` bytes asked for."""
        if data.size != size:
            raise EOFError(f"{self.path} ends too early.")
        return data

    @once
    def _store(self) -> ts.KvStore:
        """The folder that holds this entry, as a store of TensorStore."""
        spec = kvstore_spec(self.path.parent)
        return ts.KvStore.open(spec, context=shared_context()).result()

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or the whole file if it is shorter."""
        return self.read(0, min(size, self.size))().tobytes()

    def read_bytes(self) -> bytes:
        return self.head(self.size)

    def copy_to(self, target: epath.Path) -> None:
        """Copies a file of any size to a new path. Of a link, it copies the file."""
        self.was_read = True
        if is_remote(target):
            self._copy_to_bucket(target)
            return
        os.makedirs(target.parent, exist_ok=True)
        with open(os.fspath(target), "xb") as file:
            self._stream_to(file)

    def _copy_to_bucket(self, target: epath.Path) -> None:
        source = os.fspath(self.path)
        url = os.fspath(target)
        with _buckets.client(url) as bucket:
            if _buckets.scheme(source) == _buckets.scheme(url):
                bucket.cp_file(source, url)
            elif is_remote(source):
                with bucket.open(url, "wb") as file:
                    self._stream_to(file)
            else:
                try:
                    bucket.put_file(source, url, chunksize=STEP, mode="create")
                except FileExistsError:
                    # The object may come from this upload, whose reply was lost.
                    if not self._is_same_as(look_up(target)):
                        raise

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The offset and the size of each part of the file that is copied at once."""
        for offset in range(0, self.size, STEP):
            yield offset, min(STEP, self.size - offset)

    def _stream_to(self, file: IO[bytes]) -> None:
        for offset, size in self._spans():
            file.write(self.read(offset, size)().data)

    def _is_same_as(self, other: "Entry | None") -> bool:
        """Whether the other file exists and holds the same bytes."""
        if other is None or other.size != self.size:
            return False
        return all(
            np.array_equal(self.read(*span)(), other.read(*span)())
            for span in self._spans()
        )


def answers(entry: Entry) -> bool:
    """Whether TensorStore can ask for this path, with the credentials that it finds."""
    try:
        entry._store.read(entry.path.name, byte_range=slice(0, 0)).result()
    except ValueError:
        return False
    return True


def _links_to_ancestor(path: epath.Path) -> bool:
    return os.path.islink(path) and any(os.path.samefile(path, x) for x in path.parents)


def _remote_entry(path: epath.Path, info: dict[str, Any]) -> Entry:
    """The entry for an object or a folder in a bucket, from what fsspec says of it."""
    if info["type"] != "file":
        return Entry(path, is_dir=True)
    return Entry(
        path,
        is_dir=False,
        size=info["size"],
        version=_buckets.version(path, info),
        time=_buckets.time(path, info),
    )


def look_up(path: epath.Path) -> Entry | None:
    """What is at `path` now, or None if nothing is."""
    try:
        if is_remote(path):
            with _buckets.client(path) as bucket:
                return _remote_entry(path, bucket.info(os.fspath(path)))
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Entry(
        path,
        is_dir=stat.S_ISDIR(status.st_mode),
        size=status.st_size,
        version=(status.st_size, status.st_mtime_ns),  # A mounted bucket's inodes vary.
        time=status.st_mtime,
    )


def listing(folder: epath.Path) -> dict[str, Entry]:
    """What a folder holds now, in order of name. A missing folder holds nothing."""
    try:
        return _remote_listing(folder) if is_remote(folder) else _local_listing(folder)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _local_listing(folder: epath.Path) -> dict[str, Entry]:
    entries = {}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        # A broken link stays in the listing, so that reading it fails by name.
        entries[name] = look_up(path) or Entry(path, is_dir=False, size=1)
    return entries


def _remote_listing(folder: epath.Path) -> dict[str, Entry]:
    with _buckets.client(folder) as bucket:
        infos = bucket.ls(os.fspath(folder), detail=True)
    entries = {}
    for info in sorted(infos, key=lambda info: info["name"]):
        path = epath.Path(f"{_buckets.scheme(folder)}://{info['name']}")
        if path != folder:  # Some tools store an empty object under a folder's name.
            entries[path.name] = _remote_entry(path, info)
    return entries


def files_below(folder: epath.Path) -> dict[str, Entry]:
    """The files at any depth now, by relative path. In a bucket it is one listing."""
    if not is_remote(folder):
        files = Entry(folder, is_dir=True).files()
        # A broken link, or a file that was deleted just now, has no version.
        return {name: file for name, file in files.items() if file.version is not None}
    try:
        with _buckets.client(folder) as bucket:
            infos = bucket.find(os.fspath(folder), detail=True)
    except FileNotFoundError:
        return {}
    _, _, prefix = f"{folder}/".partition("://")
    files = {}
    for name, info in infos.items():
        is_file = info["type"] == "file" and not name.endswith("/")
        if is_file and name.startswith(prefix):
            relative = name.removeprefix(prefix)
            files[relative] = _remote_entry(folder / relative, info)
    return files


def write(path: epath.Path, data: bytes, *, exclusive: bool = False) -> None:
    """Writes a small file. With `exclusive`, it raises if the file exists."""
    if is_remote(path):
        with _buckets.client(path) as bucket:
            mode = "create" if exclusive else "overwrite"
            bucket.pipe_file(os.fspath(path), data, mode=mode)
        return
    os.makedirs(path.parent, exist_ok=True)
    with open(path, "xb" if exclusive else "wb") as file:
        file.write(data)


def read(path: epath.Path) -> bytes:
    """Reads a small file in one request, which is safe while the file is replaced."""
    if not is_remote(path):
        return path.read_bytes()
    with _buckets.client(path) as bucket:
        return bucket.cat_file(os.fspath(path))


def read_if_there(path: epath.Path) -> bytes | None:
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def replace(path: epath.Path, data: bytes) -> None:
    """Writes a small file in one step: a crash leaves the old file or the new."""
    if is_remote(path):
        write(path, data)
        return
    draft = path.with_name(f"{path.name}.unfinished")
    remove(draft)
    append(draft, data)
    os.replace(draft, path)


def swap(path: epath.Path, expected: bytes | None, new: bytes | None) -> bool:
    """Replaces a small file only if it holds `expected`, in one atomic step.

    None stands for no file. It returns whether the file now holds `new`.
    """
    spec = kvstore_spec(path.parent)
    if spec["driver"] == "s3":
        # Except at Amazon, TensorStore would otherwise look first and write afterwards.
        spec["use_conditional_write"] = True

    try:
        store = ts.KvStore.open(spec, context=shared_context()).result()
        old = store.read(path.name).result()
        if _value(old) == expected:
            attempt = store.write(path.name, new, if_equal=old.stamp.generation)
            if attempt.result().generation:
                return True
        # If a reply was lost, the client tried again and met its own write.
        return _value(store.read(path.name).result()) == new
    except ValueError as error:
        raise OSError(f"Could not write {path}. {explain(error, path)}") from error


def _value(result: ts.KvStore.ReadResult) -> bytes | None:
    return result.value if result.state == "value" else None


def append(path: epath.Path, data: bytes) -> None:
    """Adds to a small file, or makes it. The data outlasts a crash."""
    if is_remote(path):
        entry = look_up(path)
        existing = entry.read_bytes() if entry else b""
        write(path, existing + data)
        return
    os.makedirs(path.parent, exist_ok=True)
    with open(path, "ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def append_line(path: epath.Path, line: bytes) -> None:
    """Adds a line to a local file, also if a killed writer left the last one torn."""
    with open(path, "a+b") as file:
        # Over NFS, appending is not atomic. Some file systems have no locks.
        with contextlib.suppress(OSError):
            os.lockf(file.fileno(), os.F_LOCK, 0)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        is_torn = file.read(1) not in (b"", b"\n")
        if is_torn:
            line = b"\n" + line
        file.write(line + b"\n")
        file.flush()
        os.fsync(file.fileno())


def flush(path: epath.Path) -> None:
    """Makes a file, or a folder with all that it holds, outlast a power cut.

    Call it before deleting what `path` replaces. A disk may record a deletion at once,
    and hold the bytes of a new file in memory for half a minute.
    """
    if is_remote(path) or os.path.islink(path):
        return
    if not os.path.isdir(path):
        _sync(path)
        return
    for name in os.listdir(path):
        flush(path / name)
    flush_names(path)


def flush_names(folder: epath.Path) -> None:
    """Makes the names in a folder outlast a power cut, as after a rename."""
    if not is_remote(folder):
        with contextlib.suppress(OSError):  # Not every folder can be opened or synced.
            _sync(folder)


def _sync(path: epath.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: epath.Path) -> None:
    """Removes a file, or a folder with all that it holds, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            _remove_from_bucket(path)
        elif os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def _remove_from_bucket(path: epath.Path) -> None:
    """Removes objects one by one, as fsspec takes brackets in a name for a pattern."""
    entry = look_up(path)
    if not entry:
        return
    files = entry.files().values() if entry.is_dir else [entry]
    with _buckets.client(path) as bucket:
        _concurrency.each(bucket.rm_file, [os.fspath(file.path) for file in files])
