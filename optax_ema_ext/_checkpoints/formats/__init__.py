"""The formats. Each is a `Checkpoint` that reads its format, and can write it too."""

import re
from collections.abc import Collection

from etils import epath

from optax_ema_ext._checkpoints.formats import _levanter, _unsupported
from optax_ema_ext._checkpoints.formats.hugging_face import _hugging_face
from optax_ema_ext._checkpoints.formats.orbax import _orbax
from optax_ema_ext._checkpoints.formats.single_files._file import SingleFile
from optax_ema_ext._checkpoints.formats.zarr import _zarr
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint

_FORMATS = (
    _orbax.Orbax,
    _levanter.Levanter,
    _hugging_face.Folder,
    *_hugging_face.FILE_FORMATS,
)
_METADATA_FILE = re.compile(
    rf"(.*/)?({_orbax.METADATA_FILES}|_ROOT_METADATA|(manifest|metadata)\.json)"
)


def identify(entry: Entry) -> Checkpoint:
    """The checkpoint at `entry`. If its format is unknown, it fails when it is read."""
    for kind in _FORMATS:
        if kind.recognises(entry):
            return kind(entry)
    return _unsupported.Unsupported(entry)


def by_suffix(path: epath.Path) -> type[SingleFile] | None:
    """The single-file format that the path's suffix asks for, if any."""
    suffix = path.suffix.lower()
    for kind in _hugging_face.FILE_FORMATS:
        if suffix == kind.SUFFIX:
            return kind
    return None


def storage_files(names: Collection[str]) -> set[str]:
    """The files among `names` that Orbax's and Levanter's sinks write by themselves."""
    metadata = {name for name in names if _METADATA_FILE.fullmatch(name)}
    return _zarr.store_files(names) | metadata
