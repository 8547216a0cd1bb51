"""What every format provides: a description of a checkpoint, and a way to write one."""

import abc
import contextlib
import json
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import zstandard
from etils import epath

from optax_ema_ext._checkpoints.storage import _concurrency, _failures, _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored import _leaves, _limits
from optax_ema_ext._checkpoints.stored._contents import (
    Contents,
    Fate,
    File,
    FileKind,
    Sink,
)
from optax_ema_ext._checkpoints.stored._leaves import Array, Spec, Stored
from optax_ema_ext._util._keys import Key, Tree

# What decoders raise for bytes that they cannot read, or a file that is not there.
# TensorStore raises a ValueError for a failed request too. Any other error is the
# storage's or our own, and is never called damage.
_READ_ERRORS = (
    ValueError,
    EOFError,
    RecursionError,
    FileNotFoundError,
    NotADirectoryError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)
_LOOK_UPS = 8  # The most files in a bucket that are checked for changes at once.


class Unreadable(ValueError):
    """A checkpoint is damaged, unfinished, or in a format that is not supported."""

    def __init__(self, path: epath.Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


def has_form(data: Any, form: Any) -> bool:
    """Whether decoded JSON has the given form.

    A form is a type, `[form]` for a list, `{str: form}` for a dict with any names, or a
    dict that gives the form of each required field.
    """
    if isinstance(form, list):
        return isinstance(data, list) and all(has_form(x, form[0]) for x in data)
    if not isinstance(form, dict):
        return isinstance(data, form)
    if not isinstance(data, dict):
        return False
    fields = dict.fromkeys(data, form[str]) if str in form else form
    return all(
        name in data and has_form(data[name], field) for name, field in fields.items()
    )


class SaveTime(NamedTuple):
    """When a checkpoint was saved, and whether its format says so or only its files."""

    seconds: float
    is_recorded: bool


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
        self.entry = entry
        self.path = entry.path

    @property
    def name(self) -> str:
        """The last part of its path, or its public name on the Hub."""
        return str(self.path) if _storage.is_on_hub(self.path) else self.path.name

    @classmethod
    @abc.abstractmethod
    def recognises(cls, entry: Entry) -> bool:
        """Whether the file or folder is a checkpoint of this format."""

    @abc.abstractmethod
    def _read_tree(self) -> Tree:
        """Reads the value of `tree`."""

    @abc.abstractmethod
    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        """Starts a checkpoint of this format at `path`, with this one as template."""

    @once
    def files(self) -> Mapping[str, File]:
        """What this checkpoint's folder holds, by relative path."""
        with self.reading("its list of files"):
            return self._list_files()

    def _list_files(self) -> Mapping[str, File]:
        return {}

    def fates(self, contents: Contents) -> dict[str, Fate]:
        """What becomes of each file in an output that has this one as its template."""
        return {name: contents.fate(name, x.kind) for name, x in self.files.items()}

    def component(self, contents: Contents) -> str:
        """The subfolder that becomes the output, with a final "/"; or "" for all."""
        return ""

    def run_files(self, run: Entry | None) -> Mapping[str, Entry | None]:
        """The files that describe the whole run, with None for an empty file.

        `run` is the run's folder, if the user named that folder.
        """
        return {}

    def unfinished(self) -> str | None:
        """Why its format takes this checkpoint's save for unfinished, if it does."""
        return None

    def own_files(self) -> Collection[str]:
        """The files of its store, which an output's provenance does not list."""
        return ()

    def names_in_one_file(self) -> Mapping[Key, Key] | None:
        """Each leaf's path in an output of one file, or None if no path changes."""
        return None

    def saved_at(self) -> SaveTime | None:
        """When this checkpoint was saved, if that is known."""
        return None if self.entry.is_dir else SaveTime(self.entry.time, False)

    def settings(self) -> Mapping[str, Any]:
        """What the format itself says of the model, as JSON data, by its place."""
        return {}

    def side_files(self) -> Mapping[str, Entry]:
        """The files that may describe the model."""
        files = self.files.items()
        return {name: x.entry for name, x in files if x.kind is FileKind.COMPANION}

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
        return _leaves.leaves_of(self.tree)

    def view(self, leaves: Mapping[Key, Stored]) -> "View":
        """Opens the arrays among these leaves, all at once."""
        arrays = {
            key: leaf.value
            for key, leaf in leaves.items()
            if isinstance(leaf.value, Array)
        }
        with self.reading("its list of arrays"):
            for array in arrays.values():
                array.open()
            for key, array in arrays.items():
                _limits.check_size(key, array.spec.shape, array.chunk)
            specs = {key: array.spec for key, array in arrays.items()}
            return View(self, arrays, specs)

    def read_json(self, relative: str, form: Any) -> Any:
        """A JSON file in this checkpoint's folder, or None if there is no such file."""
        with self.reading(relative):
            entry = self.entry.find(relative)
            if not entry:
                return None
            data = entry.read_bytes()
            try:
                return self.expect(json.loads(data), form, relative)
            except json.JSONDecodeError as error:
                raise self.damaged(f"{relative} is not JSON ({error})") from None

    def expect(self, data: Any, form: Any, what: str) -> Any:
        """Returns decoded JSON if it has this form; see `has_form`."""
        if not has_form(data, form):
            raise self.damaged(f"{what} is not what its format prescribes")
        return data

    def damaged(self, cause: str) -> Unreadable:
        """The error to raise if this checkpoint's bytes are wrong."""
        return Unreadable(
            self.path, f"is damaged: {cause}. Restore it from a copy, or leave it out."
        )

    def verify(self) -> None:
        """Raises if a file that was read has changed since the folder was listed."""
        self._require_unchanged(x for x in self.entry.listed() if x.was_read)

    def _require_unchanged(self, entries: Iterable[Entry]) -> None:
        """Raises if an entry is gone, or if a file that was read has changed."""
        entries = [x for x in entries if x.is_dir or x.version is not None]
        most = _LOOK_UPS if _storage.is_remote(self.entry.path) else 1
        current = _concurrency.each(_storage.look_up, [x.path for x in entries], most)
        for before, now in zip(entries, current, strict=True):
            if now is None:
                raise FileNotFoundError(
                    f"{before.path} was removed after the run was opened. Open the run "
                    "again, or choose checkpoints that the trainer keeps."
                )
            if before.was_read and now.version != before.version:
                raise _storage.Rewritten(
                    f"{before.path} was written again after the run was opened. Wait "
                    "until it is complete, and open the run again."
                )

    def _is_out_of_reach(self) -> bool:
        """Whether the bucket refuses any read, as it does without credentials."""
        return _storage.is_remote(self.entry.path) and not _storage.answers(self.entry)

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns a failure to read `what` into an error that names its true cause.

        That is an exceeded limit, a failed request, a file that has changed or gone
        since it was listed, or else damage.
        """
        try:
            yield
        except _limits.Exceeded as error:
            raise Unreadable(self.path, str(error)) from None
        except _READ_ERRORS as error:
            request_failed = isinstance(_failures.typed(error), _failures.RequestFailed)
            if request_failed or self._is_out_of_reach():
                raise OSError(
                    f"Could not read {what} in {self.path}; check the storage and try "
                    f"again. {_storage.explain(error, self.entry.path)}"
                ) from error
            self._require_unchanged(self.entry.listed())
            if isinstance(error, Unreadable):
                raise
            raise self.damaged(f"{what} cannot be read") from error


class View(NamedTuple):
    """Some open arrays of a checkpoint, by the paths that a plan gives them."""

    checkpoint: Checkpoint
    arrays: Mapping[Key, Array]
    specs: Mapping[Key, Spec]

    def renamed(self, paths: Mapping[Key, Key]) -> "View":
        """The arrays whose paths are keys of `paths`, under the new paths."""
        arrays = {new: self.arrays[old] for old, new in paths.items()}
        specs = {new: self.specs[old] for old, new in paths.items()}
        return View(self.checkpoint, arrays, specs)
