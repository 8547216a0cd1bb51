"""Writes Orbax checkpoints: a plain tree, or a copy of a step with other weights.

The files that make a checkpoint open are written last.
"""

import base64
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats import _kinds
from optax_ema_ext._checkpoints.formats.zarr import _zarr, _zarr_writer
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.stored import _leaves
from optax_ema_ext._checkpoints.stored._contents import PROVENANCE, Contents, Fate, Sink
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Tree

INDEX = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMIT = "commit_success.txt"
METRICS = "metrics/metrics"
# The values of `key_type`, which says what one level of a leaf's path is.
LIST_INDEX = 1
_DICT_KEY = 2
_CHECKS = 8  # The most arrays that are checked at once, if they are copied as files.
# The stored name of the handler that reads a tree. It is part of Orbax's format.
HANDLER = (
    "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
)
# A copy on each device of whichever program restores it. A named device may be absent.
_REPLICATED = {
    "sharding_type": "NamedSharding",
    "shape": [-1],
    "axis_names": ["devices"],
    "partition_spec": [],
}
EMPTY_NODES = {
    "None": type(None),
    "NamedTuple": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}


class Item(NamedTuple):
    """One tree that Orbax saved.

    Attributes:
      folder: Its folder in the checkpoint, with a final "/"; or "" if it is the whole.
      prefix: What it adds to the paths of its leaves.
      metadata: The content of its `_METADATA`.
      tree: Its structure, with a `Stored` for each leaf.
    """

    folder: str
    prefix: Key
    metadata: dict[str, Any]
    tree: Tree

    @property
    def keys(self) -> list[Key]:
        return [leaf.key for leaf in _leaves.leaves_of(self.tree).values()]

    @property
    def provenance(self) -> Any:
        custom = self.metadata.get("custom_metadata")
        return custom.get(PROVENANCE) if isinstance(custom, dict) else None


def _write_json(path: epath.Path, content: Any) -> None:
    _storage.write(path, json.dumps(content).encode())


def _rows(tree: Tree, describe: Callable[[Key, Stored], Any]) -> dict[str, Any]:
    """The `tree_metadata` of a tree. `describe` gives a leaf's `value_metadata`."""
    rows = {}
    for path, node in _keys.walk(tree):
        key = tuple(map(str, path))
        value = (
            describe(key, node) if isinstance(node, Stored) else _describe_empty(node)
        )
        rows[str(key)] = {
            "key_metadata": [_describe_level(name) for name in path],
            "value_metadata": value,
        }
    return rows


def _describe_level(name: object) -> dict[str, Any]:
    """The `key_metadata` of one level of a path."""
    key_type = LIST_INDEX if isinstance(name, int) else _DICT_KEY
    return {"key": str(name), "key_type": key_type}


def _describe_empty(node: Any) -> dict[str, Any]:
    """The `value_metadata` of None, or of a container with nothing in it."""
    kind = next(name for name, cls in EMPTY_NODES.items() if isinstance(node, cls))
    return {"value_type": kind, "skip_deserialize": True}


def _layout(index: Mapping[str, Any]) -> dict[str, Any]:
    """The `Writer`'s arguments for a store like that which `index` describes."""
    driver = "zarr3" if index.get("use_zarr3") else "zarr"
    return {"driver": driver, "ocdbt": index["use_ocdbt"]}


