"""What `--overwrite` may delete: what an export wrote, or would write again."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

from optax_ema_ext._io import formats
from optax_ema_ext._io._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._io._contents import File, FileKind
from optax_ema_ext._io._storage import Entry
from optax_ema_ext._io.formats._levanter import Levanter
from optax_ema_ext._io.formats._orbax import Orbax
from optax_ema_ext._io.formats._orbax_writer import COMMIT, INDEX
from optax_ema_ext._io.formats._unsupported import Unsupported
from optax_ema_ext._io.inputs._roles import Kind
from optax_ema_ext._io.inputs._selection import Options, Selection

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


def _checkpoint_in(old: Entry) -> Checkpoint:
    # A drop-in output has its checkpoint one level down. A run that keeps only one step
    # looks the same and must not be replaced, so provenance tells the two apart.
    inner = map(formats.identify, old.children.values())
    inner = [x for x in inner if _record(x).get("drop_in") == x.path.name]
    return inner[0] if len(inner) == 1 else formats.identify(old)


def is_a_trainers(old: Entry) -> bool:
    """Whether it has no record, and is not an output of the first release either.

    Those hold one tree of weights, and are never among a run's steps.
    """
    checkpoint, path = _checkpoint_in(old), old.path
    if _record(checkpoint):
        return False
    if isinstance(checkpoint, Levanter):
        return True
    if isinstance(checkpoint, Orbax) and INDEX not in checkpoint.entry.children:
        return True
    try:
        roles = Selection(checkpoint, Options()).roles.values()
    except Unreadable:
        return True
    is_step = re.fullmatch(r"((step|ckpt|checkpoint)[-_])?\d+", path.name)
    return bool(is_step) or any(role.kind is Kind.OPTIMIZER for role in roles)


def foreign_files(old: Entry, originals: Mapping[str, File]) -> list[str]:
    """The files in an old output that must not be deleted.

    Args:
      old: Its folder.
      originals: The files of the new output's template, with "../" before its run's.
    """
    checkpoint = _checkpoint_in(old)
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
