"""Makes an output appear whole or not at all.

An export never changes an input, or deletes a file that it did not write.
"""

import contextlib
import dataclasses
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping

import psutil
from etils import epath

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.outputs import _replacing
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.storage import _concurrency, _storage, _team
from optax_ema_ext._checkpoints.storage._storage import Entry

# The files by which a reader takes a folder for complete.
_LAST_FILES = re.compile(r"commit_success\.txt|metadata\.json|.*\.index.*\.json")


def _is_among(path: epath.Path, others: Iterable[epath.Path]) -> bool:
    """Whether a path is one of the others, by name or as the same file.

    Names count too, since a mounted bucket has no lasting inode numbers.
    """
    for other in others:
        with contextlib.suppress(OSError):
            if path == other or os.path.samefile(path, other):
                return True
    return False


def _holds_anything(folder: Entry) -> bool:
    """Whether a folder has any content.

    In some buckets, folders outlive their objects. Such folders count as absent.
    """
    if _storage.is_remote(folder.path):
        return bool(_storage.files_below(folder.path))
    return bool(folder.children)


def _overlaps(target: epath.Path, path: epath.Path) -> bool:
    """Whether the real path `target` is the input `path`, lies in it, or holds it."""
    # A link counts both where it leads and where it stands.
    real = _storage.real(path)
    folder = _storage.real(path.parent)
    at_or_above = (real, *real.parents, folder, *folder.parents)
    return _is_among(real, target.parents) or _is_among(target, at_or_above)


def _beside(target: epath.Path, label: str) -> epath.Path:
    """A fresh path beside `target`, such as "out.unfinished-1a2b3c4d"."""
    return target.with_name(f"{target.name}.{label}-{uuid.uuid4().hex[:8]}")