class Plain(_zarr_writer.Writer):
    """One tree, whose arrays restore as NumPy arrays or onto any mesh.

    Its layout is that of the template's `index`, since Pathways cannot read OCDBT.
    """

    def __init__(
        self,
        folder: epath.Path,
        contents: Contents,
        index: Mapping[str, Any],
        custom_metadata: Any,
    ) -> None:
        self._custom_metadata = custom_metadata or {}
        self._leaf_names = contents.names(".")
        names = {key: self._leaf_names[key] for key in contents.specs}
        super().__init__(folder, contents, names, **_layout(index))

    def _describe(self, key: Key, leaf: Stored) -> dict[str, Any]:
        """The `value_metadata` of a leaf."""
        if isinstance(leaf.value, str):
            kind = "string"
        elif leaf.is_number and leaf.array.spec.dtype.kind in "biu":
            kind = "scalar"
        elif leaf.key_impl:
            kind = "jax.Array"
        else:
            kind = "np.ndarray"
        return {"value_type": kind, "skip_deserialize": False}

    def _write_prng_keys(self, leaves: Mapping[str, Stored]) -> None:
        """Writes the sharding and the generator of each typed PRNG key.

        Orbax restores a typed key only as a `jax.Array`, which needs a sharding.
        """
        encoded = [base64.urlsafe_b64encode(name.encode()).decode() for name in leaves]
        sharding = json.dumps(_REPLICATED)
        _write_json(self._folder / "_sharding", dict.fromkeys(encoded, sharding))
        rows = [
            {
                "array_metadata": {
                    "param_name": name,
                    "write_shape": leaf.shape,
                    "chunk_shape": leaf.shape,
                    "ext_metadata": {"random_key_impl": leaf.key_impl},
                }
            }
            for name, leaf in leaves.items()
        ]
        _write_json(
            self._folder / "array_metadatas/process_0", {"array_metadatas": rows}
        )

    def _write_texts(self) -> None:
        """Writes the strings. Orbax takes a "/" in a string's name for a level."""
        texts = {}
        for key, text in self._contents.texts.items():
            path = tuple(self._leaf_names[key].split("/"))
            texts[path] = text
        _write_json(self._folder / "_strings.json", _keys.nest(texts))

    def commit(self) -> None:
        super().commit()
        contents = self._contents
        if contents.texts:
            self._write_texts()
        prng_keys = {
            self._leaf_names[key]: leaf
            for key, leaf in contents.leaves.items()
            if leaf.key_impl
        }
        if prng_keys:
            self._write_prng_keys(prng_keys)
        tree = contents.tree
        if isinstance(tree, Stored):  # Orbax saves trees, and not a bare array.
            tree = {"params": tree}
        index = {
            "tree_metadata": _rows(tree, self._describe),
            "use_ocdbt": self._ocdbt,
            "use_zarr3": self._driver == "zarr3",
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": {PROVENANCE: contents.provenance},
        }
        _write_json(self._folder / INDEX, index)
        step_metadata = {
            "item_handlers": HANDLER,
            "custom_metadata": self._custom_metadata,
        }
        _write_json(self._folder / STEP_METADATA, step_metadata)
        _storage.write(self._folder / COMMIT, b"")


def _kept(item: Item, contents: Contents) -> list[Key]:
    """The paths of an item's leaves that the output has."""
    return [key for key in item.keys if key in contents.leaves]


def _kept_arrays(item: Item, contents: Contents) -> list[Key]:
    """The paths of an item's arrays that the output has."""
    return [key for key in _kept(item, contents) if key in contents.specs]


def _rewritten(items: Iterable[Item], contents: Contents) -> list[Item]:
    """The items in which something changes. Others are copied as files, or dropped."""
    same = {*contents.unchanged, *contents.texts}
    rewritten = []
    for item in items:
        kept = _kept(item, contents)
        if not kept:
            continue
        is_unchanged = len(kept) == len(item.keys) and same.issuperset(kept)
        if not is_unchanged or item.provenance:
            rewritten.append(item)
    return rewritten


def _is_dropped(item: Item, contents: Contents) -> bool:
    """Whether the output lacks this item. An item without leaves goes by its name."""
    if item.keys:
        return not _kept(item, contents)
    name = item.folder.removesuffix("/")
    return not contents.optimizer and _kinds.is_optimizers(name)


def drop_in_fates(
    files: Collection[str], items: Sequence[Item], contents: Contents
) -> dict[str, Fate]:
    """What becomes of the files that hold or describe the template's items."""
    dropped = tuple(item.folder for item in items if _is_dropped(item, contents))
    rewritten = tuple(item.folder for item in _rewritten(items, contents))
    written = {name for name in _zarr.store_files(files) if name.startswith(rewritten)}
    written |= {folder + INDEX for folder in rewritten}
    written |= {name for name in files if name.endswith(COMMIT)}
    written.add(STEP_METADATA)
    fates = {}
    for name in files:
        if name.startswith(dropped):
            fates[name] = Fate.LEFT_OUT
        elif name in written:
            fates[name] = Fate.WRITTEN
        else:
            fates[name] = Fate.COPIED
    return fates


