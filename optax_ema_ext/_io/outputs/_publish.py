"""Makes an output appear whole or not at all.

An export never changes an input, or deletes a file that it did not write.
"""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Collection, Iterator, Mapping

from etils import epath

from optax_ema_ext._io import _concurrency, _hosts, _storage, formats
from optax_ema_ext._io._checkpoint import Checkpoint
from optax_ema_ext._io._storage import Entry
from optax_ema_ext._io.formats._file import SingleFile
from optax_ema_ext._io.formats._unsupported import Unsupported
from optax_ema_ext._io.inputs import _discovery


def real(path: epath.Path) -> epath.Path:
    """The path with every link followed."""
    return path if "://" in str(path) else epath.Path(os.path.realpath(path))


def _identity(path: epath.Path) -> object:
    """The same for any two names of one file or folder."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return str(path)


def _strays(old: Entry, files: Collection[str], notes: Collection[str]) -> list[str]:
    """The files in a folder that do not belong to one checkpoint.

    A file that the new output also has, among its `files` or `notes`, is not a stray.
    """
    # A drop-in output has its checkpoint one level down. A run that keeps only one step
    # looks the same and must not be replaced, so provenance tells the two apart.
    inner = [x for x in map(formats.identify, old.children.values()) if _is_ours(x)]
    if len(inner) == 1:
        name, own = inner[0].path.name, {*inner[0].run_files(None), *notes}
        own |= {name, *(f"{name}/{x}" for x in (*inner[0].own_files(), *files))}
    elif isinstance(whole := formats.identify(old), Unsupported):
        own = set()
    else:
        own = {*whole.own_files(), *files}
    return [x for x in old.files() if x not in own and not x.endswith(".DS_Store")]


def _is_ours(checkpoint: Checkpoint) -> bool:
    """Whether it is the checkpoint that a drop-in export wrote."""
    try:
        made = checkpoint.provenance()
    except ValueError:
        return False
    return isinstance(made, dict) and made.get("drop_in") == checkpoint.path.name


@dataclasses.dataclass(frozen=True)
class Destination:
    """A place to write to.

    Attributes:
      path: The path as the user gave it. If it is a link, its target is written.
      is_file: Whether it is to be one file.
      inputs: Paths that the output must not overlap.
      files: The new checkpoint's files. Each has its source, or None if it is written.
      notes: The files to copy beside that checkpoint, in a drop-in output.
      overwrite: Whether it may replace a checkpoint.
    """

    path: epath.Path
    is_file: bool
    inputs: Collection[epath.Path]
    files: Mapping[str, Entry | None]
    notes: Mapping[str, Entry]
    overwrite: bool

    def check(self) -> None:
        """Raises unless it is safe to write here now."""
        if _hosts.index() != 0:
            raise ValueError(
                "One process writes an output: call this under `if jax.process_index() "
                "== 0`."
            )
        old = _storage.look_up(real(self.path))
        is_taken = old is not None and (not old.is_dir or bool(old.children))
        if old and is_taken:
            self._check_replaceable(old)
        self._check_apart()
        if is_taken and not self.overwrite:
            raise FileExistsError(
                f"{self.path} exists. Pass --overwrite, or overwrite=True, to replace "
                "it."
            )

    def _check_apart(self) -> None:
        """Raises if the output is an input, lies inside one, or holds one."""
        target = real(self.path)
        own, around = _identity(target), set(map(_identity, target.parents))
        for path in self.inputs:
            # A link counts both where it leads and where it stands.
            above = (
                real(path),
                *real(path).parents,
                real(path.parent),
                *real(path.parent).parents,
            )
            if _identity(real(path)) in around or own in map(_identity, above):
                raise ValueError(
                    f"The output {self.path} overlaps the input {path}, and inputs are "
                    "only ever read. Choose another output."
                )

    def _check_replaceable(self, old: Entry) -> None:
        if _storage.is_remote(old.path):
            raise FileExistsError(
                f"{self.path} exists, and a bucket cannot replace an output in one "
                "step. Choose another output, or delete that one first."
            )
        if not old.is_dir and not (
            self.is_file and isinstance(formats.identify(old), SingleFile)
        ):
            raise ValueError(
                f"{self.path} exists and is not a checkpoint. Choose another output."
            )
        if old.is_dir and (strays := _strays(old, self.files, self.notes)):
            raise ValueError(
                f"{self.path} exists and is not a checkpoint, or holds other things "
                f"too, such as {strays[0]}. Choose another output, or move those away."
            )

    @contextlib.contextmanager
    def publishing(self) -> Iterator[epath.Path]:
        """Gives a path to write to, which is the output if the block succeeds."""
        self.check()
        publish = self._in_place if _storage.is_remote(self.path) else self._by_renaming
        yield from publish()

    def _by_renaming(self) -> Iterator[epath.Path]:
        target = real(self.path)
        work = target.with_name(f"{target.name}.unfinished-{uuid.uuid4().hex[:8]}")
        old = target.with_name(f"{target.name}.replaced-{work.name[-8:]}")
        with making_parents(work):
            try:
                work.mkdir()
                yield work / self.path.name
                self.check()  # Much may have happened there since the first check.
                if target.is_dir() and any(target.iterdir()):
                    os.rename(target, old)  # One rename cannot replace a full folder.
                elif target.is_dir():
                    os.rmdir(target)
                if self.is_file and not self.overwrite:
                    _storage.write(target, b"", exclusive=True)
                os.replace(work / self.path.name, target)
            finally:
                if old.exists() and not target.exists():
                    os.rename(old, target)
                _storage.remove(old)
                _storage.remove(work)

    def _in_place(self) -> Iterator[epath.Path]:
        """A bucket cannot rename, so a folder holds a marker until it is complete."""
        if self.is_file:
            yield self.path
            return
        marker = self.path / _discovery.UNFINISHED
        try:
            _storage.write(marker, b"", exclusive=True)
        except FileExistsError:
            raise FileExistsError(
                f"Another export is writing {self.path}. Choose another output."
            ) from None
        if _storage.listing(self.path).keys() != {marker.name}:
            _storage.remove(marker)
            raise FileExistsError(f"{self.path} exists. Choose another output.")
        try:
            yield self.path
        except BaseException:
            with contextlib.suppress(OSError):  # The first error says more.
                self._remove_own_files()
                _storage.remove(marker)
            raise
        _storage.remove(marker)

    def _remove_own_files(self) -> None:
        """Clears a failed output in a bucket, and spares what others have put there."""
        files = Entry(self.path, is_dir=True).files()
        own = formats.storage_files(files) | (files.keys() & self.notes)
        own |= {x for x in files if {x, x.partition("/")[2]} & set(self.files)}
        _concurrency.each(_storage.remove, [files[name].path for name in own])


@contextlib.contextmanager
def making_parents(path: epath.Path) -> Iterator[None]:
    """Makes the local folders above `path`, and removes those that end up empty."""
    missing = (
        [] if _storage.is_remote(path) else [x for x in path.parents if not x.exists()]
    )
    try:
        if missing:
            os.makedirs(path.parent, exist_ok=True)
        yield
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
