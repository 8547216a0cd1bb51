"""NumPy's .npz, as big_vision and ViT use it: a zip file with one .npy for each array.

Names are paths joined by "/". NumPy has no bfloat16, so that is stored as `V2`.
"""

import contextlib
import io
import json
import math
import threading
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats.single_files import _file, _raw
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import STEP, Entry, Pending
from optax_ema_ext._checkpoints.stored import _leaves, _names, _regions
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import PROVENANCE, Contents
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._checkpoints.stored._regions import Box, Shape
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Tree

_LONGEST_COMMENT = 2**16 - 1
_READ_SIZE = 2**18
_BUFFER_SIZE = 2**20
# Where a zip file has the length of its first member's name, and then the name.
_NAME_LENGTH = slice(26, 28)
_NAME_START = 30
# NumPy parses a header with `ast`, which fails in Python 3.11 if two threads use it.
_PARSING = threading.Lock()


class _Bytes(io.RawIOBase):
    """A stored file, as the seekable file object that zipfile needs."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {
            io.SEEK_SET: 0,
            io.SEEK_CUR: self._position,
            io.SEEK_END: self._entry.size,
        }
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        remaining = max(self._entry.size - self._position, 0)
        size = min(len(buffer), remaining)
        buffer[:size] = self._entry.read(self._position, size)().data
        self._position += size
        return size


@contextlib.contextmanager
def _as_bad_zip() -> Iterator[None]:
    """Turns zipfile's RuntimeError into the error for a damaged file.

    zipfile takes a flipped bit for a password, or for a version that it lacks.
    """
    try:
        yield
    except RuntimeError as error:
        raise zipfile.BadZipFile(error) from error


class _Archive(zipfile.ZipFile):
    """A zip file that threads may share."""

    @_as_bad_zip()
    def __init__(self, entry: Entry) -> None:
        super().__init__(io.BufferedReader(_Bytes(entry), _BUFFER_SIZE))
        self._in_use = threading.Lock()

    @contextlib.contextmanager
    def member(self, name: str) -> Iterator[IO[bytes]]:
        # In Python 3.12 and 3.13, opening one member while another is read can fail.
        with self._in_use, _as_bad_zip(), self.open(name) as file:
            yield file


class _Member(_leaves.Array):
    """One array. It is read whole, which lets zipfile check its checksum."""

    def __init__(self, archive: _Archive, name: str) -> None:
        self._archive = archive
        self._name = name
        with archive.member(name) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                read_header = np.lib.format.read_array_header_1_0
            else:
                read_header = np.lib.format.read_array_header_2_0
            with _PARSING:
                self._shape, self._is_fortran, dtype = read_header(file)
            self._header_size = file.tell()
        self._stored_dtype = np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype
        self.dtype = self._stored_dtype.newbyteorder("=")

    @property
    def spec(self) -> Spec:
        return Spec(self._shape, self.dtype)

    @property
    def chunk(self) -> Shape:
        return tuple(max(size, 1) for size in self._shape)

    def load(self) -> np.ndarray:
        """The whole array, in the byte order in which it is stored."""
        data = np.empty(math.prod(self._shape) * self.dtype.itemsize, np.uint8)
        with self._archive.member(self._name) as file:
            file.read(self._header_size)
            for start in range(0, data.size, _READ_SIZE):
                part = data[start : start + _READ_SIZE]
                part.data[:] = file.read(part.size)  # This raises if it is too short.
            file.read()  # The checksum is compared at the member's end.
        order = "F" if self._is_fortran else "C"
        return data.view(self._stored_dtype).reshape(self._shape, order=order)

    def read(self, box: Box) -> Pending:
        return lambda: np.asarray(self.load()[_regions.slices(box)], self.dtype, "C")


class Npz(_file.SingleFile):
    """One .npz file, compressed or not."""

    SUFFIX = ".npz"
    is_weak_match = True

    @staticmethod
    def _starts_like_one(head: bytes) -> bool:
        """Whether the file is a zip file whose first member is an .npy file."""
        length = int.from_bytes(head[_NAME_LENGTH], "little")
        name = head[_NAME_START : _NAME_START + length]
        return head.startswith(b"PK") and name.endswith(b".npy")

    @once
    def _archive(self) -> _Archive:
        return _Archive(self.entry)

    def _read_tree(self) -> Tree:
        leaves = {}
        for name in self._archive.namelist():
            key = tuple(name.removesuffix(".npy").split("/"))
            member = _Member(self._archive, name)
            if member.dtype.kind in "biufc" or member.dtype == ml_dtypes.bfloat16:
                leaves[key] = Stored(key, member)
            elif member.dtype.kind == "U" and member.spec.ndim == 0:
                leaves[key] = Stored(key, str(member.load()))
            else:
                raise Unreadable(
                    self.path,
                    f"holds {name!r} as {member.dtype}, which is not numbers. Nothing "
                    "is unpickled: save the file again with plain arrays.",
                )
        clashes = leaves.keys() & _names.ancestors(leaves)
        if clashes:
            raise Unreadable(
                self.path,
                f"has {_keys.spell(min(clashes))!r} both as an array and as a group of "
                "arrays. Rename one of them.",
            )
        return _keys.nest(leaves)

    def provenance(self) -> Any:
        with self.reading("its comment"):
            name, _, text = self._archive.comment.partition(b"=")
            return json.loads(text) if name == PROVENANCE.encode() else None

    @staticmethod
    def create(path: epath.Path, contents: Contents, template: Checkpoint) -> "_Sink":
        return _Sink(path, contents)


class _Sink(_raw.Writer):
    """Collects the arrays in a scratch file, since a zip file is written in order."""

    def __init__(self, path: epath.Path, contents: Contents) -> None:
        self._names = contents.names("/")
        for key, spec in contents.specs.items():
            is_number = np.issubdtype(spec.dtype, np.number)
            if not is_number and spec.dtype not in (bool, ml_dtypes.bfloat16):
                raise ValueError(
                    f"An .npz file cannot hold {self._names[key]!r}, which is "
                    f"{spec.dtype}. Write a folder or a .safetensors file instead."
                )
        self._contents = contents
        self._draft = _raw.Draft(path)
        self._scratch = _raw.Scratch()
        super().__init__(self._scratch.path, contents.specs)

    @contextlib.contextmanager
    def _member(self, archive: zipfile.ZipFile, name: str) -> Iterator[IO[bytes]]:
        # A ZipInfo has a fixed date, so that equal inputs give equal bytes.
        info = zipfile.ZipInfo(f"{name}.npy")
        with archive.open(info, "w", force_zip64=True) as file:
            yield file

    def commit(self) -> None:
        contents = self._contents
        self.close()
        with (
            zipfile.ZipFile(self._draft.local, "w") as archive,
            open(self._scratch.path, "rb") as scratch,
        ):
            for key, spec in contents.specs.items():
                with self._member(archive, self._names[key]) as file:
                    _copy_array(spec, scratch, file)
            for key, text in contents.texts.items():
                with self._member(archive, self._names[key]) as file:
                    np.lib.format.write_array(file, np.array(text))
            comment = f"{PROVENANCE}={json.dumps(contents.provenance)}".encode()
            archive.comment = comment if len(comment) <= _LONGEST_COMMENT else b""
        self._scratch.remove()
        self._draft.finish()


def _copy_array(spec: Spec, source: IO[bytes], target: IO[bytes]) -> None:
    """Writes an .npy file whose values are the next bytes of `source`."""
    header = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape}
    np.lib.format.write_array_header_1_0(target, header)
    for remaining in range(spec.nbytes, 0, -STEP):
        target.write(source.read(min(remaining, STEP)))
