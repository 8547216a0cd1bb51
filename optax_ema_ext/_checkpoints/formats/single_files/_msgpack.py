"""Flax's msgpack files, such as `checkpoint_300` and `flax_model.msgpack`.

The format has no index, so a file is read and written whole. Its arrays then wait in a
scratch file, so that only one input is in memory at a time.
"""

import functools
import threading
from collections.abc import Callable
from typing import IO, Any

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
# The first bytes of msgpack's types. A short map or string has its length in that byte.
_SHORT_MAPS = range(0x81, 0x90)
_LONG_MAP = 0xDE  # Two bytes of length follow.
_SHORT_STRINGS = range(0xA1, 0xC0)
_LONG_STRING = 0xD9


def _mapped(fn: Callable[[Key, Any], Any], tree: Tree, key: Key = ()) -> Tree:
    """The tree with `fn(path, leaf)` for each leaf but None. Dicts become sorted."""
    if isinstance(tree, dict):
        names = sorted(tree, key=str)
        return {name: _mapped(fn, tree[name], (*key, str(name))) for name in names}
    if isinstance(tree, list | tuple):
        return [_mapped(fn, x, (*key, str(n))) for n, x in enumerate(tree)]
    return None if tree is None else fn(key, tree)


class Msgpack(_file.SingleFile):
    """One file from `flax.serialization.to_bytes`."""

    SUFFIX = ".msgpack"
    is_weak_match = True

    @staticmethod
    def _starts_like_one(head: bytes) -> bool:
        """Whether the file starts with a map whose first key is a string."""
        if len(head) > 1 and head[0] in _SHORT_MAPS:
            first_key = head[1]
        elif len(head) > 3 and head[0] == _LONG_MAP:
            first_key = head[3]
        else:
            return False
        return first_key in _SHORT_STRINGS or first_key == _LONG_STRING

    def _read_tree(self) -> Tree:
        from flax import serialization  # Flax is slow to import.

        self._scratch = _raw.Scratch()
        copy = Entry(self._scratch.path, is_dir=False)
        with _ONE_AT_A_TIME, open(copy.path, "wb") as file:
            data: Any = self.entry.read(0, self.entry.size)().data
            try:
                tree = serialization.msgpack_restore(data)
            except (TypeError, LookupError) as error:
                # Flax's decoder raises these errors too for bytes that it cannot read.
                raise ValueError(error) from error
            return _mapped(functools.partial(self._set_aside, copy, file), tree)

    def _set_aside(self, copy: Entry, file: IO[bytes], key: Key, value: Any) -> Stored:
        """The leaf for a value. An array is added to `file`, and read from `copy`."""
        if isinstance(value, str) and value.startswith("//GDAPlaceholder:"):
            raise Unreadable(
                self.path,
                f"holds only a placeholder for {_keys.spell(key)!r}: Flax "
                "saved its sharded arrays in another folder, which is not "
                "supported. Restore it, and save it again with Orbax.",
            )
        if isinstance(value, str):
            return Stored(key, value)
        array = np.asarray(value, order="C")
        if array.dtype.kind in "OSU":  # Objects, bytes and text.
            raise Unreadable(
                self.path,
                f"holds {_keys.spell(key)!r} as {type(value).__name__}, which "
                "is not supported. Save it again with arrays, numbers and strings.",
            )
        offset = file.tell()
        file.write(array.reshape(-1).view(np.uint8).data)
        stored = _raw.Array(copy, offset, Spec(array.shape, array.dtype))
        return Stored(key, stored, is_number=type(value) in (bool, int, float))

    @staticmethod
    def create(path: epath.Path, contents: Contents, template: Checkpoint) -> "_Sink":
        return _Sink(path, contents, keeps_lists=isinstance(template, Msgpack))


class _Sink(Sink):
    """Collects all the arrays in memory, since Flax encodes a whole tree."""

    def __init__(self, path: epath.Path, contents: Contents, keeps_lists: bool) -> None:
        self._path = path
        self._contents = contents
        self._keeps_lists = keeps_lists
        self._arrays = {
            key: np.empty(spec.shape, spec.dtype)
            for key, spec in contents.specs.items()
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
        if not self._keeps_lists:  # Flax's `from_bytes` expects dicts for lists.
            tree = serialization.to_state_dict(tree)
        draft = _raw.Draft(self._path)
        _storage.write(
            draft.local, serialization.msgpack_serialize(tree, in_place=True)
        )
        draft.finish()
