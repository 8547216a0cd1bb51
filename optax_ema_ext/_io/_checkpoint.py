"""What every format provides: a description of a checkpoint, and a way to write one."""

import abc
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from etils import epath

from optax_ema_ext._io import _concurrency, _names, _storage
from optax_ema_ext._io._concurrency import once
from optax_ema_ext._io._regions import Box, Shape
from optax_ema_ext._io._storage import Entry, Pending
from optax_ema_ext._tree import _paths
from optax_ema_ext._tree._keys import Key, Tree

Spec = jax.ShapeDtypeStruct
PROVENANCE = "optax_ema_ext"  # The key under which an output's metadata describes it.

# TensorStore reports every failure as a ValueError with a status. These statuses, and
# every error code of the system but "no such file", mean that the storage is at fault.
_STORAGE_TROUBLE = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
    "|RESOURCE_EXHAUSTED|os_error_code='(?!2')"
)


class Unreadable(ValueError):
    """A checkpoint is damaged, unfinished, or in a format that is not supported."""

    def __init__(self, path: epath.Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


def nbytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


class Reader(Protocol):
    def read(self, box: Box) -> Pending:
        """Starts to read a part of an array. The result is contiguous."""
        ...


class Array(abc.ABC):
    """A stored array. Threads may share it."""

    def open(self) -> None:  # noqa: B027
        """Starts to fetch `spec` and `chunk`, if that takes a request."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec: ...

    @property
    def chunk(self) -> Shape:
        """The shape of the smallest part that `read` can fetch and decode alone."""
        return (1,) * self.spec.ndim

    @abc.abstractmethod
    def read(self, box: Box) -> Pending: ...

    def can_stream(self, region: Box) -> bool:
        """Whether `stream` can decode this region without holding all of it."""
        return math.prod(self.chunk) == 1

    def stream(self, region: Box, request_size: int) -> Reader:
        """A reader for contiguous parts of `region`, which are asked for in order."""
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A leaf of a checkpoint.

    Attributes:
      key: Its path in the checkpoint.
      value: An array, or the text of a string.
      is_number: Whether it was saved from a bare number, and not from an array.
      key_impl: If it is a typed PRNG key, the name of the generator.
    """

    key: Key
    value: Array | str
    is_number: bool = False
    key_impl: str | None = None

    @property
    def array(self) -> Array:
        assert isinstance(self.value, Array)
        return self.value

    @property
    def shape(self) -> Shape:
        return () if isinstance(self.value, str) else self.value.spec.shape


@dataclasses.dataclass(frozen=True)
class Contents:
    """What an output is to hold. It is modelled on one input, called its template.

    Attributes:
      tree: The output's structure. Each leaf is the template's `Stored` for it.
      specs: The shape and dtype of each array, by its path in `tree`.
      unchanged: The arrays that are exactly the template's.
      provenance: What made the output, as JSON data.
      memory: The bytes that the sink may hold.
      root: The subtree of the template that `tree` is, unless `drop_in` is set.
      drop_in: Whether the output is to be a full copy of the template.
      optimizer: Whether such a copy includes the optimizer's files.
      dtype: The dtype that the user asked for, if any.
    """

    tree: Tree
    specs: Mapping[Key, Spec]
    unchanged: Collection[Key]
    provenance: Mapping[str, Any]
    memory: int
    root: str | None = None
    drop_in: bool = False
    optimizer: bool = True
    dtype: np.dtype | None = None

    @once
    def leaves(self) -> dict[Key, Stored]:
        return _paths.present(self.tree)

    @once
    def paths(self) -> dict[Key, Key]:
        """Maps the template's paths to the output's."""
        return {leaf.key: key for key, leaf in self.leaves.items()}

    @once
    def texts(self) -> dict[Key, str]:
        return {k: x.value for k, x in self.leaves.items() if isinstance(x.value, str)}


class Sink(Protocol):
    """Takes the arrays of one result, in parts and in any order, from many threads."""

    @property
    def wanted(self) -> Sequence[Key]:
        """The arrays to `write`, in the best order. It copies the others by itself."""
        ...

    def write(self, key: Key, box: Box, array: np.ndarray) -> None: ...

    def commit(self) -> None:
        """Completes the result. No loader opens it before this."""


class Checkpoint(abc.ABC):
    """One checkpoint. Making this object reads nothing, and threads may share it.

    Attributes:
      entry: Its file or folder.
      path: The path by which messages name it.
      checksum: What the words of all its arrays add up to, if the format records it.
      is_weak_match: Whether files of this format often hold other things than weights.
    """

    checksum: int | None = None
    is_weak_match = False

    def __init__(self, entry: Entry) -> None:
        self.entry, self.path = entry, entry.path

    @classmethod
    @abc.abstractmethod
    def recognises(cls, entry: Entry) -> bool: ...

    @abc.abstractmethod
    def _read_tree(self) -> Tree: ...

    @abc.abstractmethod
    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        """Starts a checkpoint of this format at `path`, with this one as template."""

    def companions(self, contents: Contents) -> Mapping[str, Entry | None]:
        """The files to copy to an output, with None for those that the sink writes."""
        return {}

    def run_files(self, run: Entry | None) -> Mapping[str, Entry]:
        """The files that describe the whole run. `run` is its folder, if it has one."""
        return {}

    def left_behind(self, contents: Contents) -> list[str]:
        """The names of the files and folders that an output does not get."""
        return []

    def own_files(self) -> Collection[str]:
        """The files in this checkpoint's folder that its format accounts for."""
        return ()

    def settings(self) -> Mapping[str, Any]:
        """What describes the model, as JSON data, by the name of its file."""
        return {}

    def metrics(self) -> Mapping[str, Any]:
        """What the trainer recorded about this step, as JSON data."""
        return {}

    def provenance(self) -> Any:
        """What made this checkpoint, if it is one of our outputs."""
        return None

    def header(self) -> Mapping[str, str]:
        """The metadata for a safetensors file of these weights."""
        return {"format": "pt"}  # Hugging Face's loaders look for it.

    @once
    def tree(self) -> Tree:
        """The stored structure, in dicts and lists, with a `Stored` for each leaf."""
        with self.reading("its list of arrays"):
            return self._read_tree()

    @once
    def leaves(self) -> dict[Key, Stored]:
        return _paths.present(self.tree)

    def view(self, leaves: Mapping[Key, Stored]) -> "View":
        """Opens the arrays among these leaves, all at once."""
        arrays = {k: x.value for k, x in leaves.items() if isinstance(x.value, Array)}
        with self.reading("its list of arrays"):
            for array in arrays.values():
                array.open()
            return View(self, arrays, {k: x.spec for k, x in arrays.items()})

    def model(self, root: str | None) -> "View":
        """The arrays under `root`. It is an error if there are none."""
        view = self.view(_names.within(self.leaves, root))
        if not view.arrays:
            raise ValueError(f"{self.path} {_names.no_such_root(self.leaves, root)}")
        return view

    def read_json(self, relative: str) -> Any:
        """A JSON file in this checkpoint's folder, or None if there is no such file."""
        with self.reading(relative):
            if not (entry := self.entry.find(relative)):
                return None
            data = entry.read_bytes()
            try:
                return json.loads(data)
            except ValueError as error:
                raise self.damaged(f"{relative} is not JSON ({error})") from None

    def damaged(self, cause: str) -> Unreadable:
        return Unreadable(
            self.path, f"is damaged: {cause}. Restore it from a copy, or leave it out."
        )

    def verify(self) -> None:
        """Raises if a file that was read has changed since the folder was listed."""
        self._compare(x for x in self.entry.listed() if x.was_read)

    def _compare(self, entries: Iterable[Entry]) -> None:
        entries = [x for x in entries if x.is_dir or x.version is not None]
        most = 8 if _storage.is_remote(self.entry.path) else 1
        found = _concurrency.each(_storage.look_up, [x.path for x in entries], most)
        for before, now in zip(entries, found, strict=True):
            if now is None:
                raise FileNotFoundError(
                    f"{before.path} was removed after the run was opened. Open the run "
                    "again, or choose checkpoints that the trainer keeps."
                )
            if before.was_read and now.version != before.version:
                raise OSError(
                    f"{before.path} was written again after the run was opened. Wait "
                    "until it is complete, and open the run again."
                )

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns a failure to read into an error that names its true cause."""
        try:
            yield
        except (ImportError, MemoryError, SystemError):  # The file is not at fault.
            raise
        except Exception as error:  # Each decoder has error types of its own.
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if isinstance(error, OSError) and not is_missing:
                raise
            if _STORAGE_TROUBLE.search(str(error)):
                raise OSError(
                    f"Could not read {what} in {self.path}; check the storage and try "
                    f"again. {str(error).split(' [')[0]}"
                ) from error
            self._compare(self.entry.listed())
            if isinstance(error, Unreadable):
                raise
            raise self.damaged(f"{what} cannot be read") from error


class View(NamedTuple):
    """Some open arrays of a checkpoint, by the paths that a result gives them."""

    checkpoint: Checkpoint
    arrays: Mapping[Key, Array]
    specs: Mapping[Key, Spec]

    def renamed(self, paths: Mapping[Key, Key]) -> "View":
        """The arrays whose paths are keys of `paths`, under the new paths."""
        arrays = {new: self.arrays[old] for old, new in paths.items()}
        return View(
            self.checkpoint, arrays, {v: self.specs[k] for k, v in paths.items()}
        )


def pruned(tree: Tree, kept: Collection[Stored], *, by_name: bool = False) -> Tree:
    """`tree` without its other leaves. In a list, None holds the place of each.

    Empty nodes stay, because a restore's target has them too. With `by_name`, those
    that are named as an optimizer's state go as well.
    """

    def stays(name: object, node: Tree) -> bool:
        leaves = jax.tree.leaves(node)
        if leaves:
            return any(leaf in kept for leaf in leaves)
        return not (by_name and _names.is_optimizer((str(name),)))

    def visit(node: Tree) -> Tree:
        if isinstance(node, dict):
            return {k: visit(x) for k, x in node.items() if stays(k, x)}
        if isinstance(node, list):
            return [visit(x) if stays(n, x) else None for n, x in enumerate(node)]
        return node

    return visit(tree)
