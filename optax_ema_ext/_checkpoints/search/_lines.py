"""A file of lines that several writers add to, on a disk or in a bucket.

A bucket can only replace a whole object. So there, a line is added by a conditional
write, and once an object is large the lines go on in "NAME.part-2", and so on.
"""

import codecs
from collections.abc import Iterator

from etils import epath

from optax_ema_ext._checkpoints.storage import _storage

PART_SIZE = 2**18  # Bytes.


class Lines:
    """A file of lines. Opening it makes it if need be, and checks that it is usable."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._newest = 1  # The number of the last part that is known to exist.
        entry = _storage.look_up(path)
        if entry and entry.is_dir:
            raise ValueError(f"The record {path} is a folder. Name a file.")
        if not entry and _storage.look_up(self._part(2)):
            raise ValueError(
                f"{self._part(2)} is the rest of a record whose start, {path}, is "
                "missing. Restore that, or name another file."
            )
        if not _storage.is_remote(path):
            _storage.append(path, b"")
        elif not entry:
            _storage.swap(path, None, b"")

    def _part(self, number: int) -> epath.Path:
        if number == 1:
            return self.path
        return self.path.with_name(f"{self.path.name}.part-{number}")

    def read(self) -> Iterator[tuple[epath.Path, int, bytes]]:
        """Each line that is not blank, with its file and its number there."""
        number = 1
        while True:
            path = self._part(number)
            data = _storage.read_if_there(path)
            if data is None:
                return
            self._newest = number
            lines = data.removeprefix(codecs.BOM_UTF8).split(b"\n")
            for index, line in enumerate(lines, 1):
                if line.strip():
                    yield path, index, line.strip()
            number += 1

    def add(self, line: bytes) -> None:
        if not _storage.is_remote(self.path):
            _storage.append_line(self._part(self._newest), line)
            return
        while not self._try_adding(line):
            pass  # Another writer was quicker, or the part was full.

    def _try_adding(self, line: bytes) -> bool:
        """Adds a line to the newest part in a bucket, and says whether that worked."""
        path = self._part(self._newest)
        old = _storage.read_if_there(path)
        kept = old or b""
        if len(kept) >= PART_SIZE:
            self._newest += 1
            return False
        if kept and not kept.endswith(b"\n"):
            kept += b"\n"
        return _storage.swap(path, old, kept + line + b"\n")
