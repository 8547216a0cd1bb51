"""The formats. Each is a `Checkpoint` that reads one, and writes one like itself."""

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


def identify(entry: Entry) -> Checkpoint:
    """The checkpoint at `entry`. One of no known format fails when it is read."""
    kind = next((x for x in _FORMATS if x.recognises(entry)), _unsupported.Unsupported)
    return kind(entry)


def by_suffix(path: epath.Path) -> type[SingleFile] | None:
    """The single-file format that a name asks for, if it asks for one."""
    suffix = path.suffix.lower()
    return next((x for x in _hugging_face.FILE_FORMATS if suffix == x.SUFFIX), None)


def storage_files(names: Collection[str]) -> set[str]:
    """Those of these files that Orbax's and Levanter's sinks write by themselves."""
    metadata = (
        rf"(.*/)?({_orbax.METADATA_FILES}|_ROOT_METADATA|(manifest|metadata)\.json)"
    )
    return _zarr.store_files(names) | {x for x in names if re.fullmatch(metadata, x)}
