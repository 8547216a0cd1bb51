"""Flax's msgpack files, such as `checkpoint_300` and `flax_model.msgpack`.

The format has no index, so a file is read and written whole. Its arrays then wait in a
scratch file, so that only one input is in memory at a time.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats.single_files import _file, _raw
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored import _regions
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import Contents, Sink
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Tree

_ONE_AT_A_TIME = threading.Lock()


def _mapped(fn: Callable[[Key, Any], Any], tree: Tree, key: Key = ()) -> Tree:
    if isinstance(tree, dict):
        return {k: _mapped(fn, tree[k], (*key, str(k))) for k in sorted(tree, key=str)}
    if isinstance(tree, list | tuple):
        return [_mapped(fn, x, (*key, str(n))) for n, x in enumerate(tree)]
    return None if tree is None else fn(key, tree)


class Msgpack(_file.SingleFile):
    """One file from `flax.serialization.to_bytes`."""

    SUFFIX = ".msgpack"
    is_weak_match = True

    @staticmethod
    def _starts_like_one(head: bytes) -> bool:
        """Whether it starts with a map whose first key is a string."""
        first_key = head[3:4] if head[:1] == b"\xde" else head[1:2]
        is_map = b"\x81" <= head[:1] <= b"\x8f" or head[:1] == b"\xde"
        return is_map and (b"\xa1" <= first_key <= b"\xbf" or first_key == b"\xd9")

    def _read_tree(self) -> Tree:
        from flax import serialization  # It is slow to import.

        self._scratch = _raw.Scratch()
        copy = Entry(self._scratch.path, is_dir=False)
        with _ONE_AT_A_TIME, open(copy.path, "wb") as file:

            def set_aside(key: Key, value: Any) -> Stored:
                if isinstance(value, str) and value.startswith("//GDAPlaceholder:"):
                    raise Unreadable(
                        self.path,
                        f"holds only a placeholder for {_keys.spell(key)!r}: Flax "
                        "saved its sharded arrays in another folder, which is not "
                        "supported. Restore it, and save it again with Orbax.",
                    )
                if isinstance(value, str):
                    return Stored(key, value)
                array, offset = np.asarray(value, order="C"), file.tell()
                if array.dtype.kind in "OSU":
                    raise Unreadable(
                        self.path,
                        f"holds {_keys.spell(key)!r} as {type(value).__name__}, which "
                        "is not supported. Save it again with arrays, numbers and "
                        "strings.",
                    )
                file.write(array.reshape(-1).view(np.uint8).data)
                stored = _raw.Array(copy, offset, Spec(array.shape, array.dtype))
                return Stored(key, stored, type(value) in (bool, int, float))

            data: Any = self.entry.read(0, self.entry.size)().data
            try:
                tree = serialization.msgpack_restore(data)
            except (
                TypeError,
                LookupError,
            ) as error:  # Flax's decoder raises these too.
                raise ValueError(error) from error
            return _mapped(set_aside, tree)

    @staticmethod
    def create(path: epath.Path, contents: Contents, template: Checkpoint) -> "_Sink":
        return _Sink(path, contents, keeps_lists=isinstance(template, Msgpack))


class _Sink(Sink):
    def __init__(self, path: epath.Path, contents: Contents, keeps_lists: bool) -> None:
        self._path, self._contents, self._keeps_lists = path, contents, keeps_lists
        self._arrays = {
            k: np.empty(x.shape, x.dtype) for k, x in contents.specs.items()
        }
        self.wanted = list(contents.specs)

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        self._arrays[key][_regions.slices(box)] = array

    def commit(self) -> None:
        from flax import serialization

        def value(_: Key, leaf: Stored) -> Any:
            if isinstance(leaf.value, str):
                return leaf.value
            array = self._arrays.pop(leaf.key)
            return array.item() if leaf.is_number else array

        tree = _mapped(value, self._contents.tree)
        if not self._keeps_lists:  # Flax's `from_bytes` expects dicts in their place.
            tree = serialization.to_state_dict(tree)
        draft = _raw.Draft(self._path)
        _storage.write(
            draft.local, serialization.msgpack_serialize(tree, in_place=True)
        )
        draft.finish()