@dataclasses.dataclass(frozen=True)
class Destination:
    """A place to write to.

    Attributes:
      path: The path as the user gave it. If it is a link, its target is written.
      is_file: Whether it is to be one file.
      inputs: Paths that the output must not overlap.
      files: The new checkpoint's files. Each has its source, or None if it is written.
        In a drop-in output, the files beside the checkpoint start with "../".
      overwrite: Whether it may replace a checkpoint.
    """

    path: epath.Path
    is_file: bool
    inputs: Collection[epath.Path]
    files: Mapping[str, Entry | None]
    overwrite: bool

    def check(self) -> None:
        """Raises unless it is safe to write here now."""
        team = _team.Team(is_shared=_team.is_joined())
        if team.index != 0:
            raise ValueError(
                "One process writes an output: call this under `if jax.process_index() "
                "== 0`. To share an export, call it in all with distributed=True."
            )
        old = _storage.look_up(_storage.real(self.path))
        is_taken = old is not None and (not old.is_dir or _holds_anything(old))
        self._check_apart()
        if old and is_taken:
            self._check_replaceable(old)
        if old and old.is_dir and not _storage.is_remote(old.path):
            self._check_movable(old.path)
        if is_taken and not self.overwrite:
            raise FileExistsError(
                f"{self.path} exists. Pass --overwrite, or overwrite=True, to replace "
                "it."
            )

    def check_place(self) -> None:
        """Raises if no output can ever be here, whatever the place holds now."""
        self._check_apart()
        if os.path.isdir(self.path):
            self._check_movable(_storage.real(self.path))

    def check_shared(self, work: epath.Path) -> None:
        """Raises unless this process sees the place that process 0 is writing to."""
        if not _storage.look_up(work if _storage.is_remote(work) else work.parent):
            raise OSError(
                f"It does not see the {self.path} of process 0. Write to a bucket, or "
                "to a file system that all the processes share."
            )

    def _check_movable(self, folder: epath.Path) -> None:
        """Raises if a folder is a mount point or the working folder.

        An output replaces its folder, and a mount or a shell would not follow.
        """
        mounts = {x.mountpoint for x in psutil.disk_partitions(all=True)}
        is_mounted = str(folder) in mounts or os.path.ismount(folder)
        if is_mounted or os.path.samefile(folder, "."):
            raise ValueError(
                f"{self.path} is a mount point or the working folder, which cannot be "
                f"replaced. Name a new folder in it, such as {self.path / 'average'}."
            )

    def _check_apart(self) -> None:
        """Raises if the output is an input, lies inside one, or holds one."""
        target = _storage.real(self.path)
        for path in self.inputs:
            if _overlaps(target, path):
                raise ValueError(
                    f"The output {self.path} overlaps the input {path}, and inputs are "
                    "only ever read. Choose another output."
                )

    def _check_replaceable(self, old: Entry) -> None:
        """Raises unless `old` is a local output with only what an export wrote."""
        if _storage.is_remote(old.path):
            raise FileExistsError(
                f"{self.path} exists, and a bucket cannot replace an output in one "
                "step. Choose another output, or delete that one first."
            )
        if not (_replacing.is_an_output(old) and (old.is_dir or self.is_file)):
            raise ValueError(
                f"{self.path} exists, and has no record that an export wrote it, so it "
                "is never replaced. Choose another output."
            )
        foreign = _replacing.foreign_files(old) if old.is_dir else []
        if foreign:
            raise ValueError(
                f"{self.path} holds other things than an output, such as {foreign[0]}, "
                "which no export wrote as it is. Choose another output, or move those "
                "away."
            )

    @contextlib.contextmanager
    def publishing(self) -> Iterator[epath.Path]:
        """Gives a path to write to, which is the output if the block succeeds."""
        self.check()
        if _storage.is_remote(self.path):
            yield from self._in_place()
        else:
            yield from self._by_renaming()

    def _by_renaming(self) -> Iterator[epath.Path]:
        """Publishes a local output, which is written beside its place and moved in."""
        target = _storage.real(self.path)
        work = _beside(target, "unfinished")
        with making_parents(work):
            try:
                work.mkdir()
                if not self.is_file:
                    self._try_renaming(work)
                yield work / self.path.name
                _storage.flush(work / self.path.name)
                self.check()  # Much may have happened there since the first check.
                if self.is_file and not self.overwrite:
                    _storage.write(target, b"", exclusive=True)
                move_in(work / self.path.name, target, _beside(target, "replaced"))
            finally:  # After a process is lost, the others may still be writing.
                shutil.rmtree(work, ignore_errors=True)

    def _try_renaming(self, work: epath.Path) -> None:
        """Raises now, before any work is done, if folders here cannot be renamed."""
        _storage.write(work / ".probe/file", b"")
        try:
            os.rename(work / ".probe", work / ".renamed")
        except OSError as error:
            raise OSError(
                f"The file system of {self.path} cannot rename a folder ({error}), as "
                "a mounted bucket cannot. Write to its gs:// or s3:// URL instead."
            ) from error

    def _in_place(self) -> Iterator[epath.Path]:
        """Publishes to a bucket, which cannot rename.

        A folder holds a marker until it is complete.
        """
        if self.is_file:
            yield self.path
            return
        marker = self.path / _discovery.UNFINISHED
        self._claim(marker)
        try:
            yield self.path
        except BaseException:
            with contextlib.suppress(OSError):  # The first error says more.
                self._remove_own_files()
                _storage.remove(marker)
            raise
        _storage.remove(marker)

    def _claim(self, marker: epath.Path) -> None:
        """Writes the marker. It raises if the folder has another marker or any file."""
        token = uuid.uuid4().hex.encode()
        # If a reply is lost, the client tries again and finds the marker that it wrote.
        with contextlib.suppress(FileExistsError):
            _storage.write(marker, token, exclusive=True)
        written = _storage.look_up(marker)
        if not written or written.read_bytes() != token:
            raise FileExistsError(
                f"Another export is writing {self.path}. Choose another output."
            )
        if _storage.files_below(self.path).keys() != {marker.name}:
            _storage.remove(marker)
            raise FileExistsError(f"{self.path} exists. Choose another output.")

    def _remove_own_files(self) -> None:
        """Clears a failed output in a bucket, and spares what others have put there."""
        files = Entry(self.path, is_dir=True).files()
        planned = {name.removeprefix("../") for name in self.files}
        written = formats.storage_files(files)
        for name in files:
            # A drop-in output has its checkpoint one level down.
            _, _, inner_name = name.partition("/")
            if name in planned or inner_name in planned:
                written.add(name)
        _concurrency.each(_storage.remove, [files[name].path for name in written])


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies an output. It ends with the files that show a checkpoint as complete."""
    entry = _storage.look_up(source) or Entry(source, is_dir=False)
    files = {target / name: file for name, file in entry.files().items()}
    if not files:  # The output is one file.
        files = {target: entry}
    early = [path for path in files if not _LAST_FILES.fullmatch(path.name)]
    late = [path for path in files if _LAST_FILES.fullmatch(path.name)]
    for paths in (early, late):
        _concurrency.each(lambda path: files[path].copy_to(path), paths)
    _storage.flush(target)


def move_in(new: epath.Path, target: epath.Path, old: epath.Path) -> None:
    """Puts `new` at `target`. What was there waits at `old`, and is then deleted.

    `new` must have been flushed to the disk.
    """
    try:
        if target.is_dir():  # One rename cannot replace a full folder.
            if new.is_dir():
                shutil.copymode(target, new)
            os.rename(target, old)
        os.replace(new, target)
    except BaseException as error:
        if old.exists() and not target.exists():
            with contextlib.suppress(OSError):
                os.rename(old, target)
        if old.exists():
            raise OSError(
                f"Could not replace {target} ({error!r}). Nothing of the old output "
                f"was deleted: its files are in {old} and {target}."
            ) from error
        raise
    for folder in target.parents:  # Any of them may be new.
        _storage.flush_names(folder)
    _storage.remove(old)


@contextlib.contextmanager
def making_parents(path: epath.Path) -> Iterator[None]:
    """Makes the local folders above `path`, and removes those that end up empty."""
    missing = []
    if not _storage.is_remote(path):
        missing = [folder for folder in path.parents if not folder.exists()]
    try:
        if missing:
            os.makedirs(path.parent, exist_ok=True)
        yield
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
