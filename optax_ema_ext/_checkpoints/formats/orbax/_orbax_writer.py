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

INDEX, STEP_METADATA = "_METADATA", "_CHECKPOINT_METADATA"
COMMIT, METRICS = "commit_success.txt", "metrics/metrics"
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
    """The `tree_metadata` of a tree. `describe` gives that of a leaf, from its path."""
    rows = {}
    for path, node in _keys.walk(tree):
        key, value = tuple(map(str, path)), None
        if not isinstance(node, Stored):
            kind = next(k for k, x in EMPTY_NODES.items() if isinstance(node, x))
            value = {"value_type": kind, "skip_deserialize": True}
        rows[str(key)] = {
            "key_metadata": [
                {"key": str(x), "key_type": 1 if isinstance(x, int) else 2}
                for x in path
            ],
            "value_metadata": value or describe(key, node),
        }
    return rows


def _layout(index: Mapping[str, Any]) -> dict[str, Any]:
    """The `Writer`'s arguments for a store like the one of this `_METADATA`."""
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
        self._custom_metadata, self._paths = custom_metadata or {}, contents.names(".")
        names = {key: self._paths[key] for key in contents.specs}
        super().__init__(folder, contents, names, **_layout(index))

    def _describe(self, key: Key, leaf: Stored) -> dict[str, Any]:
        kind = "jax.Array" if leaf.key_impl else "np.ndarray"
        if isinstance(leaf.value, str):
            kind = "string"
        elif leaf.is_number and leaf.array.spec.dtype.kind in "biu":
            kind = "scalar"
        return {"value_type": kind, "skip_deserialize": False}

    def _write_prng_keys(self, leaves: Mapping[str, Stored]) -> None:
        """Orbax restores a typed key only as a `jax.Array`, which needs a sharding."""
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

    def commit(self) -> None:
        contents, names = self._contents, self._paths
        super().commit()
        if texts := {names[key]: text for key, text in contents.texts.items()}:
            nested = _keys.nest({tuple(k.split("/")): x for k, x in texts.items()})
            _write_json(self._folder / "_strings.json", nested)
        if keys := {names[k]: x for k, x in contents.leaves.items() if x.key_impl}:
            self._write_prng_keys(keys)
        # Orbax saves trees, and not a bare array.
        tree = (
            {"params": contents.tree}
            if isinstance(contents.tree, Stored)
            else contents.tree
        )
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


def _rewritten(items: Iterable[Item], contents: Contents) -> list[Item]:
    """The items in which something changes. Others are copied as files, or dropped."""
    same = {*contents.unchanged, *contents.texts}

    def changes(item: Item, kept: Sequence[Key]) -> bool:
        is_whole = len(kept) == len(item.keys)
        return not (is_whole and same.issuperset(kept)) or bool(item.provenance)

    return [x for x in items if (kept := _kept(x, contents)) and changes(x, kept)]


def drop_in_fates(
    files: Collection[str], items: Sequence[Item], contents: Contents
) -> dict[str, Fate]:
    """What becomes of the files that hold or describe the template's items."""
    dropped = tuple(
        item.folder
        for item in items
        if not _kept(item, contents)
        and (
            item.keys
            or (not contents.optimizer and _kinds.is_optimizers(item.folder[:-1]))
        )
    )
    folders = tuple(item.folder for item in _rewritten(items, contents))
    written = {x for x in _zarr.store_files(files) if x.startswith(folders)}
    written |= {STEP_METADATA, *(folder + INDEX for folder in folders)}
    written |= {x for x in files if x.endswith(COMMIT)}
    fates = {x: Fate.WRITTEN if x in written else Fate.COPIED for x in files}
    return fates | {x: Fate.LEFT_OUT for x in files if x.startswith(dropped)}


class DropIn(Sink):
    """A copy of a checkpoint, with its items, layout and metadata."""

    def __init__(
        self,
        folder: epath.Path,
        contents: Contents,
        items: Sequence[Item],
        step_metadata: Mapping[str, Any],
        files: Collection[str],
    ) -> None:
        self._folder, self._contents, self._files = folder, contents, files
        self._step_metadata, self._items = step_metadata, _rewritten(items, contents)
        # The other items are copied as files, so nothing else would find them damaged.
        rewritten = {item.folder for item in self._items}
        self._copied: dict[Key, Any] = {
            key: contents.leaves[key].value
            for item in items
            if item.folder not in rewritten
            for key in _kept(item, contents)
            if key in contents.specs
        }
        self._writers = [
            _zarr_writer.Writer(
                folder / item.folder,
                contents,
                {
                    key: ".".join(key[len(item.prefix) :])
                    for key in _kept(item, contents)
                    if key in contents.specs
                },
                **_layout(item.metadata),
            )
            for item in self._items
        ]
        self._by_key = {key: x for x in self._writers for key in x.wanted}
        self.wanted = list(self._by_key)
        self.chunks = {key: x.chunks[key] for key, x in self._by_key.items()}

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        self._by_key[key].write(key, box, array)

    def _index(self, item: Item) -> dict[str, Any]:
        index, kept = dict(item.metadata), self._contents.leaves
        if not (self._contents.optimizer and all(key in kept for key in item.keys)):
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

    def finish(self) -> None:
        own = self._contents.team.share(dict.fromkeys(self._copied, 1))
        _concurrency.each(lambda key: self._copied[key].check(), own, 8)
        for writer in self._writers:
            writer.finish()

    def commit(self) -> None:
        for writer in self._writers:
            writer.commit()
        for item in self._items:
            _write_json(self._folder / item.folder / INDEX, self._index(item))
        if metadata := dict(self._step_metadata):
            present = {*self._files, *(item.folder for item in self._items)}
            present = {name.partition("/")[0] for name in present}
            if isinstance(handlers := metadata.get("item_handlers"), dict):
                metadata["item_handlers"] = {
                    k: x for k, x in handlers.items() if k in present
                }
            _write_json(self._folder / STEP_METADATA, metadata | {"metrics": {}})
        # In a bucket, each item needs one. The template's hold its path; these are
        # empty.
        folders = {x.partition("/")[0] for x in self._files if x.endswith(f"/{INDEX}")}
        folders |= {
            x.removesuffix(f"/{COMMIT}") for x in self._files if f"/{COMMIT}" in x
        }
        if isinstance(handlers := metadata.get("item_handlers"), dict):
            folders |= handlers.keys()
        for folder in (*sorted(folders), ""):
            _storage.write(self._folder / folder / COMMIT, b"")
