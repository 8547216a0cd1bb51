"""What `--overwrite` may delete: only what an export can be shown to have written."""

import contextlib
import json
import os
import zlib
from typing import Any

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import COMMIT
from optax_ema_ext._checkpoints.formats.single_files._msgpack import Msgpack
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint

_LARGEST = 2**27  # The bytes above which a file is known by its size alone.
# An Orbax manager writes these beside the steps of any run that it opens.
_OF_A_MANAGER = f"../metadata/{COMMIT}", "../metadata/_ROOT_METADATA"


def _without_dtype(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _without_dtype(x) for k, x in config.items() if not k.endswith("dtype")}


def fingerprint(file: Entry) -> str:
    """A short hash of a file. It ignores the dtype that an export sets in a config."""
    if file.size > _LARGEST:
        return str(file.size)
    data = file.read_bytes()
    if file.path.name == "config.json":
        with contextlib.suppress(ValueError):
            data = json.dumps(_without_dtype(json.loads(data)), sort_keys=True).encode()
    return f"{len(data)}-{zlib.crc32(data):08x}"


def _provenance_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's provenance, which is empty if it is missing or damaged."""
    try:
        provenance = checkpoint.provenance()
    except ValueError:
        return {}
    return provenance if isinstance(provenance, dict) else {}


def _checkpoint_in(old: Entry) -> Checkpoint:
    """The checkpoint of an old output, which a drop-in output has one level down.

    A run that keeps only one step looks the same and must not be replaced, so the
    provenance tells the two apart.
    """
    drop_ins = []
    for child in old.children.values():
        checkpoint = formats.identify(child)
        if _provenance_of(checkpoint).get("drop_in") == checkpoint.path.name:
            drop_ins.append(checkpoint)
    return drop_ins[0] if len(drop_ins) == 1 else formats.identify(old)


def is_an_output(old: Entry) -> bool:
    """Whether `old` has our provenance, or is a .msgpack file, which can hold none."""
    checkpoint = _checkpoint_in(old)
    if isinstance(checkpoint, Msgpack):
        is_pretrained = old.path.name.startswith("flax_model")
        return old.path.suffix.lower() == Msgpack.SUFFIX and not is_pretrained
    return bool(_provenance_of(checkpoint))


def foreign_files(old: Entry) -> list[str]:
    """The files in an old output's folder that its export did not leave as they are."""
    checkpoint = _checkpoint_in(old)
    unrecorded = {".", *checkpoint.own_files(), *_OF_A_MANAGER}
    recorded = _provenance_of(checkpoint).get("files") or {}

    def is_ours(file: Entry) -> bool:
        name = os.path.relpath(file.path, checkpoint.path)
        if name in unrecorded or name.endswith(".DS_Store"):
            return True
        if name not in recorded:
            return False
        if recorded[name] is not None:
            return recorded[name] == fingerprint(file)
        # The file was written, not copied. If it holds weights, it has provenance too.
        return formats.by_suffix(file.path) is None or is_an_output(file)

    return [name for name, file in old.files().items() if not is_ours(file)]
