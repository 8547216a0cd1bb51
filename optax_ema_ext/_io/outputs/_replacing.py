"""What `--overwrite` may delete: what an export wrote, or would write again."""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

from optax_ema_ext._io import formats
from optax_ema_ext._io._checkpoint import Checkpoint
from optax_ema_ext._io._contents import File, FileKind
from optax_ema_ext._io._storage import Entry
from optax_ema_ext._io.formats._orbax_writer import COMMIT
from optax_ema_ext._io.formats._unsupported import Unsupported

_LARGEST = 2**27  # The bytes above which a file is known by its size alone.
_STATE = FileKind.STORE, FileKind.TRAINER, FileKind.OPTIMIZER, FileKind.SMALL_PICKLE


def _without_dtype(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _without_dtype(x) for k, x in config.items() if not k.endswith("dtype")}


def fingerprint(file: Entry) -> str:
    """Changes with the file, apart from the dtype that an export sets in a config."""
    if file.size > _LARGEST:
        return str(file.size)
    data = file.read_bytes()
    if file.path.name == "config.json":
        with contextlib.suppress(ValueError):
            data = json.dumps(_without_dtype(json.loads(data)), sort_keys=True).encode()
    return f"{len(data)}-{zlib.crc32(data):08x}"


def _record(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        made = checkpoint.provenance()
    except ValueError:
        return {}
    return made if isinstance(made, dict) else {}


def foreign_files(old: Entry, originals: Mapping[str, File]) -> list[str]:
    """The files in an old output that must not be deleted.

    Args:
      old: Its folder.
      originals: The files of the new output's template, with "../" before its run's.
    """
    # A drop-in output has its checkpoint one level down. A run that keeps only one step
    # looks the same and must not be replaced, so provenance tells the two apart.
    inner = map(formats.identify, old.children.values())
    inner = [x for x in inner if _record(x).get("drop_in") == x.path.name]
    checkpoint = inner[0] if len(inner) == 1 else formats.identify(old)
    own, made = {".", *checkpoint.own_files()}, _record(checkpoint)
    recorded = made.get("files")

    def is_ours(file: Entry) -> bool:
        name = os.path.relpath(file.path, checkpoint.path)
        if name in own or name.endswith(".DS_Store") or name == f"../metadata/{COMMIT}":
            return True
        if (
            recorded
            and name in recorded
            and recorded[name] in (None, fingerprint(file))
        ):
            return True
        if not (original := originals.get(name)):
            return False
        # The first release recorded no files, and the trainer's state differs by step.
        if original.kind in _STATE and not recorded:
            return bool(made)
        try:
            return fingerprint(file) == fingerprint(original.entry)
        except FileNotFoundError:  # The trainer has deleted the input.
            return False

    files = old.files()
    if isinstance(checkpoint, Unsupported):
        return list(files)
    return [name for name, file in files.items() if not is_ours(file)]