class DropIn(Sink):
    """A copy of a checkpoint, with its items, layout and metadata.

    Args:
      folder: The output.
      contents: What the output holds.
      items: All the items of the template.
      step_metadata: The content of the template's `_CHECKPOINT_METADATA`.
      files: The template's files that the output has too.
    """

    def __init__(
        self,
        folder: epath.Path,
        contents: Contents,
        items: Sequence[Item],
        step_metadata: Mapping[str, Any],
        files: Collection[str],
    ) -> None:
        self._folder = folder
        self._contents = contents
        self._files = files
        self._step_metadata = step_metadata
        self._items = _rewritten(items, contents)
        self._copied = self._arrays_copied_as_files(items)
        self._writers = [self._start(item) for item in self._items]
        self._by_key: dict[Key, _zarr_writer.Writer] = {}
        for writer in self._writers:
            self._by_key |= dict.fromkeys(writer.wanted, writer)
        self.wanted = list(self._by_key)
        self.chunks = {key: writer.chunks[key] for key, writer in self._by_key.items()}

    def _arrays_copied_as_files(self, items: Sequence[Item]) -> dict[Key, Any]:
        """The arrays that no writer reads. Only `finish` would find them damaged."""
        rewritten = {item.folder for item in self._items}
        arrays = {}
        for item in items:
            if item.folder not in rewritten:
                for key in _kept_arrays(item, self._contents):
                    arrays[key] = self._contents.leaves[key].value
        return arrays

    def _start(self, item: Item) -> _zarr_writer.Writer:
        """Starts the store of a rewritten item, in the layout of the template's."""
        keys = _kept_arrays(item, self._contents)
        names = {key: ".".join(key[len(item.prefix) :]) for key in keys}
        return _zarr_writer.Writer(
            self._folder / item.folder, self._contents, names, **_layout(item.metadata)
        )

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        self._by_key[key].write(key, box, array)

    def _index(self, item: Item) -> dict[str, Any]:
        """The item's new `_METADATA`: less the dropped leaves, plus the provenance."""
        index = dict(item.metadata)
        kept = self._contents.leaves
        is_whole = self._contents.optimizer and all(key in kept for key in item.keys)
        if not is_whole:
            rows = index["tree_metadata"]
            tree = _leaves.pruned(item.tree, kept, by_name=True)
            index["tree_metadata"] = _rows(
                tree, lambda key, _: rows[str(key)]["value_metadata"]
            )
            index.pop("value_metadata_tree", None)
        custom = index.get("custom_metadata") or {}
        if isinstance(custom, dict):
            index["custom_metadata"] = custom | {PROVENANCE: self._contents.provenance}
        return index

    def _new_step_metadata(self) -> dict[str, Any]:
        """The template's step metadata, without its metrics and its dropped items."""
        metadata = dict(self._step_metadata)
        handlers = metadata.get("item_handlers")
        if isinstance(handlers, dict):
            paths = [*self._files, *(item.folder for item in self._items)]
            present = {path.partition("/")[0] for path in paths}
            metadata["item_handlers"] = {
                name: handler for name, handler in handlers.items() if name in present
            }
        metadata["metrics"] = {}
        return metadata

    def _item_folders(self, step_metadata: Mapping[str, Any]) -> set[str]:
        """The subfolders that have an index, a commit file or a handler."""
        folders = set()
        for name in self._files:
            if name.endswith(f"/{INDEX}"):
                folders.add(name.partition("/")[0])
            if f"/{COMMIT}" in name:
                folders.add(name.removesuffix(f"/{COMMIT}"))
        handlers = step_metadata.get("item_handlers")
        if isinstance(handlers, dict):
            folders.update(handlers)
        return folders

    def finish(self) -> None:
        keys = self._contents.team.share(dict.fromkeys(self._copied, 1))
        _concurrency.each(lambda key: self._copied[key].check(), keys, _CHECKS)
        for writer in self._writers:
            writer.finish()

    def commit(self) -> None:
        for writer in self._writers:
            writer.commit()
        for item in self._items:
            _write_json(self._folder / item.folder / INDEX, self._index(item))
        step_metadata = self._new_step_metadata()
        if self._step_metadata:
            _write_json(self._folder / STEP_METADATA, step_metadata)
        # In a bucket, each item needs a commit file. The template's commit files hold
        # the template's path, so the output gets empty ones.
        for folder in sorted(self._item_folders(step_metadata)):
            _storage.write(self._folder / folder / COMMIT, b"")
        _storage.write(self._folder / COMMIT, b"")
