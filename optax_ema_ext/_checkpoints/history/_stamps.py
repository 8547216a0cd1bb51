"""What a checkpoint's files look like from outside. A change is a reason to hash it."""

import hashlib
import re
from typing import NamedTuple

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Entry

_WEIGHT_FILE = re.compile(r".*\.(safetensors|npz|msgpack|index.*\.json)", re.IGNORECASE)
_SAMPLES = 6


class Stamp(NamedTuple):
    """The files that hold or list a checkpoint's arrays.

    Attributes:
      digest: A hash of all their names, sizes, times and tags.
      time: When the largest of them was written.
      latest: When the last of them was written.
      files: How many there are.
      samples: The smallest few of the files' own hashes. A checkpoint may have too many
        files to list, and these tell a deletion from a new save that is no newer.
    """

    digest: str
    time: float
    latest: float
    files: int
    samples: tuple[str, ...]

    def has_only_lost_files(self, earlier: "Stamp") -> bool:
        """Whether nothing was written since `earlier`, and something was deleted."""
        if self.files >= earlier.files or self.latest > earlier.latest:
            return False
        new = set(self.samples).difference(earlier.samples)
        if earlier.files > _SAMPLES:  # Larger hashes may have been there, unsampled.
            new = {sample for sample in new if sample < max(earlier.samples)}
        return not new


def digest(data: object, length: int = 16) -> str:
    """A short hash of any data that has a stable `repr`."""
    return hashlib.sha256(repr(data).encode()).hexdigest()[:length]


def of(entry: Entry) -> Stamp | None:
    """The stamp of a checkpoint as it is now, or None if it has no file at all."""
    if entry.is_dir:
        files = _storage.files_below(entry.path)
        names = formats.storage_files(files) | {*filter(_WEIGHT_FILE.fullmatch, files)}
    else:
        file = _storage.look_up(entry.path)
        files = {"": file} if file else {}
        names = files.keys()
    if not files:
        return None
    hashes = sorted(digest((k, files[k].version, files[k].time), 8) for k in names)
    _, time = max((files[k].size, files[k].time) for k in names or files)
    latest = max((files[k].time for k in names), default=0)
    return Stamp(digest(hashes), time, latest, len(hashes), tuple(hashes[:_SAMPLES]))
